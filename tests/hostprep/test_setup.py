import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ntbench.common.errors import InputError, NtbenchError, RefusedError
from ntbench.hostprep.changes.user import User
from ntbench.hostprep.host.view import LiveHost
from ntbench.hostprep.setup.boot.arguments import arguments_in, blockers, needed_change, rewrite
from ntbench.hostprep.setup.plan import LIMITS_FILE, MODULES_FILE, RULES_FILE, SETFACL, plan_setup
from ntbench.hostprep.setup.transaction import JOURNAL, apply_setup, undo_setup
from tests.hostprep import interruptions
from tests.hostprep.boot_trees import (
    DEFAULTS,
    DROP_INS,
    ENTRY,
    KERNELSTUB,
    MACHINE_ID,
    MENU,
    UBUNTU,
    efi_variable,
    fedora,
    files_of,
    grub,
    menu_arguments,
    pop_os,
    program,
    systemd_boot,
    update_grub,
)  # fmt: skip
from tests.hostprep.trees import Tree

USER = User(1000, "reviewer")
ON = "intel_iommu=on iommu=pt"
LINUX, DEFAULT = "GRUB_CMDLINE_LINUX", "GRUB_CMDLINE_LINUX_DEFAULT"

CONFIGURATIONS = {
    "stock Ubuntu": ({DEFAULTS: UBUNTU}, f"{ON} quiet splash"),
    "single quotes": ({DEFAULTS: f"{DEFAULT}='quiet acpi_osi=\"Linux\"'\n"}, f'{ON} quiet acpi_osi="Linux"'),
    "no quotes and no last newline": ({DEFAULTS: f"export {DEFAULT}=quiet"}, f"{ON} quiet"),
    "set twice": ({DEFAULTS: f'{DEFAULT}="{ON}"\n{DEFAULT}="nomodeset"\n'}, f"{ON} nomodeset"),
    "comments": (
        {DEFAULTS: f'#{DEFAULT}="{ON}"\n{DEFAULT}="quiet" # was iommu=off, caf'.encode() + b"\xe9\n"},
        f"{ON} quiet",
    ),
    "continued line": ({DEFAULTS: f'{DEFAULT}="quiet \\\n  splash"\n'}, f"{ON} quiet splash"),
    "a cloud image's drop-in": (
        {DEFAULTS: UBUNTU, f"{DROP_INS}/50-cloudimg.cfg": f'{DEFAULT}="console=ttyS0"\n'},
        f"{ON} console=ttyS0",
    ),
    "a drop-in that sorts after ours": (
        {
            DEFAULTS: UBUNTU,
            f"{DROP_INS}/zzz.cfg": f'{DEFAULT}="mitigations=off"',
            f"{DROP_INS}/zzzz.bak": "exit",
        },
        f"{ON} mitigations=off",
    ),
    "conflicts in both variables": (
        {
            DEFAULTS: f'{LINUX}="iommu=soft iommu=soft audit=1"\n'
            f'{DEFAULT}="amd_iommu=off quiet intel_iommu=off"\n'
        },
        f"audit=1 {ON} quiet",
    ),
    "a conflict among other values": (
        {DEFAULTS: f'{DEFAULT}="intel_iommu=igfx_off,off"\n'},
        f"intel_iommu=igfx_off {ON}",
    ),
    "a mode of the user's choice": ({DEFAULTS: f'{DEFAULT}="iommu=nopt"\n'}, "intel_iommu=on iommu=nopt"),
}


def apply_twice_and_undo(tree, check):
    before = files_of(tree)
    assert plan_setup(LiveHost(tree.root), USER).edits
    assert files_of(tree) == before
    assert not apply_setup(USER, tree.root).notes
    check()
    applied = files_of(tree)
    assert not apply_setup(USER, tree.root).edits
    assert files_of(tree) == applied
    undo_setup(tree.root)
    assert files_of(tree) == before
    assert not undo_setup(tree.root)


@pytest.mark.slow
@pytest.mark.parametrize("case", CONFIGURATIONS)
def test_the_real_grub_mkconfig_reads_what_we_meant_and_undo_is_exact(tmp_path, case):
    files, expected = CONFIGURATIONS[case]
    tree = grub(tmp_path, files, real=True)

    def check():
        default, *_, recovery = menu_arguments(tree)
        assert default == expected.split()
        assert "intel_iommu=on" not in recovery

    apply_twice_and_undo(tree, check)


def test_edits_the_main_file_where_grub_reads_no_drop_ins(tmp_path):
    tree = grub(tmp_path, {DEFAULTS: UBUNTU}, drop_ins=False)
    tree.path(DEFAULTS).chmod(0o600)

    def check():
        assert menu_arguments(tree) == [f"{ON} quiet splash".split()]
        assert not tree.path(DROP_INS).exists()

    apply_twice_and_undo(tree, check)


def test_systemd_boot_gets_the_arguments_before_those_for_init(tmp_path):
    tree = systemd_boot(tmp_path)
    options = f'root=/dev/sda2 acpi_osi="Windows 2020" intel_iommu=igfx_off {ON} -- single\n'

    def check():
        assert tree.path(ENTRY).read_text().endswith(f"\noptions    {options}")
        assert tree.path("/etc/kernel/cmdline").read_text() == f"# Read by kernel-install\n{options}"
        assert "iommu" not in tree.path("/boot/loader/entries/other-system.conf").read_text()

    apply_twice_and_undo(tree, check)


def test_fedora_gets_the_arguments_in_all_three_places_but_not_in_its_rescue_entry(tmp_path):
    tree = fedora(tmp_path)

    def check():
        assert tree.path(ENTRY).read_text().endswith(f" ro rhgb {ON}\n")
        assert tree.path("/etc/kernel/cmdline").read_text().endswith(f" ro rhgb {ON}\n")
        assert LiveHost(tree.root).grub_arguments() == f"rhgb {ON}"
        assert "iommu" not in tree.path(f"/boot/loader/entries/{MACHINE_ID}-0-rescue.conf").read_text()

    apply_twice_and_undo(tree, check)


@pytest.mark.parametrize("cmdline_is_right", [False, True])
def test_fedoras_next_kernel_update_has_no_cause_to_regenerate_the_cmdline(
    tmp_path, monkeypatch, cmdline_is_right
):
    """The test is the one that Fedora's 20-grub.install makes."""
    tree, replace = fedora(tmp_path), os.replace
    if cmdline_is_right:
        tree.write("/etc/kernel/cmdline", f"root=/dev/sda2 {ON}\n")
    # A file's time moves in ticks of up to 10 ms.
    monkeypatch.setattr(os, "replace", lambda *paths: (replace(*paths), time.sleep(0.011)))
    for change in partial(apply_setup, USER), undo_setup:
        change(tree.root)
        assert (
            subprocess.run(["test", tree.path("/etc/kernel/cmdline"), "-ot", tree.path(DEFAULTS)]).returncode
            == 1
        )


def test_the_udev_rules_grant_an_acl_and_name_no_owner(tree):
    assert not apply_setup(USER, tree.root).notes
    rules = tree.path(RULES_FILE).read_text()
    assert re.findall(r'RUN\+="/usr/bin/setfacl -m (\S+) \$devnode"', rules) == [
        "user:1000:rw",
        "user:1000:r",
    ]
    assert not re.search("OWNER|GROUP", rules)
    tree.path(SETFACL).unlink()
    assert "Install the package acl" in plan_setup(LiveHost(tree.root), USER).notes[0]


def test_kernelstub_is_run_after_the_edit_and_after_the_undo(tmp_path):
    tree = pop_os(tmp_path)

    def check():
        settings = json.loads(tree.path(KERNELSTUB).read_text())
        assert settings["user"]["kernel_options"] == f"quiet splash {ON}".split()
        assert settings["default"]["kernel_options"] == ["quiet", "splash"]

    apply_twice_and_undo(tree, check)
    assert tree.path("/run/kernelstub").read_text() == "\n\n"


def test_leaves_the_boot_loader_alone_where_the_iommu_is_on_by_default(tmp_path):
    tree = grub(tmp_path, {DEFAULTS: UBUNTU})
    tree.write("/sys/class/iommu/dmar0/uevent", "")
    plan = plan_setup(LiveHost(tree.root), None)
    assert ([edit.path for edit in plan.edits], plan.needs_reboot) == ([MODULES_FILE], False)


def test_an_amd_host_loses_its_off_switch_and_gets_no_intel_argument(tmp_path):
    tree = grub(tmp_path, {DEFAULTS: f'{DEFAULT}="quiet amd_iommu=off"\n'})
    tree.path("/sys/firmware/acpi/tables/DMAR").rename(tree.path("/sys/firmware/acpi/tables/IVRS"))
    apply_setup(USER, tree.root)
    assert menu_arguments(tree) == [["iommu=pt", "quiet"]]


@pytest.mark.parametrize(
    ("path", "text", "expected"),
    [
        ("/run/ostree-booted", "", "rpm-ostree kargs --append-if-missing=intel_iommu=on"),
        ("/etc/pve/.version", "", "proxmox-boot-tool refresh"),
        (DEFAULTS, 'GRUB_CMDLINE_LINUX="unclosed\n', "sh cannot run"),
        (DEFAULTS, f'{LINUX}="quiet -- single"\n', "would not have the meant effect"),
        (DEFAULTS, f"{UBUNTU}GRUB_ENABLE_BLSCFG=true\n", f"grubby --update-kernel=ALL --args='{ON}'"),
        ("StubInfo", "systemd-stub 256", "rebuild the image"),
        ("LoaderInfo", "Limine 8", f"add `{ON}`"),
    ],
)
def test_gives_instructions_where_an_edit_would_be_a_guess(tmp_path, path, text, expected):
    tree = grub(tmp_path, {DEFAULTS: UBUNTU})
    tree.write(path, text) if path.startswith("/") else efi_variable(tree, path, text.encode("utf-16-le"))
    plan = plan_setup(LiveHost(tree.root), USER)
    assert expected in plan.notes[0]
    assert (len(plan.edits), plan.refresh) == (3, None)


def _in_a_fork(step, stop, function, *arguments):
    """Whether the function was stopped."""
    read_end, write_end = os.pipe()
    if not (pid := os.fork()):
        try:
            os.dup2(write_end, 1)
            interruptions.at_step(step, stop, function, *arguments)
        finally:
            os._exit(0)
    os.close(write_end)
    with os.fdopen(read_end) as output:
        stopped = interruptions.STOPPED in output.read()
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) in (0, -signal.SIGKILL)
    return stopped


LOADERS = {"grub": lambda root: grub(root, {DEFAULTS: UBUNTU}), "fedora": fedora, "kernelstub": pop_os}


@pytest.fixture
def without_waiting_for_the_drive(monkeypatch):
    """A killed process loses nothing that it did not sync, and hundreds of syncs take long."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(os, "sync", lambda: None)


pytestmark = [
    pytest.mark.usefixtures("without_waiting_for_the_drive"),
    pytest.mark.filterwarnings("ignore:This process.*is multi-threaded"),
]


@pytest.mark.slow
@pytest.mark.parametrize("loader", LOADERS)
def test_undo_repairs_an_apply_that_was_killed_at_any_step(tmp_path, loader):
    tree = LOADERS[loader](tmp_path)
    before = files_of(tree)
    for step in itertools.count(1):
        if not _in_a_fork(step, interruptions.kill, apply_setup, USER, tree.root):
            break
        undo_setup(tree.root)
        assert files_of(tree) == before, step
    assert step > 8


@pytest.mark.slow
def test_an_undo_that_was_killed_at_any_step_can_be_finished_or_applied_over(tmp_path):
    tree = LOADERS["grub"](tmp_path)
    before = files_of(tree)
    apply_setup(USER, tree.root)
    for step in itertools.count(1):
        if not _in_a_fork(step, interruptions.kill, undo_setup, tree.root):
            break
        apply_setup(USER, tree.root)
        assert menu_arguments(tree) == [f"{ON} quiet splash".split()], step
    assert files_of(tree) == before


def test_ctrl_c_during_grub_mkconfig_rolls_back(tmp_path):
    tree = grub(tmp_path, {DEFAULTS: UBUNTU})
    script = f"# {DROP_INS}\n: > {tree.path(MENU)} > {tree.path(MENU)}.new; kill -USR1 $PPID; exec sleep 9"
    program(tree, "/usr/sbin/grub-mkconfig", script)
    before, handler = files_of(tree), signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        apply_setup(USER, tree.root)
    signal.signal(signal.SIGUSR1, handler)
    assert files_of(tree) == before


@pytest.mark.parametrize(
    ("script", "expected"),
    [("echo no space >&2; exit 1", "no space"), ('echo "linux /vmlinuz ro" > {menu}', "No entry of the new")],
)
def test_rolls_back_when_grub_mkconfig_fails_or_ignores_the_settings(tmp_path, script, expected):
    tree = grub(tmp_path, {DEFAULTS: UBUNTU})
    program(tree, "/usr/sbin/grub-mkconfig", f"# {DROP_INS}\n" + script.format(menu=tree.path(MENU)))
    before = files_of(tree)
    with pytest.raises(NtbenchError, match=f"(?s){expected}.*All was rolled back"):
        apply_setup(USER, tree.root)
    assert files_of(tree) == before


def test_undo_keeps_the_users_later_edits_and_a_kernel_that_came_since(tmp_path):
    tree = grub(tmp_path, {DEFAULTS: UBUNTU.rstrip()}, drop_ins=False)
    apply_setup(USER, tree.root)
    tree.write(DEFAULTS, tree.path(DEFAULTS).read_text().replace("splash", "nomodeset") + "GRUB_TIMEOUT=9\n")
    tree.write("/boot/vmlinuz-6.9.0", "")
    update_grub(tree)
    undo_setup(tree.root)
    assert tree.path(DEFAULTS).read_text() == UBUNTU.replace("splash", "nomodeset") + "GRUB_TIMEOUT=9\n"
    assert menu_arguments(tree) == [["quiet", "nomodeset"]] * 2


def test_undo_reaches_an_entry_that_inherited_the_arguments(tmp_path):
    tree = fedora(tmp_path)
    apply_setup(USER, tree.root)
    later = tree.path(ENTRY.replace("6.11.4", "6.12.1"))
    tree.path(ENTRY).rename(later)
    tree.write("/etc/kernel/cmdline", tree.path("/etc/kernel/cmdline").read_text().replace("rhgb", "audit=0"))
    undo_setup(tree.root)
    assert later.read_text().endswith(" ro rhgb iommu=soft\n")
    assert tree.path("/etc/kernel/cmdline").read_text().endswith(" ro audit=0 iommu=soft\n")
    assert not tree.path(ENTRY).exists()


def test_undo_does_not_destroy_our_lines_once_the_user_has_changed_them(tmp_path):
    tree = grub(tmp_path, {DEFAULTS: UBUNTU})
    before = files_of(tree)
    apply_setup(USER, tree.root)
    tree.write(LIMITS_FILE, changed := tree.path(LIMITS_FILE).read_text().replace("unlimited", "999999"))
    with pytest.raises(NtbenchError, match=f"{LIMITS_FILE} was left as it is"):
        undo_setup(tree.root)
    assert tree.path(LIMITS_FILE).read_text() == changed
    assert "iommu" not in tree.path(MENU).read_text()
    tree.path(LIMITS_FILE).unlink()
    undo_setup(tree.root)
    assert files_of(tree) == before


def test_one_undo_takes_back_the_setups_of_two_users_whatever_the_umask(tree):
    before, umask = files_of(tree), os.umask(0o077)
    try:
        apply_setup(USER, tree.root)
        apply_setup(User(1001, "domain\\second user"), tree.root)
    finally:
        os.umask(umask)
    assert "reviewer - memlock unlimited" in tree.path(LIMITS_FILE).read_text()
    assert "1001:1001 - memlock unlimited" in tree.path(LIMITS_FILE).read_text()
    modes = [tree.path(path).stat().st_mode & 0o777 for path in (LIMITS_FILE, "/etc/security", JOURNAL)]
    assert modes == [0o644, 0o755, 0o600]
    undo_setup(tree.root)
    assert files_of(tree) == before


def test_refuses_to_apply_in_a_container(tree):
    tree.write("/.dockerenv", "")
    with pytest.raises(RefusedError, match="container"):
        apply_setup(USER, tree.root)


@pytest.mark.parametrize("applied_again", [False, True])
def test_undoes_from_the_frozen_journal_and_refuses_a_newer_or_damaged_one(tmp_path, applied_again):
    tree = grub(tmp_path, {DEFAULTS: UBUNTU})
    before = files_of(tree)
    apply_setup(USER, tree.root)
    sample = Path(__file__).with_name("samples") / "setup-v1.json"
    for edit in json.loads(sample.read_text())["rounds"][0]["edits"]:
        tree.write(edit["path"], edit["after"])
    newer = sample.read_text().replace('"format_version": 1', '"format_version": 2')
    for text, expected in ((newer, "format version 2"), (sample.read_text()[:200], "cannot be used")):
        tree.write(JOURNAL, text)
        with pytest.raises(InputError, match=expected):
            undo_setup(tree.root)
    shutil.copy(sample, tree.path(JOURNAL))
    if applied_again:  # that journal's rules name an OWNER
        assert [edit.path for edit in apply_setup(USER, tree.root).edits] == [RULES_FILE]
    undo_setup(tree.root)
    assert files_of(tree) == before


WORDS = ("quiet", 'a="b iommu=off c"', "iommu=off", "iommu=pt", "intel-iommu=off", "intel_iommu=on,sm_on",
         "xiommu=off", "iommu=soft,noagp", "nointremap", "--")  # fmt: skip


@pytest.fixture(scope="module")
def intel_host(tmp_path_factory):
    return Tree(tmp_path_factory.mktemp("intel"), iommu=False).host()


@given(
    st.lists(st.sampled_from(WORDS)), st.sampled_from([" ", "  ", "\t"]), st.sampled_from(["\n", "\r\n", ""])
)
def test_any_arguments_end_with_the_iommu_on_and_all_others_kept(intel_host, words, space, end):
    text = f"title T\noptions {space.join(['ro', *words])}{end}"
    before = arguments_in(text, "entry")
    edited = rewrite(text, "entry", needed_change(intel_host, before))
    after = arguments_in(edited, "entry")
    assert not blockers(after)
    assert not needed_change(intel_host, after)
    kept = [word for word in before if word not in blockers(before)]
    assert after[: len(kept)] == kept
    assert edited.partition("--")[2] == text.partition("--")[2]
    assert edited.endswith(end)
