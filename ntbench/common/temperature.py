"""A drive's temperature over time, whichever driver reads it."""

from bisect import bisect_right
from dataclasses import dataclass, field

# Each reading is an admin command that can hold up reads, so every source pays for it equally seldom.
TEMPERATURE_PERIOD_S = 5.0


@dataclass
class TemperatureLog:
    warning_c: float | None = None
    readings: list[tuple[float, float]] = field(default_factory=list)  # `time.perf_counter`, and °C

    def celsius_at(self, time_s: float) -> float | None:
        """The last reading up to that time."""
        count = bisect_right(self.readings, time_s, key=lambda reading: reading[0])
        return self.readings[count - 1][1] if count else None

    @property
    def overheated(self) -> bool:
        return any(self.warning_c and celsius >= self.warning_c for _, celsius in self.readings)
