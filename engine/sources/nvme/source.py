"""The `nvme` source: the drives write a staged model's weights straight into the caller's buffer."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from queue import Empty, SimpleQueue

from ntbench.common.bound_drives import marked_addresses
from ntbench.common.errors import NtbenchError
from ntbench.common.progress import Progress, silent
from ntbench.common.temperature import TemperatureLog
from ntbench.engine.backends.memory import PAGE_BYTES, HostBuffer
from ntbench.engine.gguf.tensor import Extent
from ntbench.engine.models.model import Model
from ntbench.engine.sources.base import Read, Source
from ntbench.engine.sources.nvme.drives import BoundDrives, NamespaceReader
from ntbench.engine.sources.nvme.prp import DmaTarget
from ntbench.engine.sources.nvme.reads import Transfer
from ntbench.engine.sources.nvme.thermometer import Thermometer
from ntbench.engine.staging.catalog import StagedModel
from ntbench.engine.staging.search import check_fresh
from ntbench.engine.staging.striping import DriveRange

_HOW_TO_ENABLE = (
    "With a spare NVMe drive (`ntbench doctor` lists them): "
    "sudo ntbench stage MODEL DEVICE && sudo ntbench bind DEVICE"
)


class NvmeSource(Source):
    """A polling thread owns the drives from construction until `close`.

    Python raises KeyboardInterrupt only in the main thread, so Ctrl-C cannot interrupt a submission or the
    shutdown. The polling thread keeps the buffer alive until DMA has stopped, even if the caller is gone.
    """

    def __init__(self, bound: BoundDrives, staged: StagedModel[NamespaceReader], buffer: HostBuffer) -> None:
        self._bound = bound
        self._staged = staged
        self._queues = {namespace.controller: namespace.reads for namespace in staged.drives}
        self._target = DmaTarget(bound.container, buffer)
        for controller in self._queues:  # after the buffer, which has first claim on the memlock limit
            controller.lend_host_memory()
        self._thermometers: list[Thermometer] = []
        self._inbox: SimpleQueue[tuple[Transfer, list[DriveRange], int] | None] = SimpleQueue()
        self._pending: deque[Transfer] = deque()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="nvme", daemon=True)
        self._thread.start()

    def start(self, extent: Extent, buffer_offset: int) -> Read:
        ranges, lead_bytes = self._staged.locate(extent)
        read = Transfer(sum(span.size_bytes for span in ranges), buffer_offset + lead_bytes)
        room_bytes = self._target.size_bytes - buffer_offset
        if self._closed or buffer_offset < 0 or buffer_offset % PAGE_BYTES or read.missing_bytes > room_bytes:
            raise ValueError(f"cannot read {extent} to offset {buffer_offset}")
        if ranges:
            self._inbox.put((read, ranges, buffer_offset))
        else:
            read.finish()
        return read

    def counted_bytes(self) -> int:
        return sum(queue.completed_bytes for queue in self._queues.values())

    def warnings(self) -> Iterator[str]:
        for controller, queue in self._queues.items():
            drive = controller.identity.mn
            if problem := controller.host_memory_problem:
                yield f"No Host Memory Buffer: {drive} asks for one, and may be slower without it. {problem}"
            if queue.retries or queue.resets:
                yield (
                    f"Drive errors: {drive} failed or stalled, which cost time (reads retried: "
                    f"{queue.retries}, resets: {queue.resets}). Check its seating and cooling."
                )

    def watch_temperature(self) -> list[TemperatureLog]:
        self._thermometers = self._thermometers or [Thermometer(controller) for controller in self._queues]
        return [thermometer.log for thermometer in self._thermometers]

    def close(self) -> None:
        self._closed = True
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        try:
            with closing(self._bound):
                self._serve()
        except Exception as error:
            self._fail_pending(error)
            while not (self._closed and self._inbox.empty()):
                if request := self._inbox.get():
                    request[0].finish(error)
        else:
            self._fail_pending(NtbenchError("The read was cancelled."))

    def _fail_pending(self, error: Exception) -> None:
        for read in self._pending:
            if read.missing_bytes:
                read.finish(error)

    def _serve(self) -> None:
        """Poll until `close`. Between polls, sleep without the GIL until a read starts or a poll is due."""
        namespaces = self._staged.drives
        while True:
            pause_s = min(queue.poll() for queue in self._queues.values())
            for thermometer in self._thermometers:
                thermometer.poll()
            while self._pending and not self._pending[0].missing_bytes:
                self._pending.popleft()
            with suppress(Empty):
                request = self._inbox.get(timeout=pause_s)
                while request:
                    read, ranges, start = request
                    self._pending.append(read)
                    for drive, offset, size_bytes, done_bytes in ranges:
                        namespaces[drive].add(read, offset, size_bytes, self._target, start + done_bytes)
                    request = self._inbox.get_nowait()
                return


def find_bound(
    model: Model, stack: ExitStack, progress: Progress
) -> tuple[BoundDrives, StagedModel[NamespaceReader]]:
    """Open the bound drives that hold the model. No other process can use them until `stack` closes."""
    bound = stack.enter_context(closing(BoundDrives(marked_addresses())))
    staged = bound.survey.find(model, "bound drive", _HOW_TO_ENABLE)
    bound.keep_only({namespace.name for namespace in staged.drives})
    check_fresh(model, staged.staging, progress)
    return bound, staged


def open_nvme(model: Model, buffer: HostBuffer, progress: Progress = silent) -> Source:
    with ExitStack() as stack:
        source = NvmeSource(*find_bound(model, stack, progress), buffer)
        stack.pop_all()
    return source
