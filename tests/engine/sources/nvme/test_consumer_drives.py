"""What consumer drives ask for and do wrong. Each case ends in the right tokens or in one message."""

import time
from itertools import pairwise
from types import SimpleNamespace

import pytest

import ntbench
from ntbench.common import temperature
from ntbench.common.errors import NtbenchError
from ntbench.common.sizes import MIB
from ntbench.engine.backends.memory import HostBuffer
from ntbench.engine.sources.nvme import reads
from ntbench.engine.sources.nvme.controller import MOST_RETRIES, Controller
from ntbench.engine.sources.nvme.source import open_nvme
from ntbench.engine.staging.volume import DATA_START
from tests.engine.sources.nvme.simulator import Iommu
from tests.engine.sources.nvme.test_driver import first_matrix
from tests.engine.staging.images import check_reads

DRAMLESS = {"hmpre": 16384, "hmmin": 2048}  # 64 MiB, and at least 8
BAD_BYTE, ALL_BAD = range(DATA_START + 9000, DATA_START + 9001), range(DATA_START, 16 * MIB)
GET_LOG_PAGE, DELETE_QUEUE, IDENTIFY, SET_FEATURES = 2, 0, 6, 9
DEFAULTS = Controller.admin_timeout_s, Controller.io_timeout_s, MOST_RETRIES


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    """The simulator answers within the doorbell's write, so a busy machine cannot cause a timeout."""
    for name in "admin_timeout_s", "io_timeout_s", "teardown_timeout_s":
        monkeypatch.setattr(Controller, name, 0.02)
    monkeypatch.setattr(Controller, "interval_s", 0.005)


def load(model, source="nvme"):
    return ntbench.load(model.paths[0], backend="cpu", threads=1, context=32, ram="1M", source=source)


def generate(llm):
    return llm.generate("Once", max_tokens=6, ignore_stop=True).token_ids


@pytest.fixture(scope="module")
def right_tokens(model):
    with load(model, "mmap") as llm:
        return generate(llm)


def wait_for(condition):
    deadline_s = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.001)


def changing(**state):
    return lambda drive: vars(drive).update(state)


def test_the_timeouts_and_retries_are_those_of_linux():
    assert DEFAULTS == (60, 30, 5)


@pytest.mark.parametrize(
    ("mishap", "resets"),
    [
        (changing(failing_reads=5), 0),
        (changing(lost_reads=1), 1),
        (changing(lost_reads=1, failing_admin_commands=5), 1),
        (changing(lost_reads=1, ready_after_s=0.05), 1),
        (changing(stalled=True, reset_cures=True), 1),
        (changing(fatal=True, reset_cures=True), 1),
        (lambda drive: drive.fall_to_d3(wakes=True), 1),
    ],
    ids=["read errors", "a lost read", "admin errors", "a slow reset", "a stall", "a fatal status", "D3"],
)
def test_the_tokens_are_right_after(bind, model, right_tokens, mishap, resets):
    failing, _ = bind(DRAMLESS, {})
    with load(model) as llm:
        mishap(failing)
        assert generate(llm) == right_tokens
        [warning] = llm.engine.warnings()
        assert warning.startswith("Drive errors") and f"resets: {resets}" in warning
        assert failing.host_memory_bytes == 64 * MIB
    assert failing.events[-2:] == ["released", "shutdown"]


@pytest.mark.parametrize(
    "properties",
    [{"ready_after_s": 0.6, "to": 20}, {"ready_after_s": 0.6, "crwmt": 20}, {"failing_admin_commands": 5}],
    ids=["slow, within CAP.TO", "slow, within CRTO", "admin errors"],
)
def test_the_tokens_are_right_from_a_drive_that_starts_badly(bind, model, right_tokens, properties):
    bind(properties)
    with load(model) as llm:
        assert generate(llm) == right_tokens


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ({"failing_admin_commands": 6}, "answered Identify with Internal Error"),
        ({"ignored_opcodes": (IDENTIFY,)}, "did not answer Identify within 0.02 s"),
    ],
)
def test_a_drive_that_cannot_start_is_named_with_the_reason(bind, model, properties, message):
    [drive] = bind(properties)
    with pytest.raises(NtbenchError, match=f"{drive.address} {message}"):
        load(model)


@pytest.mark.parametrize(
    ("mishap", "message"),
    [
        (changing(bad_bytes=ALL_BAD), "could not read byte .*Unrecovered Read Error"),
        (changing(failing_reads=10**9), "could not read byte .*Data Transfer Error"),
        (changing(stalled=True), "has stopped answering.*5 retries did not help"),
        (changing(stalled=True, ready_after_s=99), "has stopped answering.*did not become ready"),
        (
            changing(stalled=True, ignored_opcodes=(SET_FEATURES,)),
            "has stopped .*did not answer Set Features",
        ),
        (changing(fatal=True), "reports a fatal error, and resetting it failed"),
        (changing(stalled=True, wanted_back=True), "is being removed or unbound"),
        (
            lambda drive: drive.fall_to_d3(wakes=False),
            r"(?s:has been removed.*\(D3\).*power the machine off)",
        ),
    ],
    ids=["bad block", "errors", "stall", "no restart", "deaf", "fatal", "unbound", "D3"],
)
def test_one_message_fails_every_read_once_dma_has_stopped_after(bind, model, mishap, message):
    failing, sound = bind(DRAMLESS, {})
    healthy = {name: value for name, value in vars(failing).items() if isinstance(value, int | range | tuple)}
    with load(model) as llm:
        mishap(failing)
        with pytest.raises(NtbenchError, match=f"^The drive {failing.address} {message}"):
            generate(llm)
        assert failing.iommu is sound.iommu is None
    assert sound.clean_shutdowns == 1
    vars(failing).update(healthy)
    with open_nvme(model, buffer := HostBuffer(3 * MIB)) as nvme:
        check_reads(nvme, buffer, model, [first_matrix(model)])


@pytest.mark.parametrize(("status", "tries"), [(0x281, 6), (0x4281, 1)], ids=["retryable", "Do Not Retry"])
def test_a_failed_read_is_retried_five_times_unless_the_drive_forbids_it(bind, model, status, tries):
    [drive] = bind({"bad_bytes": BAD_BYTE, "bad_status": status})
    with open_nvme(model, HostBuffer(MIB)) as nvme:
        drive.read_sizes.clear()
        for _ in range(2):  # the second read is never sent
            with pytest.raises(NtbenchError, match="Unrecovered Read Error"):
                nvme.start(first_matrix(model), 0).wait()
    assert len(drive.read_sizes) == tries


def test_a_lost_read_is_noticed_while_others_complete(bind, model):
    [drive] = bind({})
    with open_nvme(model, HostBuffer(MIB)) as nvme:
        drive.lost_reads = 1
        lost = nvme.start(first_matrix(model), 0)
        wait_for(lambda: nvme.start(first_matrix(model), MIB // 2).wait() and lost.finished_s)
        assert (lost.wait(), drive.events) == (0, ["reset"])


def test_time_spent_suspended_is_no_timeout(bind, model, monkeypatch):
    [drive] = bind({})
    monkeypatch.setattr(Controller, "io_timeout_s", 30)
    with open_nvme(model, HostBuffer(MIB)) as nvme:
        drive.stalled, doorbell_writes = True, drive.doorbell_writes
        read = nvme.start(first_matrix(model), 0)
        wait_for(lambda: drive.doorbell_writes > doorbell_writes)
        monkeypatch.setattr(reads, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 3600))
        time.sleep(0.05)
        drive.resume()
        assert (read.wait(), drive.events) == (0, [])


@pytest.mark.parametrize(
    ("properties", "lent_mib"), [({}, 0), (DRAMLESS, 64), ({"hmpre": 51200, "hmmin": 2048}, 128)]
)
def test_a_drive_gets_the_host_memory_that_linux_would_lend(bind, model, right_tokens, properties, lent_mib):
    [drive] = bind(properties)
    with load(model) as llm:
        assert (generate(llm), list(llm.engine.warnings())) == (right_tokens, [])
        assert drive.host_memory_bytes == lent_mib * MIB
    assert drive.events == ["lent", "released"] * bool(lent_mib) + ["shutdown"]


@pytest.mark.parametrize(
    ("properties", "memlock_mib", "reason"),
    [
        (DRAMLESS, 32, "Raise the memlock limit"),
        (DRAMLESS | {"refuses_host_memory": True}, 999, "It refused ours with Invalid Field"),
        ({"hmpre": 65536, "hmmin": 65536}, 999, "It needs 256 MiB, and the limit is 128 MiB"),
    ],
)
def test_a_drive_runs_without_host_memory_and_a_warning_says_why(
    bind, model, right_tokens, monkeypatch, properties, memlock_mib, reason
):
    [drive] = bind(properties)
    monkeypatch.setattr(Iommu, "memlock_bytes", memlock_mib * MIB)
    with load(model) as llm:
        assert generate(llm) == right_tokens
        [warning] = llm.engine.warnings()
    assert warning.startswith("No Host Memory Buffer: ") and reason in warning
    assert drive.events == ["shutdown"]


@pytest.mark.parametrize(
    ("state", "events"),
    [
        ({"lost_reads": 1}, ["released", "reset", "lent", "released", "shutdown"]),
        ({"ignored_opcodes": (DELETE_QUEUE,)}, ["released", "reset"]),
        ({"ignored_opcodes": (SET_FEATURES,)}, ["reset"]),
    ],
    ids=["a reset", "a failed shutdown", "a drive that keeps it"],
)
def test_host_memory_is_taken_back_before_it_is_unmapped_despite(bind, model, state, events):
    [drive] = bind(DRAMLESS)
    with open_nvme(model, HostBuffer(MIB)) as nvme:
        vars(drive).update(state)
        nvme.start(first_matrix(model), 0).wait()
    assert drive.events == ["lent", *events]


def test_the_temperature_is_read_only_when_watched_and_then_at_the_common_rate(bind, model, monkeypatch):
    [drive] = bind({"kelvin": 315})
    monkeypatch.setattr(temperature, "TEMPERATURE_PERIOD_S", 0.03)
    with open_nvme(model, HostBuffer(MIB)) as nvme:
        nvme.start(first_matrix(model), 0).wait()
        assert not drive.log_reads
        [log] = nvme.watch_temperature()
        wait_for(lambda: len(log.readings) > 2)
        assert (log.warning_c, log.readings[0][1], log.overheated) == (81.85, 41.85, False)
        drive.kelvin = 355
        wait_for(lambda: log.overheated)
    assert all(later[0] - earlier[0] >= 0.03 for earlier, later in pairwise(log.readings))


def test_a_temperature_that_never_comes_holds_up_no_read(bind, model, monkeypatch):
    [drive] = bind({"ignored_opcodes": (GET_LOG_PAGE,)})
    monkeypatch.setattr(temperature, "TEMPERATURE_PERIOD_S", 0)
    with open_nvme(model, buffer := HostBuffer(MIB)) as nvme:
        [log] = nvme.watch_temperature()
        wait_for(lambda: ("admin", GET_LOG_PAGE) in drive.opcodes)
        check_reads(nvme, buffer, model, [first_matrix(model)] * 3)
        assert (log.readings, drive.events) == ([], [])
        drive.ignored_opcodes, drive.lost_reads = (), 1
        nvme.start(first_matrix(model), 0).wait()
        wait_for(lambda: log.readings)
