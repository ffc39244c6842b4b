import json
import re
import socket
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ntbench.common.errors import InputError
from ntbench.hostprep import records
from ntbench.hostprep.doctor.diagnosis import diagnose
from ntbench.hostprep.doctor.snapshot import Snapshot, SnapshotHost, load_snapshot, save_snapshot
from ntbench.hostprep.host.facts import Contents, PartitionContents, Signature
from tests.hostprep import boot_trees

SAMPLE = Path(__file__).with_name("samples") / "snapshot-v1.json"
UUID = "3f1c9a52-7be0-4c11-9d55-0a8e6f2b7c41"


def private_workstation(root):
    tree = boot_trees.fedora(root)
    tree.write("/sys/class/iommu/dmar0/uevent", "")
    efi = PartitionContents(1, "efi", "0a1b2c3d-01", signatures=(Signature("vfat", "7A3B-91CF"),))
    system = PartitionContents(
        2, "other", signatures=(Signature("LVM2_member", "Zx81Qp-aaaa-bbbb-cccc-dddd-eeee-ffffff"),)
    )
    tree.drive(0, Contents((Signature("gpt"), Signature("PMBR")), (efi, system), 510), serial="S7KH NJ0W1")
    tree.drive(1, Contents((Signature("ntfs", "5C24F1A824F1857E"),), (), 0), serial="WD-22115Z800421")
    tree.drive(2, serial="PHM2813300A4")
    tree.stack("nvme0n1p2", "dm-0", name="night--owl-root", uuid="LVM-Zx81QpSecretSecret")
    tree.mount("/dev/dm-0", "/")
    tree.mount("/dev/nvme0n1p1", "/boot/efi", "vfat")
    tree.mount("//nas.example/share", "/mnt/nas", "cifs", "rw,username=someuser,addr=192.0.2.7")
    tree.append("/proc/swaps", "/home/someuser/swap file 1 0 -2\n")
    tree.write("/proc/cmdline", f"root=UUID={UUID} ip=192.0.2.9 systemd.hostname=night-owl token=hunter2\n")
    tree.write("/proc/self/cgroup", f"0::/docker-{'ab12' * 16}.scope\n")
    tree.write("/etc/fstab", (
        "UUID=7a3b-91cf /boot/efi vfat\nUUID=5C24F1A824F1857E /media/someuser/games ntfs noauto\n"
        "/dev/disk/by-id/ata-ST4000_ZFN0ABCD /old ext4\n//nas.example/share /mnt/nas cifs password=hunter2\n"
    ))  # fmt: skip
    return tree


def test_holds_nothing_personal_and_gives_the_same_verdicts(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "night-owl.example")
    live = diagnose(host := private_workstation(tmp_path / "host").host())
    save_snapshot(host, path := tmp_path / "snapshot.json")
    secrets = ("NJ0W1", "22115Z", "PHM28", "7a3b", "5C24F1", "Zx81Qp", "0a1b2c3d", UUID[:8], "ZFN0", "ab12",
               boot_trees.MACHINE_ID, "night", "someuser", "nas", "192.0.2", "hunter2")  # fmt: skip
    assert not [secret for secret in secrets if re.search(secret, path.read_text(), re.IGNORECASE)]
    replayed = diagnose(load_snapshot(path))
    assert replayed.checks == live.checks
    assert [(d.summary, len(d.reasons)) for d in replayed.drives] == [
        (d.summary, len(d.reasons)) for d in live.drives
    ]


@pytest.mark.parametrize("name", ["nvme", "dev", "live", "ext4", "gpt", "block", "class", "a", "0"])
def test_no_host_name_changes_a_verdict(tmp_path, monkeypatch, name):
    monkeypatch.setattr(socket, "gethostname", lambda: name)
    tree = private_workstation(tmp_path / "host")
    live = diagnose(host := tree.host())
    save_snapshot(host, path := tmp_path / "snapshot.json")
    assert [d.summary for d in diagnose(load_snapshot(path)).drives] == [d.summary for d in live.drives]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "cannot be used"),
        ("[" * 100_000, "cannot be used"),
        ('{"format_version": 1, "checks": []}', "unknown field 'checks'"),
        ('{"format_version": true}', "no format_version"),
        ('{"format_version": 2, "new": 1}', "format version 2"),
        (
            '{"format_version": 1, "ntbench_version": "", "unknown": {}, "answers": {"busy": {"": 0}}}',
            "answers.busy",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_refuses_what_is_no_snapshot(tmp_path, text, expected):
    (path := tmp_path / "snapshot.json").write_text(text)
    with pytest.raises(InputError, match=expected):
        load_snapshot(path)


@pytest.mark.parametrize(
    ("question", "answer", "expected"),
    [
        ("busy", '"true"', "wrong kind"),
        ("folder", '"nvme0"', "wrong kind"),
        ("contents", '{"data_at_bytes": "1"}', "data_at_bytes has a value of the wrong kind"),
        ("contents", '{"data_at_bytes": 1.0}', "wrong kind"),
        ("contents", '{"data_at_bytes": true}', "wrong kind"),
        ("contents", f'{{"data_at_bytes": {2**64}}}', "out of range"),
        ("contents", '{"data_at_bytes": 1, "data_at_bytes": null}', "twice"),
        ("contents", '{"signatures": [{"kind": "ext4", "new": 1}]}', "unknown field 'new'"),
        ("contents", '{"partitions": [{"number": 1}]}', "lacks the field 'kind'"),
        ("contents", '{"partitions": [{"number": 1, "kind": "new"}]}', "wrong kind"),
    ],
)
def test_coerces_no_answer_in_a_snapshot(tmp_path, question, answer, expected):
    head = '"format_version": 1, "ntbench_version": "", "unknown": {}'
    (path := tmp_path / "snapshot.json").write_text(
        f'{{{head}, "answers": {{"{question}": {{"": {answer}}}}}}}'
    )
    with pytest.raises(InputError, match=expected):
        load_snapshot(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_opens_a_snapshot_in_any_unicode_encoding(tmp_path, encoding):
    (path := tmp_path / "snapshot.json").write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    assert diagnose(load_snapshot(path)) == diagnose(load_snapshot(SAMPLE))


def test_opens_a_snapshot_with_two_byte_order_marks(tmp_path):
    (path := tmp_path / "snapshot.json").write_text("\ufeff" + SAMPLE.read_text(), "utf-8-sig")
    assert diagnose(load_snapshot(path)) == diagnose(load_snapshot(SAMPLE))


def test_names_the_line_that_is_not_utf8(tmp_path):
    (path := tmp_path / "snapshot.json").write_bytes(b'{\n"caf\xe9": 1}')
    with pytest.raises(InputError, match=r"Line 2 of the snapshot .* is not UTF-8 text"):
        load_snapshot(path)


def test_keeps_bytes_that_are_not_utf8_and_drops_a_user_who_has_no_local_account(tree, tmp_path, monkeypatch):
    monkeypatch.setenv("SUDO_USER", "lovelace")
    tree.write("/etc/motd", b"caf\xe9 lovelace")
    (host := tree.host()).read("/etc/motd")
    save_snapshot(host, path := tmp_path / "snapshot.json")
    assert load_snapshot(path).read("/etc/motd") == "caf\udce9 id1"


@pytest.mark.slow
@given(st.data())
def test_no_answer_in_a_snapshot_can_crash_doctor(data):
    snapshot = records.parse(Snapshot, SAMPLE.read_text(), version=1, what="sample", fix="")
    odd = st.text('09 -:=/.\\\n"xé²\ud800', max_size=12)
    shapes = {
        "file": st.none() | odd,
        "target": st.none() | odd,
        "folder": st.lists(odd | st.just("dm-0"), max_size=2),
    }
    for question, shape in shapes.items():
        subjects = st.sampled_from(sorted(snapshot.answers[question]))
        snapshot.answers[question] |= data.draw(st.dictionaries(subjects, shape, max_size=4))
    assert json.dumps(repr(diagnose(SnapshotHost(snapshot))))
