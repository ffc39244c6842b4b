"""`stage` and the staged and nvme sources, with a real kernel, an emulated IOMMU and QEMU's NVMe drives."""

import json
import signal
import time
from contextlib import contextmanager

import pytest

from ntbench.common.progress import silent
from ntbench.common.sizes import MIB
from ntbench.common.staged_drive import PARTITION_TYPE
from ntbench.engine.models import open_model
from ntbench.engine.sources.nvme.controller import Controller
from ntbench.engine.staging.block_device import BlockDevice
from ntbench.engine.staging.verifier import damaged_tensors
from ntbench.engine.staging.volume import DATA_START
from ntbench.engine.staging.writer import stage_model
from ntbench.reports.page import write_report
from ntbench.reports.storage import load_result
from tests.engine.staging.images import flip_bit, models_on
from tests.guest import nvme_jobs
from tests.guest.harness import boot
from tests.guest.machine import Drive, Machine
from tests.models import tiny_model

pytestmark = pytest.mark.guest


def read_error(offset, once):
    sector = (DATA_START + offset) // 512
    return f'[inject-error]\nevent = "read_aio"\nsector = "{sector}"\nonce = "{once}"\n'


# The flaky drive holds two models of 1.5 MiB each. The first fails one read, the second every time.
READ_ERRORS = read_error(MIB // 2, once="on") + read_error(2 * MIB, once="off")
DRIVES = (
    Drive("PLAIN", 32),
    Drive("BLOCKS4K", 32, block_size=4096),
    Drive("SMALLMDTS", 32, mdts=1, multipath=True),
    Drive("FLAKY", 32, blkdebug=READ_ERRORS),
    Drive("SPARE", 32, namespaces=2),
)
# Each layout has a model of its own, so that no other drive can serve it.
LAYOUTS = {
    "plain": ("PLAIN",),
    "4096-byte-blocks": ("BLOCKS4K",),
    "small-mdts": ("SMALLMDTS",),
    "striped": ("PLAIN", "BLOCKS4K"),
}
# In 1 MiB of RAM, its experts have a cache of two slots, and its other weights stream too.
MIXTURE = {"architecture": "qwen3moe", "feed_forward": 256}
PROFILE = "repeats: 1\ntokens: 4\nprompt_tokens: 2\nplacement: drive\nsource: [direct, nvme]\n"


def succeed(finished):
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def refused(finished, exit_code):
    assert finished.returncode == exit_code, finished
    return finished.stderr


def path_of(name):
    return f"/scratch/{name}.gguf"


def run(name, source="nvme", tokens=2):
    streaming = ("--backend", "cpu", "--ram", "1M", "--source", source)
    return "run", path_of(name), "-p", "Once", "-n", tokens, "--ignore-stop", *streaming


@pytest.fixture(scope="module")
def guest():
    with boot(Machine(DRIVES, scratch_mib=64, preload=nvme_jobs.PRELOAD)) as guest:
        for seed, name in enumerate([*LAYOUTS, "flaky", "unreadable", "first", "second"]):
            shape = MIXTURE if name == "striped" else {}
            tiny_model(guest.shared / f"{name}.gguf", layers=2, seed=seed, **shape)
        guest.sh(f"cp {guest.shared}/*.gguf /scratch && chmod 644 /scratch/*.gguf && sync")
        yield guest


@contextmanager
def bound(guest, *serials):
    for serial in serials:
        succeed(guest.ntbench("bind", guest.address(serial), "--yes"))
    try:
        yield
    finally:
        for serial in serials:
            succeed(guest.ntbench("unbind", guest.address(serial)))


@pytest.fixture(scope="module")
def staged(guest):
    """What `stage` printed for each layout."""
    printed = {}
    for name, serials in LAYOUTS.items():
        if name == "striped":
            guest.throttle("PLAIN", 30 * MIB)
            guest.throttle("BLOCKS4K", 10 * MIB)
        printed[name] = succeed(guest.ntbench("stage", path_of(name), *map(guest.device, serials), "--yes"))
    for serial in LAYOUTS["striped"]:
        guest.throttle(serial, 0)
    return printed


class TestWithTheKernelsDriver:
    @pytest.mark.parametrize("serial", ["PLAIN", "BLOCKS4K"])
    def test_the_kernel_and_blkid_see_our_partition(self, guest, staged, serial):
        assert str(PARTITION_TYPE) in guest.sh(f"blkid --probe {guest.device(serial)}p1")

    def test_the_faster_drive_gets_the_larger_share(self, guest, staged):
        share = staged["striped"].partition(f"{guest.device('PLAIN')} has ")[2].partition("%")[0]
        assert 60 <= int(share) <= 85

    @pytest.mark.parametrize("name", LAYOUTS)
    def test_the_staged_source_brings_the_bytes_of_the_file(self, guest, staged, name):
        """A plain user needs only the partitions, which `setup`'s udev rule grants."""
        guest.sh("chown reviewer " + " ".join(f"{guest.device(serial)}p1" for serial in LAYOUTS[name]))
        assert 1 <= guest.call(nvme_jobs.read_every_tensor, path_of(name), "staged", as_user=True) < 1.2
        drives = guest.call(nvme_jobs.staged_drives, path_of(name))
        assert [drive.pci_address for drive in drives] == [guest.address(serial) for serial in LAYOUTS[name]]
        assert {(drive.model_name, drive.emulated) for drive in drives} == {("QEMU NVMe Ctrl", True)}


@pytest.fixture(scope="class")
def all_bound(guest, staged):
    serials = sorted(set().union(*LAYOUTS.values()))
    digests = [guest.digest(serial) for serial in serials]
    with bound(guest, *serials):
        yield
    assert [guest.digest(serial) for serial in serials] == digests


@pytest.mark.usefixtures("all_bound")
class TestWithOurDriver:
    @pytest.mark.parametrize("name", LAYOUTS)
    def test_the_nvme_source_brings_the_bytes_of_the_file(self, guest, name):
        assert 1 <= guest.call(nvme_jobs.read_every_tensor, path_of(name), "nvme") < 1.2

    def test_a_plain_user_gets_the_same_tokens_from_every_source(self, guest):
        sources = ("mmap", "direct", "nvme")
        tokens = [
            set(guest.call(nvme_jobs.tokens_from, path_of(name), sources, as_user=True)) for name in LAYOUTS
        ]
        assert [len(found) for found in tokens] == [1] * len(LAYOUTS)
        assert len(set().union(*tokens)) == len(LAYOUTS)

    def test_compare_labels_the_drives_and_reads_the_temperature_that_the_kernel_does(self, guest, tmp_path):
        profile, folder = guest.shared / "sources.yaml", guest.shared / "compared"
        profile.write_text(PROFILE)
        arguments = (path_of("striped"), "--profile", profile, "--backend", "cpu", "-o", folder)
        succeed(guest.start(nvme_jobs.compare_without_report, *arguments, as_user=True).wait())
        result = json.loads((folder / "result.json").read_text())
        direct, nvme = result["cells"]
        assert (direct["status"], nvme["status"], nvme["source"]) == ("ok", "ok", "nvme"), result["cells"]
        assert direct["token_ids"] == nvme["token_ids"]
        kinds = {drive["name"]: drive["kind"] for drive in result["host"]["drives"]}
        assert [kinds[name] for name in nvme["drives"]] == ["emulated"] * 2
        hwmon = guest.sh(f"cat /sys/bus/pci/devices/{guest.address('SPARE')}/nvme/*/hwmon*/temp1_input")
        assert set(nvme["telemetry"]["drive_temperature_c"]) - {None} == {int(hwmon) / 1000}
        write_report([load_result(folder)], tmp_path / "report.html")
        assert "emulated drive" in (tmp_path / "report.html").read_text()

    def test_a_ring_over_the_memlock_limit_is_explained(self, guest):
        message = guest.call(nvme_jobs.open_with_a_ring_of, 16 * MIB, path_of("plain"), as_user=True)
        assert "the memlock limit is 8 MiB" in message

    def test_a_drive_that_somebody_else_gave_to_vfio_is_left_alone(self, guest):
        address = guest.address("PLAIN")
        guest.sh(f"cd /sys/bus/pci/drivers/vfio-pci; echo {address} >unbind; echo {address} >bind")
        message = refused(guest.ntbench(*run("plain")), 5)
        assert "No bound drive holds" in message
        assert "sudo ntbench bind DEVICE" in message
        succeed(guest.ntbench("bind", address, "--yes"))


@pytest.fixture(scope="class")
def right_text(guest):
    """Binds the flaky drive. It is staged from outside: reading it back would meet its read errors."""
    with guest.image("FLAKY").open("r+b") as image:
        device = BlockDevice("FLAKY", image.fileno())
        stage_model(open_model(guest.shared / "flaky.gguf"), [device], [device])
        stage_model(open_model(guest.shared / "unreadable.gguf"), [device], [])
    guest.sh(f"blockdev --rereadpt {guest.device('FLAKY')}")
    with bound(guest, "FLAKY"):
        yield succeed(guest.ntbench(*run("flaky", "direct", tokens=8))).removesuffix("\n")


def plug_in_again(guest, serial):
    deadline_s = time.monotonic() + 60
    while serial in [device["name"] for device in guest.qmp("qom-list", path="/machine/peripheral")]:
        assert time.monotonic() < deadline_s, "the guest never let the drive go"
        time.sleep(0.1)
    backend = guest.machine.drive(serial).backend()
    guest.qmp("device_add", driver="nvme", id=serial, serial=serial, bus=f"{serial}-port", drive=backend)
    guest.device(serial)


class TestMishaps:
    @pytest.fixture(autouse=True)
    def the_next_run_works(self, guest, right_text):
        yield
        guest.throttle("FLAKY", 0)
        text = succeed(guest.ntbench(*run("flaky"))).removesuffix("\n")
        assert text and right_text.startswith(text)

    @pytest.fixture
    def running(self, guest, right_text):
        """A run that has begun to print, and is slowed so that it has reads in flight."""
        process = guest.start_ntbench(*run("flaky", tokens=2000))
        process.expect(right_text[:2])
        guest.throttle("FLAKY", MIB)
        return process

    @staticmethod
    def end_of(process, right_text, limit_s=Controller.teardown_timeout_s):
        finished = process.wait(limit_s)
        text = finished.stdout.removesuffix("\n")
        assert text[: len(right_text)] == right_text[: len(text)]
        return finished

    def test_a_read_that_fails_once_is_retried(self, guest):
        [warning] = guest.call(nvme_jobs.read_with_warnings, path_of("flaky"))
        assert "reads retried: 1, resets: 0" in warning

    def test_a_read_that_always_fails_ends_the_run(self, guest):
        finished = guest.ntbench(*run("unreadable"))
        assert "could not read byte" in refused(finished, 1)
        assert "Unrecovered Read Error" in finished.stderr
        assert not finished.stdout.strip()

    def test_a_controller_that_stalls_is_reset_and_then_brings_the_right_bytes(self, guest):
        process = guest.start(nvme_jobs.read_through_a_stall, path_of("flaky"))
        for prompt, bytes_per_s in ("open", 1), ("stalled", 0):
            process.expect(prompt)
            guest.throttle("FLAKY", bytes_per_s)
            process.type("\n")
        [warning] = process.wait().value
        assert "resets: 1" in warning

    def test_a_controller_that_stops_answering_ends_the_run(self, guest, right_text):
        running = guest.start(nvme_jobs.impatiently, *run("flaky", tokens=2000))
        running.expect(right_text[:2])
        guest.throttle("FLAKY", 1)
        finished = self.end_of(running, right_text, 60)
        assert "has stopped answering" in refused(finished, 1)

    def test_ctrl_c_ends_the_run(self, running, right_text):
        running.signal(signal.SIGINT)
        finished = self.end_of(running, right_text)
        assert "Interrupted" in refused(finished, 130)

    def test_sigkill_leaves_the_drive_fit_for_the_next_run(self, running, right_text):
        running.signal(signal.SIGKILL)
        assert self.end_of(running, right_text).returncode == -signal.SIGKILL

    def test_a_drive_that_is_unplugged_ends_the_run(self, guest, running, right_text):
        guest.qmp("device_del", id="FLAKY")
        assert "is being removed" in refused(self.end_of(running, right_text), 1)
        plug_in_again(guest, "FLAKY")
        succeed(guest.ntbench("bind", guest.address("FLAKY"), "--yes"))


class TestStage:
    @pytest.fixture
    def device(self, guest):
        """The second namespace of a blank drive."""
        for namespace in 1, 2:
            with guest.image("SPARE", namespace).open("r+b") as image:
                image.write(bytes(32 * MIB))
            guest.sh(f"blockdev --flushbufs --rereadpt {guest.device('SPARE', namespace)}")
        return guest.device("SPARE", 2)

    @staticmethod
    def fingerprint(guest, name):
        return open_model(guest.shared / f"{name}.gguf").fingerprint[:12]

    def test_a_kill_at_any_step_leaves_earlier_models_whole_and_the_new_one_invisible(self, guest, device):
        """Each attempt starts from what the kill before it left. The first manifest is the commit."""
        first, second = (self.fingerprint(guest, name) for name in ("first", "second"))
        for name, step, whole in (
            ("first", "backup table", []),
            ("first", "second manifest", [first]),
            ("second", "tensors", [first]),
            ("second", "first manifest", [first]),
            ("second", "second manifest", [second, first]),
        ):
            killed = guest.start(nvme_jobs.stage_until_killed, step, path_of(name), device, "--yes").wait()
            assert killed.returncode == -signal.SIGKILL, killed
            assert whole_models(guest.image("SPARE", 2)) == whole
        assert succeed(guest.ntbench("stage", "--verify", device)).count("is whole") == 2

    def test_verify_finds_a_flipped_bit_and_remove_takes_the_model_off(self, guest, device):
        succeed(guest.ntbench("stage", path_of("first"), device, stdin="SPARE\n"))
        fingerprint = self.fingerprint(guest, "first")
        assert fingerprint in succeed(guest.ntbench("stage", "--list"))
        flip_bit(guest.image("SPARE", 2), DATA_START + 1234)
        damage = "is damaged in blk.0.attn_q.weight."
        assert damage in refused(guest.ntbench("stage", path_of("first"), device, "--verify"), 4)
        with bound(guest, "SPARE"):
            assert damage in refused(guest.ntbench("stage", "--verify", guest.address("SPARE")), 4)
            checked = guest.ntbench("selftest", "--only", "staged")
            assert (checked.returncode, damage in checked.stdout) == (4, True)
        device = guest.device("SPARE", 2)
        assert "none of the models" in refused(guest.ntbench("stage", "--remove", "Huge", device, "--yes"), 2)
        succeed(guest.ntbench("stage", "--remove", fingerprint, device, "--yes"))
        assert whole_models(guest.image("SPARE", 2)) == []

    def test_other_data_is_destroyed_only_with_the_serial_number_and_never_while_in_use(self, guest, device):
        guest.sh(f"mkfs.ext4 -q {device} && mkdir -p /mnt && mount -o ro,noload {device} /mnt")
        digest, stage = guest.digest("SPARE"), ("stage", path_of("first"), device)
        assert "mounted" in refused(guest.ntbench(*stage, "--yes", "--erase", "SPARE"), 3)
        guest.sh("umount /mnt")
        assert "ext4" in refused(guest.ntbench(*stage, "--yes"), 3)
        assert "serial number 'PLAIN'" in refused(guest.ntbench(*stage, "--yes", "--erase", "PLAIN"), 3)
        assert "DESTROYED" in refused(guest.ntbench(*stage, "--erase", "SPARE", stdin="yes\n"), 3)
        ambiguous = (*stage[:2], guest.address("SPARE"), "--yes", "--erase", "SPARE")
        assert "has 2 namespaces" in refused(guest.ntbench(*ambiguous), 2)
        assert guest.digest("SPARE") == digest
        succeed(guest.ntbench(*stage, "--yes", "--erase", "SPARE"))
        assert whole_models(guest.image("SPARE", 2)) == [self.fingerprint(guest, "first")]
        assert "ext4" not in guest.sh(f"blkid --probe {device}")


def whole_models(image_path):
    """The fingerprints on a drive, newest first, as read and checked from outside the guest."""
    with image_path.open("rb") as image:
        models = models_on(BlockDevice("image", image.fileno()))
        assert not any(damaged_tensors(staged, silent) for staged in models)
    return [staged.staging.fingerprint[:12] for staged in models]
