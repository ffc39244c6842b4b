"""What test_storage.py runs in the guest."""

from pathlib import Path

from ntbench.hostprep.doctor.checks.system import direct_io
from ntbench.hostprep.host.view import LiveHost


def rate_direct_io(places):
    return [direct_io(LiveHost(models=Path(place))) for place in places]
