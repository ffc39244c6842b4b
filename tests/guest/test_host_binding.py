"""`bind`, `unbind`, `setup` and `doctor` against a real kernel."""

import itertools
import json
import signal

import pytest

from ntbench.common import bound_drives
from ntbench.common.errors import RefusedError
from ntbench.common.staged_drive import PARTITION_TYPE
from ntbench.hostprep.doctor.description import describe_storage
from tests.guest import agent, host_jobs
from tests.guest.harness import PROJECT
from tests.guest.host_jobs import UNTOUCHED
from tests.hostprep import interruptions

pytestmark = pytest.mark.guest

SPARE, TWIN = "SPARE-0002", "SPARE-0001"


@pytest.fixture
def guest(workstation):
    before = workstation.digest(SPARE)
    yield workstation
    address = workstation.address(SPARE)
    if workstation.in_agent(host_jobs.state, address) != UNTOUCHED:
        succeed(workstation, "unbind", address)
    assert workstation.in_agent(host_jobs.state, address) == UNTOUCHED
    assert workstation.digest(SPARE) == before


def succeed(guest, *arguments, **options):
    finished = guest.ntbench(*arguments, **options)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def state(guest, serial=SPARE):
    return guest.in_agent(host_jobs.state, guest.address(serial))


def doctor(guest, *arguments, as_user=False):
    return json.loads(succeed(guest, "doctor", "--json", *arguments, as_user=as_user))


def verdicts(guest, report):
    by_address = {drive["address"]: drive["verdict"] for drive in report["drives"]}
    return {drive.serial: by_address[guest.address(drive.serial)] for drive in guest.machine.drives}


def test_binds_and_unbinds_ten_times_under_every_kind_of_name(guest):
    address, link = guest.address(SPARE), "/dev/disk/by-id/nvme-QEMU_SPARE"
    for turn in range(10):
        device = guest.device(SPARE)
        name = (device, device.removesuffix("n1"), link, address, address[5:])[turn % 5]
        if name == link:
            guest.sh(f"mkdir -p /dev/disk/by-id; ln -sf ../../{device[5:]} {link}")
        succeed(guest, "bind", name, "--yes")
        assert guest.driver(SPARE) == "vfio-pci"
        assert guest.in_agent(bound_drives.marked_addresses) == [address]
        succeed(guest, "unbind", name)
        assert state(guest) == UNTOUCHED
    guest.sh("rm -r /dev/disk")


@pytest.mark.parametrize("serial", ["MULTIPATH", "TWO-SPACES"])
def test_gives_back_every_namespace(guest, serial):
    succeed(guest, "bind", guest.device(serial), "--yes")
    assert guest.driver(serial) == "vfio-pci"
    said = succeed(guest, "unbind", guest.address(serial))
    assert guest.device(serial) in said
    assert state(guest, serial) == UNTOUCHED


def test_a_bound_drive_is_kept_awake_and_gets_its_power_settings_back(guest):
    address = guest.address(SPARE)
    power = f"/sys/bus/pci/devices/{address}/power"
    guest.sh(f"echo auto > {power}/control")  # as TLP and powertop do
    succeed(guest, "bind", address, "--yes")
    assert state(guest)["power"] == ["on", "0"]
    assert guest.sh(f"sleep 0.2; cat {power}/runtime_status") == "active\n"
    # Left to vfio-pci, it sleeps.
    guest.sh(
        f"echo auto > {power}/control; until grep -q suspended {power}/runtime_status; do sleep 0.1; done"
    )
    assert "already bound" in succeed(guest, "bind", address)
    assert guest.sh(f"cat {power}/runtime_status") == "active\n"
    succeed(guest, "unbind", address)
    assert state(guest)["power"] == ["auto", "1"]
    guest.sh(f"echo on > {power}/control")


def test_unbinds_from_a_journal_of_version_1(guest):
    address = guest.address(SPARE)
    succeed(guest, "bind", address, "--yes")
    guest.in_agent(
        host_jobs.as_version_1_left_it, address, (PROJECT / "tests/hostprep/samples/bind-v1.json").read_text()
    )
    succeed(guest, "unbind", address)
    assert state(guest) == UNTOUCHED


def test_leaves_an_identical_drive_alone_also_after_a_rescan(guest):
    succeed(guest, "bind", guest.address(SPARE), "--yes")
    assert guest.driver(TWIN) == "nvme"
    guest.sh(f"echo 1 > /sys/bus/pci/devices/{guest.address(TWIN)}/remove; echo 1 > /sys/bus/pci/rescan")
    guest.sh(f"head -c 512 {guest.device(TWIN)}")
    assert (guest.driver(SPARE), guest.driver(TWIN)) == ("vfio-pci", "nvme")


def test_unbind_knows_a_drive_by_its_old_name_after_another_took_that_name(guest):
    first, second = sorted((SPARE, TWIN), key=guest.device)
    name = guest.device(first)
    for serial in (first, second):
        succeed(guest, "bind", guest.address(serial), "--yes")
    succeed(guest, "unbind", guest.address(second))
    assert guest.device(second) == name
    assert guest.address(first) in succeed(guest, "unbind", name)
    assert guest.driver(first) == "nvme"


def test_asks_for_the_serial_number_and_shows_the_drive(guest):
    for typed in ("", "yes\n", f"{TWIN}\n"):
        finished = guest.ntbench("bind", guest.device(SPARE), stdin=typed)
        assert finished.returncode == RefusedError.exit_code
        assert state(guest) == UNTOUCHED
    assert all(fact in finished.stderr for fact in ("QEMU NVMe Ctrl", SPARE, "1.05 MB"))
    succeed(guest, "bind", guest.device(SPARE), stdin=f"{SPARE}\n")
    assert "already bound" in succeed(guest, "bind", guest.address(SPARE))


def test_holds_the_drive_and_the_host_while_it_asks_and_checks_again_afterwards(guest):
    device = guest.device(SPARE)
    asking = guest.start_ntbench("bind", device)
    asking.expect("to go on")
    assert "in use" in guest.sh(f"! mkfs.ext4 -q {device} 2>&1")
    assert "Another ntbench command" in guest.ntbench("bind", guest.address(TWIN), "--yes").stderr
    guest.call(host_jobs.write, device, 0, b"data")
    asking.type(f"{SPARE}\n")
    finished = asking.wait()
    guest.call(host_jobs.write, device, 0, bytes(4))
    assert (finished.returncode, state(guest)) == (RefusedError.exit_code, UNTOUCHED)
    assert "it holds data" in finished.stderr


def test_a_dry_run_and_a_plain_user_change_nothing(guest):
    assert "driver_override" in succeed(guest, "bind", guest.device(SPARE), "--dry-run")
    for arguments in (("bind", "--yes"), ("bind", "--dry-run"), ("unbind",)):
        finished = guest.ntbench(*arguments, guest.device(SPARE), as_user=True)
        assert finished.returncode == RefusedError.exit_code
        assert "sudo" in finished.stderr
    assert state(guest) == UNTOUCHED


def test_unbind_refuses_while_a_process_holds_the_group(guest):
    succeed(guest, "bind", guest.address(SPARE), "--yes")
    holder = guest.start(host_jobs.hold_open, f"/dev/vfio/{state(guest)['nodes'][0]}", as_user=True)
    holder.expect("holding")
    finished = guest.ntbench("unbind", guest.address(SPARE))
    holder.signal(signal.SIGKILL)
    holder.wait()
    assert f"(process {holder.pid}) is using it" in finished.stderr
    assert guest.driver(SPARE) == "vfio-pci"


def test_leaves_alone_a_drive_that_another_tool_bound_and_keeps_an_earlier_override(guest):
    address = guest.address(SPARE)
    move = f"cd /sys/bus/pci/devices/{address}; echo $to > driver_override; echo {address} > driver/unbind\n"
    move += f"echo {address} > /sys/bus/pci/drivers_probe"
    guest.sh(f"modprobe vfio-pci; to=vfio-pci; {move}")
    assert "not from ntbench" in guest.ntbench("unbind", address).stderr
    assert "something else gave it to vfio-pci" in guest.ntbench("bind", address, "--yes").stderr
    guest.sh(f"to=nvme; {move}")
    succeed(guest, "bind", guest.device(SPARE), "--yes")
    succeed(guest, "unbind", address)
    assert state(guest) == UNTOUCHED | {"override": "nvme"}
    guest.sh(f"echo > /sys/bus/pci/devices/{address}/driver_override")
    assert "is not bound" in succeed(guest, "unbind", address)


def stopped_at(guest, step, stop, *arguments):
    return guest.start(interruptions.at_step, step, stop, agent.ntbench, *arguments).wait()


def test_unbind_repairs_a_bind_that_was_killed_at_any_step(guest):
    address, drivers = guest.address(SPARE), set()
    for step in itertools.count(1):
        if stopped_at(guest, step, interruptions.kill, "bind", address, "--yes").returncode == 0:
            break
        drivers.add((guest.driver(SPARE), state(guest)["override"]))
        succeed(guest, "unbind", address)
        assert state(guest) == UNTOUCHED, step
    assert drivers == {("nvme", "(null)"), ("nvme", "vfio-pci"), (None, "vfio-pci"), ("vfio-pci", "vfio-pci")}


def test_unbind_finishes_an_unbind_that_was_killed_at_any_step(guest):
    address = guest.address(SPARE)
    for step in itertools.count(1):
        succeed(guest, "bind", address, "--yes")
        if stopped_at(guest, step, interruptions.kill, "unbind", address).returncode == 0:
            break
        succeed(guest, "unbind", address)
        assert state(guest) == UNTOUCHED, step
    assert step > 6


def test_a_failure_at_any_step_of_bind_is_rolled_back(guest):
    rolled_back = 0
    for step in itertools.count(1):
        finished = stopped_at(guest, step, interruptions.fail, "bind", guest.address(SPARE), "--yes")
        if interruptions.STOPPED not in finished.stdout:
            break
        if finished.returncode == 0:  # the step was one that may fail, such as tidying up
            succeed(guest, "unbind", guest.address(SPARE))
        rolled_back += "All was rolled back" in finished.stderr
        assert state(guest) == UNTOUCHED, finished.stderr
    assert rolled_back > 8


def test_rolls_back_when_vfio_pci_does_not_take_the_drive(guest):
    guest.sh("modprobe -r vfio-pci; mkdir /etc/modprobe.d")
    guest.sh("echo 'install vfio_pci /bin/true' > /etc/modprobe.d/x.conf")
    finished = guest.ntbench("bind", guest.address(SPARE), "--yes")
    guest.sh("rm -r /etc/modprobe.d")
    assert "has no driver instead of vfio-pci" in finished.stderr
    assert "All was rolled back" in finished.stderr
    assert state(guest) == UNTOUCHED


def test_doctor_judges_every_drive_and_its_snapshot_replays_without_serial_numbers(guest):
    succeed(guest, "bind", guest.address(SPARE), "--yes")
    snapshot = guest.shared / "snapshot.json"
    report = doctor(guest, "/scratch", "--save-snapshot", snapshot)
    assert verdicts(guest, report) == {
        SPARE: "bound", TWIN: "bindable", "TWO-SPACES": "bindable", "MULTIPATH": "bindable",
        "CROWDED-1": "refused", "CROWDED-2": "refused", "FAILING": "unknown",
    }  # fmt: skip
    assert [source["name"] for source in report["sources"] if source["ready"]] == ["mmap", "direct", "nvme"]
    assert doctor(guest, "--snapshot", snapshot) == report
    assert not [drive for drive in guest.machine.drives if drive.serial in snapshot.read_text()]
    assert verdicts(guest, doctor(guest, as_user=True))[TWIN] == "unknown"
    storage = guest.call(describe_storage, guest.address(SPARE), as_user=True)
    assert (storage.name, storage.kind) == ("QEMU NVMe Ctrl", "emulated")


def test_after_setup_and_bind_a_plain_user_can_use_the_drive(guest):
    def nvme_is_ready():
        return next(s["ready"] for s in doctor(guest, as_user=True)["sources"] if s["name"] == "nvme")

    files = guest.sh("find /etc /var | sort")
    succeed(guest, "bind", guest.address(SPARE), "--yes")
    assert not nvme_is_ready()
    assert "+reviewer - memlock unlimited" in succeed(guest, "setup", as_user=True)
    succeed(guest, "setup", "--apply")
    assert nvme_is_ready()
    assert "No file needs a change" in succeed(guest, "setup", "--apply")
    succeed(guest, "setup", "--undo")
    assert guest.sh("find /etc /var | sort") == files


def test_with_udev_running_the_rules_give_the_user_our_nodes_and_no_others(guest):
    address, twin = guest.address(SPARE), guest.device(TWIN)
    succeed(guest, "setup", "--apply")
    guest.sh(f"""
        cd /tools/usr/lib/udev/rules.d; cp 60-block.rules 60-persistent-storage.rules /etc/udev/rules.d
        /tools/usr/lib/systemd/systemd-udevd --daemon --resolve-names=never
        printf 'label: gpt\\n,,{PARTITION_TYPE}\\n' | sfdisk -q {twin}
    """)
    try:
        guest.sh("udevadm settle")
        assert guest.call(host_jobs.rights, f"{twin}p1", twin, as_user=True) == ["r", ""]
        succeed(guest, "bind", twin, "--yes")
        succeed(guest, "bind", address, "--yes")
        ours, others = state(guest)["nodes"]
        guest.sh(f"""
            cd /dev/vfio; chown root *; setfacl --remove-all *; rm /run/ntbench/vfio-group-{others}
            udevadm trigger --subsystem-match=vfio --settle
        """)
        assert guest.call(host_jobs.rights, f"/dev/vfio/{ours}", f"/dev/vfio/{others}", as_user=True) == [
            "rw",
            "",
        ]
    finally:
        succeed(guest, "unbind", guest.address(TWIN))
        twin = guest.device(TWIN)
        guest.sh("udevadm control --exit; rm -rf /run/udev /dev/disk /etc/udev/rules.d/60-*")
        guest.sh(f"blkdiscard -f {twin}; blockdev --rereadpt {twin}")
        succeed(guest, "setup", "--undo")
