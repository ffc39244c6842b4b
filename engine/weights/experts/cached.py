"""Experts behind caches. It picks the way that each pass gets them, and clears up after one that fails."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from ntbench.common.progress import Progress
from ntbench.engine.backends.base import Backend, Floats
from ntbench.engine.backends.device import Device, DeviceBackend
from ntbench.engine.models.ops import ExpertStacks, Launch
from ntbench.engine.sources.files import ModelFiles
from ntbench.engine.weights.experts.counts import ExpertCounts
from ntbench.engine.weights.experts.pool import Pool
from ntbench.engine.weights.experts.reader import ExpertReader, Filler
from ntbench.engine.weights.experts.service import MailboxService
from ntbench.engine.weights.experts.waves import Waves
from ntbench.engine.weights.timeline import Timeline

_MOST_STALLS = 3  # in a row; then something, such as a profiler, keeps the host and the GPU from overlapping


@dataclass(frozen=True)
class Supply:
    """The caches, and what fills them."""

    files: ModelFiles
    pools: Mapping[ExpertStacks, Pool]
    reader: ExpertReader
    filler: Filler
    service: MailboxService | None  # None where the GPU cannot fetch for itself


class CachedExperts:
    def __init__(
        self, backend: Backend[Any, Any, Any, Any], device: Device | None, supply: Supply, timeline: Timeline
    ) -> None:
        self._backend = backend
        self._device = device
        self._supply = supply
        self._timeline = timeline
        self._pools = list(dict.fromkeys(supply.pools.values()))
        self._waves = Waves(backend, device, supply.reader, timeline)
        self._serving: MailboxService | None = None
        self._stalls = 0
        self._unfinished = False

    def run_pass(
        self, launch: Launch, layers: Sequence[ExpertStacks], tokens: int, may_replay: bool
    ) -> Floats:
        service = self._supply.service
        # A timeline needs the uploads as events of their own.
        if (
            service
            and may_replay
            and tokens == 1
            and not self._timeline.recording
            and self._stalls < _MOST_STALLS
        ):
            logits = self._attempt(launch, layers, service)
            self._stalls = self._stalls + 1 if logits is None else 0
            if logits is not None:
                return logits
        logits = self._attempt(launch, layers, None)
        assert logits is not None
        return logits

    def add(self, x: Any, layer: ExpertStacks) -> None:
        if self._serving:
            assert isinstance(self._backend, DeviceBackend)
            self._backend.add_served_experts(x, self._serving.mailbox(layer))
        else:
            self._waves.add(x, layer, self._supply.pools[layer])

    def counts(self) -> ExpertCounts:
        return reduce(ExpertCounts.plus, (pool.counts() for pool in self._pools))

    def wait_until_filled(self, progress: Progress) -> None:
        self._supply.filler.wait(progress)

    def _attempt(
        self, launch: Launch, layers: Sequence[ExpertStacks], service: MailboxService | None
    ) -> Floats | None:
        """None if the GPU gave up waiting for an answer, as it does while this process is suspended."""
        if self._unfinished:
            self._clear_up()
        self._serving = service
        for pool in self._pools:
            pool.cache.begin_pass()
        self._unfinished = True
        if service:
            service.prepare(layers)
            try:
                result = launch(True)
                service.serve()
            except BaseException:
                service.mailboxes.call_off()
                raise
        else:
            result = launch(False)
        logits = self._backend.download(result)
        self._supply.files.check_unchanged()
        if service and service.mailboxes.called_off:
            return None
        self._unfinished = False
        return logits

    def _clear_up(self) -> None:
        """This waits until the next pass, so that a second Ctrl-C cannot leave it half done."""
        self._supply.reader.abandon()
        if self._device:
            self._device.record_event("upload").wait()
            self._device.record_event("compute").wait()
        for pool in self._pools:
            pool.cache.forget_pass()
