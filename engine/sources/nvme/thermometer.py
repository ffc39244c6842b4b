"""Reads a drive's temperature from its SMART / Health log, as the kernel's hwmon device does."""

import time

from ntbench.common import temperature
from ntbench.engine.sources.nvme import spec
from ntbench.engine.sources.nvme.admin import AdminCommand
from ntbench.engine.sources.nvme.controller import Controller


def _celsius(kelvin: int) -> float | None:
    return round(kelvin - 273.15, 2) if kelvin else None


class Thermometer:
    """The thread that polls the drive's reads polls this too, so it never waits for an answer."""

    def __init__(self, controller: Controller) -> None:
        self.log = temperature.TemperatureLog(_celsius(controller.identity.wctemp))
        self._controller = controller
        self._due_s = 0.0
        self._cid: int | None = None

    def poll(self) -> None:
        controller, now_s = self._controller, time.perf_counter()
        if self._cid is None and now_s >= self._due_s:
            self._due_s = now_s + temperature.TEMPERATURE_PERIOD_S
            numd_and_lid = spec.SMART_LOG.size // 4 - 1 << 16 | spec.LID_SMART
            self._cid = controller.admin.submit(
                AdminCommand(spec.AdminOpcode.GET_LOG_PAGE, spec.ALL_ONES, controller.page_iova, numd_and_lid)
            )
        if self._cid is not None and (status := controller.admin.status(self._cid)) is not None:
            self._cid = None
            if not status and (celsius := _celsius(*spec.SMART_LOG.unpack_from(controller.page.bytes.data))):
                self.log.readings.append((now_s, celsius))
