"""The `nvme` source: the drives write a staged model's weights straight into the caller's buffer."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from queue import Empty, SimpleQueue

from ntbench.common.bound_drives import marked_addresses
from ntbench.common.errors import NtbenchError
from ntbench.common.progress import Progress, silent
from ntbench.engine.backends.memory import PAGE_BYTES, HostBuffer
from ntbench.engine.gguf.tensor import Extent
from ntbench.engine.models.model import Model
from ntbench.engine.sources.base import Read, Source
from ntbench.engine.sources.completion import Completion
from ntbench.engine.sources.nvme.drives import BoundDrives, NamespaceReader
from ntbench.engine.sources.nvme.prp import DmaTarget
from ntbench.engine.sources.nvme.reads import Transfer
from ntbench.engine.staging.catalog import Locator, StagedModel
from ntbench.engine.staging.search import check_fresh
from ntbench.engine.staging.striping import DriveRange

_HOW_TO_ENABLE = (
    "With a spare NVMe drive (`ntbench doctor` lists them): "
    "sudo ntbench stage MODEL DEVICE && sudo ntbench bind DEVICE"
)


class _NvmeRead(Transfer):
    def __init__(
        self, runs: Sequence[DriveRange], buffer_offset: int, lead_bytes: int, pending: set["_NvmeRead"]
    ) -> None:
        super().__init__(sum(run.size_bytes for run in runs))
        self.runs = runs
        self.buffer_offset = buffer_offset
        self.completion = Completion(buffer_offset + lead_bytes)
        self._pending = pending

    def finish(self, error: Exception | None = None) -> None:
        self._pending.discard(self)
        self.completion.finish(error)


class NvmeSource(Source):
    """One thread owns the drives, from here until they are closed.

    Signals reach only the main thread, so Ctrl-C can cut short neither a batch nor the shutdown. That
    thread holds the buffer until the drives' DMA has stopped, whatever becomes of the caller.
    """

    def __init__(self, bound: BoundDrives, staged: StagedModel[NamespaceReader], buffer: HostBuffer) -> None:
        self._bound = bound
        self._namespaces = staged.drives
        self._queues = list(dict.fromkeys(namespace.reads for namespace in staged.drives))
        self._locator = Locator(staged.staging, staged.striping())
        self._target = DmaTarget(bound.container, buffer)
        self._inbox: SimpleQueue[_NvmeRead | None] = SimpleQueue()
        self._pending: set[_NvmeRead] = set()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="nvme", daemon=True)
        self._thread.start()

    def start(self, extent: Extent, buffer_offset: int) -> Read:
        runs, lead_bytes = self._locator.locate(extent)
        read = _NvmeRead(runs, buffer_offset, lead_bytes, self._pending)
        room_bytes = self._target.size_bytes - buffer_offset
        if self._closed or buffer_offset < 0 or buffer_offset % PAGE_BYTES or read.missing_bytes > room_bytes:
            raise ValueError(f"cannot read {extent} to offset {buffer_offset}")
        if runs:
            self._inbox.put(read)
        else:
            read.finish()
        return read.completion

    def counted_bytes(self) -> int:
        return sum(queue.completed_bytes for queue in self._queues)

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
                if read := self._inbox.get():
                    read.finish(error)
        else:
            self._fail_pending(NtbenchError("The read was cancelled."))

    def _fail_pending(self, error: Exception) -> None:
        for read in list(self._pending):
            read.finish(error)

    def _serve(self) -> None:
        """Poll until `close`. Between polls it sleeps without the GIL, until a read starts or is due."""
        while True:
            pause_s = min(queue.poll() for queue in self._queues)
            with suppress(Empty):
                read = self._inbox.get(timeout=pause_s)
                while read:
                    self._pending.add(read)
                    for drive, offset, size_bytes, done_bytes in read.runs:
                        target_offset = read.buffer_offset + done_bytes
                        self._namespaces[drive].add(read, offset, size_bytes, self._target, target_offset)
                    read = self._inbox.get_nowait()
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
