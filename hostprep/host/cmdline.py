"""Reads a kernel command line."""

import re

from ntbench.hostprep.host.view import Host

RUNNING = "/proc/cmdline"
ARGUMENT = re.compile(r'(?:"[^"]*"|\S)+')


def split_arguments(line: str) -> list[str]:
    """The kernel's arguments. Those after `--` are for init, and are left out."""
    words: list[str] = ARGUMENT.findall(line)
    return words[: words.index("--")] if "--" in words else words


def running_arguments(host: Host) -> list[str]:
    return split_arguments(host.require(RUNNING))
