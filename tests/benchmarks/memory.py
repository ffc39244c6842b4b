"""The peak memory of a command."""

import subprocess
import sys

# A child's peak starts at its parent's, so a small process stands between pytest and the command.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def peak_rss_bytes(*arguments):
    """Runs `ntbench` with these arguments."""
    command = [sys.executable, "-c", _MEASURE, sys.executable, "-m", "ntbench", *arguments]
    return 1024 * int(subprocess.check_output(command))
