"""What to do when a test's outside tool is missing, or it reaches for the network unmarked."""

import os
import shutil
import subprocess

import pytest

unmarked_test = None  # the running test's id, unless it has the `network` marker


def network():
    if unmarked_test:
        pytest.fail(f"{unmarked_test} uses the real model: mark it with @pytest.mark.network", pytrace=False)


def missing(reason):
    """Skip on a developer's machine. CI installs everything, so there a skip is a failure."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def program(name):
    return shutil.which(name) or missing(f"{name} is not on PATH")


def drive_under(path):
    """For tests that count reads. Many systems keep /tmp in RAM."""
    kind = subprocess.run(
        ["stat", "--file-system", "--format=%T", path], capture_output=True, text=True
    ).stdout
    if kind.strip() in ("tmpfs", "ramfs", "zfs"):
        missing(f"{path} is on {kind.strip()}; give pytest a --basetemp on a drive")
