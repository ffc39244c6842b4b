"""Finds the boot loader, reads the arguments that it will pass, and plans the edits to them."""

import re
import shlex
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass

from ntbench.hostprep.host.cmdline import running_arguments, split_arguments
from ntbench.hostprep.host.facts import UnknownError
from ntbench.hostprep.host.probes import grub
from ntbench.hostprep.host.view import Host, LiveHost
from ntbench.hostprep.setup.boot.arguments import ArgumentChange, arguments_in, needed_change
from ntbench.hostprep.setup.boot.edits import Edit, append_lines, change_arguments

KERNELSTUB = "/etc/kernelstub/configuration"
KERNEL_CMDLINE = "/etc/kernel/cmdline"
_ENTRY_FOLDERS = ("/boot/loader/entries", "/efi/loader/entries", "/boot/efi/loader/entries")
_GRUB_MENUS = ("/boot/grub/grub.cfg", "/boot/grub2/grub.cfg")
_GRUB_DROP_IN = f"{grub.DROP_INS}/zz-ntbench.cfg"


@dataclass(frozen=True)
class Refresh:
    """The command that regenerates the boot configuration from the edited settings."""

    command: tuple[str, ...]
    output: str | None = None  # the one file that it writes, if that is all it does


@dataclass(frozen=True)
class BootPlan:
    edits: tuple[Edit, ...] = ()
    refresh: Refresh | None = None


class Loader(ABC):
    name: str

    @abstractmethod
    def configured(self, host: Host) -> list[list[str]]:
        """The arguments of each entry that boots this system."""

    @abstractmethod
    def plan(self, host: LiveHost) -> BootPlan:
        """Raise UnknownError if the right edit is not certain."""

    @abstractmethod
    def instructions(self, change: ArgumentChange) -> str:
        """How to make the change by hand."""


def _with_options(command: str, change: ArgumentChange, add_option: str, remove_option: str) -> str:
    options = ((add_option, change.add), (remove_option, change.remove))
    return command + "".join(
        f" {option}={shlex.quote(' '.join(words))}" for option, words in options if words
    )


def _grub_lines(change: ArgumentChange) -> str:
    """Shell lines to append to GRUB's settings, so that the user's own lines are never edited.

    Recovery entries ignore the _DEFAULT variable, so they still boot if the IOMMU causes trouble.
    The lines are indented to hide them from tools that rewrite lines starting with GRUB_CMDLINE_LINUX.
    """
    if not all(re.fullmatch(r"[\w=,-]+", argument) for argument in (*change.add, *change.remove)):
        raise UnknownError("one of the arguments holds characters that mean something to the shell")
    lines = []
    for variable in ("GRUB_CMDLINE_LINUX", "GRUB_CMDLINE_LINUX_DEFAULT") if change.remove else ():
        script = rf":a; s/(^|\s)({'|'.join(change.remove)})(\s|$)/\1/; ta"
        lines.append(f"""  {variable}="$(printf %s "${variable}" | sed -E '{script}')"\n""")
    if change.add:
        lines.append(f'  GRUB_CMDLINE_LINUX_DEFAULT="{" ".join(change.add)} $GRUB_CMDLINE_LINUX_DEFAULT"\n')
    return "".join(lines)


def _grub_edit(host: LiveHost) -> Edit | None:
    configured = split_arguments(host.grub_arguments())
    if not (change := needed_change(host, configured)):
        return None
    files = grub.settings_files(host.root)
    last = max([*files, _GRUB_DROP_IN]) if grub.reads_drop_ins(host.root) else grub.DEFAULTS
    if edit := append_lines(host, last, _grub_lines(change)):
        outcome = split_arguments(grub.arguments(host.root, {last: edit.after}))
        if sorted(outcome) == sorted([*change.add, *(a for a in configured if a not in change.remove)]):
            return edit
    raise UnknownError(f"lines added to {last} would not have the meant effect")


@dataclass(frozen=True)
class Grub(Loader):
    menu: str
    name = "GRUB"

    def _command(self) -> tuple[str, ...]:
        return ("grub2-mkconfig" if "grub2" in self.menu else "grub-mkconfig", "-o", self.menu)

    def configured(self, host: Host) -> list[list[str]]:
        return [split_arguments(host.grub_arguments())]

    def plan(self, host: LiveHost) -> BootPlan:
        if not (edit := _grub_edit(host)):
            return BootPlan()
        if not grub.generator(host.root):
            raise UnknownError(f"{self._command()[0]} is not installed")
        return BootPlan((edit,), Refresh(self._command(), self.menu))

    def instructions(self, change: ArgumentChange) -> str:
        place = f"In GRUB_CMDLINE_LINUX_DEFAULT, in {grub.DEFAULTS} or a file in {grub.DROP_INS}"
        return f"{place}, {change}. Then run: sudo {shlex.join(self._command())}"


class Kernelstub(Loader):
    name = "kernelstub"

    def configured(self, host: Host) -> list[list[str]]:
        return [arguments_in(host.require(KERNELSTUB), "kernelstub")]

    def plan(self, host: LiveHost) -> BootPlan:
        change = needed_change(host, self.configured(host)[0])
        edit = change_arguments(KERNELSTUB, host.read(KERNELSTUB) or "", "kernelstub", change)
        return BootPlan((edit,), Refresh(("kernelstub",))) if edit else BootPlan()

    def instructions(self, change: ArgumentChange) -> str:
        return "Run: " + _with_options("sudo kernelstub", change, "--add-options", "--delete-options")


class SystemdBoot(Loader):
    """Boot loader entries. They are edited in place, so that undoing it needs no rebuilt initramfs."""

    name = "systemd-boot"

    def _entries(self, host: Host) -> dict[str, str]:
        """This system's entries only, since others may share the folder. Rescue entries stay unchanged."""
        tokens = filter(None, (host.hint("/etc/kernel/entry-token"), host.hint("/etc/machine-id")))
        prefixes = tuple(f"{token}-" for token in tokens)
        roots = {a for a in running_arguments(host) if a.startswith("root=")}
        entries = {}
        for folder in _ENTRY_FOLDERS:
            for name in host.folder(folder):
                if name.endswith(".conf") and "rescue" not in name:
                    text = host.read(f"{folder}/{name}") or ""
                    if name.startswith(prefixes) or roots & {*arguments_in(text, "entry")}:
                        entries[f"{folder}/{name}"] = text
        if not entries:
            raise UnknownError("no boot loader entry of this system was found")
        if any("$kernelopts" in text for text in entries.values()):
            raise UnknownError("the boot loader entries take their arguments from GRUB's environment block")
        return entries

    def configured(self, host: Host) -> list[list[str]]:
        return [arguments_in(text, "entry") for text in self._entries(host).values()]

    def _for_later_kernels(self, host: LiveHost) -> list[Edit | None]:
        if (text := host.read(KERNEL_CMDLINE)) is None:
            return []
        change = needed_change(host, arguments_in(text, "cmdline"))
        return [change_arguments(KERNEL_CMDLINE, text, "cmdline", change)]

    def plan(self, host: LiveHost) -> BootPlan:
        edits = self._for_later_kernels(host)
        for path, text in self._entries(host).items():
            change = needed_change(host, arguments_in(text, "entry"))
            edits.append(change_arguments(path, text, "entry", change))
        return BootPlan(tuple(filter(None, edits)))

    def instructions(self, change: ArgumentChange) -> str:
        return (
            f"In {KERNEL_CMDLINE} and on the `options` line of this system's boot loader entries, {change}."
        )


class Grubby(SystemdBoot):
    """Fedora and RHEL: the same entries, read by GRUB. These are the files that grubby edits."""

    name = "grubby"

    def _for_later_kernels(self, host: LiveHost) -> list[Edit | None]:
        return [*super()._for_later_kernels(host), _grub_edit(host)]

    def instructions(self, change: ArgumentChange) -> str:
        return "Run: " + _with_options("sudo grubby --update-kernel=ALL", change, "--args", "--remove-args")


@dataclass(frozen=True)
class Manual(Loader):
    """A loader that ntbench does not edit. The user gets instructions instead."""

    name: str
    recipe: str

    def configured(self, host: Host) -> list[list[str]]:
        raise UnknownError(f"ntbench does not read the settings of {self.name}")

    def plan(self, host: LiveHost) -> BootPlan:
        raise UnknownError(f"ntbench does not edit {self.name}")

    def instructions(self, change: ArgumentChange) -> str:
        options = (("--append-if-missing", change.add), ("--delete-if-present", change.remove))
        kargs = " ".join(f"{option}={shlex.quote(word)}" for option, words in options for word in words)
        return self.recipe.format(change=change, kargs=kargs)


_BY_MARK = {
    "/run/ostree-booted": Manual("rpm-ostree", "Run: sudo rpm-ostree kargs {kargs}"),
    "/etc/pve": Manual(
        "Proxmox",
        f"In {KERNEL_CMDLINE} (if `proxmox-boot-tool status` says uefi) or in GRUB_CMDLINE_LINUX_DEFAULT in "
        f"{grub.DEFAULTS}, {{change}}. Then run: proxmox-boot-tool refresh && update-grub",
    ),
    "/etc/NIXOS": Manual("NixOS", "In boot.kernelParams, {change}. Then run: sudo nixos-rebuild boot"),
    "/boot/refind_linux.conf": Manual("rEFInd", "On the first line of /boot/refind_linux.conf, {change}."),
}
_UNIFIED = Manual(
    "a unified kernel image",
    f"In {KERNEL_CMDLINE}, {{change}}. Then rebuild the image: `sudo kernel-install add-all`, "
    "or on Arch `sudo mkinitcpio -P`.",
)
_UNKNOWN = Manual("this boot loader", "On the kernel command line in your boot loader's settings, {change}.")


def find_loader(host: Host) -> Loader:
    for mark, loader in _BY_MARK.items():
        with suppress(UnknownError):  # /boot is often readable only by root
            if host.exists(mark):
                return loader
    if host.exists(KERNELSTUB) and host.exists("/sys/firmware/efi"):
        return Kernelstub()
    # Trust the EFI variables over files, which an earlier boot loader may have left behind.
    started_by = host.efi_variable("LoaderInfo") or ""
    if host.efi_variable("StubInfo"):
        return _UNIFIED
    if started_by.startswith("systemd-boot"):
        return SystemdBoot()
    if (defaults := host.read(grub.DEFAULTS)) is not None and started_by[:4].upper() in ("", "GRUB"):
        if re.search(r"""(?m)^GRUB_ENABLE_BLSCFG=["']?true""", defaults):
            return Grubby()
        if menu := next((path for path in _GRUB_MENUS if host.exists(path)), None):
            return Grub(menu)
    return SystemdBoot() if host.exists(KERNEL_CMDLINE) and not started_by else _UNKNOWN
