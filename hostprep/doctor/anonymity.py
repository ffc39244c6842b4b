"""Anonymises a snapshot for a public bug report, without changing any verdict.

Files that may hold passwords or other machines' names are reduced to what the checks read. Then each
identifier is replaced by a placeholder, the same one wherever it occurs.
"""

import json
import pwd
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from ntbench.common.privacy import UUID, own_names, whole_words
from ntbench.hostprep.drives import journal, references
from ntbench.hostprep.drives.volumes import UDEV_DATA
from ntbench.hostprep.host.cmdline import RUNNING, split_arguments
from ntbench.hostprep.host.facts import PARTITION_KINDS, UnknownError
from ntbench.hostprep.host.mounts import MOUNTINFO
from ntbench.hostprep.host.probes import grub
from ntbench.hostprep.setup.boot.arguments import Syntax, arguments_in, concerns_iommu
from ntbench.hostprep.setup.boot.loaders import KERNELSTUB

Answers = dict[str, dict[str, Any]]  # as JSON, by question and then by subject

_IDENTIFIERS = re.compile(
    rf"""(?ix) {UUID} | [0-9a-f]{{32,}}
    | (?:(?<=UUID=)|(?<=UUID=")|(?<=uuid/)|(?<=\bID=)|(?<=by-id/)) (?!luks-) [^\s"/,]*[^\s"/,:] """
)
_HOME = re.compile(r"(?:/home|/media|/Users)/([^/\s\\]+)")
_DEVICE_SPEC = re.compile(r'(?i)"?(?:(?:PART)?(?:UUID|LABEL)=|ID=|/dev/).*')
_PERSONAL_IN_SYS = ("/serial", "/dm/name", "/backing_file", "/device_path")
# A host or a user with such a name identifies nobody, and replacing it would break every path.
_COMMON_WORDS = {
    "address", "boot", "dev", "disk", "efi", "etc", "home", "kernel", "kind", "lib", "linux", "localhost",
    "mapper", "model", "modules", "name", "ntbench", "nvme", "other", "proc", "root", "run", "self",
    "serial", "staged", "swap", "sys", "user", "usr", "var",
}  # fmt: skip


def _safe_arguments(arguments: Iterable[str]) -> str:
    needed = (*references.DEVICE_ARGUMENTS, "$kernelopts")
    kept = (a for a in arguments if concerns_iommu(a) or a.partition("=")[0] in needed)
    return " ".join(re.sub(r"^root=(?:nfs|iscsi|nbd|cifs|live|[0-9]+\.).*", "root=network", a) for a in kept)


def _arguments_of(text: str, syntax: Syntax) -> str:
    with suppress(UnknownError):
        return _safe_arguments(arguments_in(text, syntax))
    return ""


def _mounts(text: str) -> Iterator[str]:
    for line in text.splitlines():
        head, _, tail = line.partition(" - ")
        with suppress(ValueError):
            (_, _, device, _, point, *_), (kind, source, *options) = head.split(" "), tail.split(" ")
            is_local = source.startswith("/dev/") or kind == "zfs"
            if is_local or point == "/" or kind in ("overlay", "tmpfs") or not device.startswith("0:"):
                layers = ",".join(re.findall(r"(?:lower|upper)dir\+?=[^,]+", " ".join(options))) or "rw"
                yield f"0 0 {device} / {point} rw - {kind} {source if is_local else 'none'} {layers}"


def _fstab(text: str) -> Iterator[str]:
    return (" ".join(row[:2]) for row in references.table_rows(text) if _DEVICE_SPEC.fullmatch(row[0]))


def _crypttab(text: str) -> Iterator[str]:
    for row in references.table_rows(text):
        for spec in filter(_DEVICE_SPEC.fullmatch, references.crypttab_specs(row)):
            yield f"volume {spec}"


def _udev_record(text: str) -> Iterator[str]:
    yield from re.findall(r"(?m)^E:ID_(?:FS_(?:TYPE|UUID|LABEL)|PART_ENTRY_(?:UUID|NAME))=.*", text)
    yield from (f"E:ID_PART_ENTRY_TYPE={kind}" for kind in PARTITION_KINDS if f"ENTRY_TYPE={kind}" in text)


def _lines(pattern: str) -> Callable[[str], Iterable[str]]:
    return lambda text: (line for line in text.splitlines() if re.search(pattern, line))


_REDUCERS: dict[str, Callable[[str], Iterable[str]]] = {
    RUNNING: lambda text: [_safe_arguments(split_arguments(text))],
    MOUNTINFO: _mounts,
    references.FSTAB: _fstab,
    references.CRYPTTAB: _crypttab,
    KERNELSTUB: lambda text: [
        json.dumps({"user": {"kernel_options": _arguments_of(text, "kernelstub").split()}})
    ],
    grub.DEFAULTS: _lines(r"^GRUB_ENABLE_BLSCFG="),
    rf"{references.UNITS}/.*|{references.RESUME_FILE}": _lines(r'^\s*(RESUME|What)\s*=\s*"?(\w+=|/dev/)'),
    r".*/loader/entries/.*": lambda text: [f"options {_arguments_of(text, 'entry')}"],
    f"{UDEV_DATA}/.*": _udev_record,
    r".*/dm/uuid": lambda text: re.findall(r"^(?:CRYPT-LUKS|CRYPT-|LVM-|mpath-)", text),
    r".*/modules\.(order|builtin)": _lines("vfio"),
    "/proc/cpuinfo": lambda text: dict.fromkeys(_lines(r"^(processor|vendor_id|model name|flags)\s*:")(text)),
}


def _reduced(question: str, subject: str, answer: Any) -> Any:
    if question == "grub_arguments":
        return _safe_arguments(split_arguments(answer))
    if (question, subject) == ("folder", references.UNITS):
        return [name for name in answer if name.endswith((".mount", ".swap"))]
    for pattern, reduce in _REDUCERS.items():
        if question == "file" and answer is not None and re.fullmatch(pattern, subject):
            return "".join(f"{line}\n" for line in reduce(answer))
    return answer


def _map_text(value: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    """Apply `change(key, text)` to each string in a JSON value."""
    if isinstance(value, dict):
        return {name: _map_text(item, change, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_map_text(item, change, key) for item in value]
    return change(key, value) if isinstance(value, str) else value


def _identifiers(answers: Answers, names: set[str]) -> set[str]:
    found = set(names)

    def collect(key: str, text: str) -> str:
        found.update(_IDENTIFIERS.findall(text), _HOME.findall(text))
        if key == "uuid" or key.endswith(("/serial", "/entry-token", "/machine-id")):
            found.add(text.strip())
        elif key.startswith(journal.FOLDER):
            found.update(re.findall(r'"serial": "([^"]*)"', text))
        return text

    _map_text([answers, [list(subjects) for subjects in answers.values()]], collect)
    # Device-mapper doubles each dash in a name, and udev writes an underscore for a space.
    spellings = {s.lower() for name in found for s in (name, name.replace("-", "--"), name.replace(" ", "_"))}
    return {spelling for spelling in spellings if len(spelling) > 1} - _COMMON_WORDS - PARTITION_KINDS.keys()


def _is_impersonal(subject: str) -> bool:
    """Most of sysfs describes hardware, and must stay intact even if the host is named "pci"."""
    return bool(re.match(r"/sys/(?!fs/)", subject)) and not subject.endswith(_PERSONAL_IN_SYS)


def anonymise(answers: Answers, unknown: Answers) -> tuple[Answers, Answers]:
    answers = {q: {s: _reduced(q, s, answer) for s, answer in by.items()} for q, by in answers.items()}
    names = own_names() | {entry.pw_name for entry in pwd.getpwall() if 1000 <= entry.pw_uid < 60000}
    pattern = whole_words(_identifiers(answers, names) | _identifiers(unknown, set()), re.IGNORECASE)
    numbers: dict[str, int] = {}  # by order of appearance, so that a number reveals nothing

    def replaced(key: str, text: str) -> str:
        if key in ("kind", "file_system"):  # fixed words, such as "gpt"
            return text
        return pattern.sub(lambda match: f"id{numbers.setdefault(match[0].lower(), len(numbers) + 1)}", text)

    def cleaned(by_subject: dict[str, Any]) -> dict[str, Any]:
        return dict(
            (path, answer) if _is_impersonal(path) else (replaced("", path), _map_text(answer, replaced))
            for path, answer in by_subject.items()
        )

    return {q: cleaned(by) for q, by in answers.items()}, {q: cleaned(by) for q, by in unknown.items()}
