"""Which CuPy, NVRTC and gcc are installed, judged by file names: importing CuPy takes seconds."""

import os
import platform
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ntbench.hostprep.host.facts import Software

_WHEEL_LIBRARIES = ("nvidia/cuda_nvrtc/lib", "nvidia/cu[0-9]*/lib")


def _matches(folders: Iterable[str | Path], pattern: str) -> Iterator[re.Match[str]]:
    for folder in dict.fromkeys(folders):
        with suppress(OSError):
            yield from filter(None, map(re.compile(pattern).fullmatch, os.listdir(folder)))  # noqa: PTH208


def _library_folders() -> Iterator[str | Path]:
    for folder in sys.path:
        for pattern in _WHEEL_LIBRARIES:
            yield from Path(folder).glob(pattern)
    for toolkit in (os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), "/usr/local/cuda"):
        if toolkit:
            yield f"{toolkit}/lib64"
    yield from os.environ.get("LD_LIBRARY_PATH", "").split(":")
    yield from (
        f"{sys.prefix}/lib",
        f"/usr/lib/{os.uname().machine}-linux-gnu",
        "/usr/lib64",
        "/opt/cuda/lib64",
    )


def _majors(folders: Iterable[str | Path], pattern: str) -> tuple[int, ...]:
    return tuple(sorted({int(match[1]) for match in _matches(folders, pattern)}))


def describe() -> Software:
    cupy = _matches(sys.path, r"(cupy(?:_cuda\w+)?)-([^-]+)\.dist-info")
    packages = {match[1].replace("_", "-"): match[2] for match in cupy}
    libc, libc_version = platform.libc_ver()
    return Software(
        python=sys.version.split()[0],
        glibc=libc_version if libc == "glibc" else "",
        packages=packages,
        nvrtc=_majors(_library_folders(), r"libnvrtc\.so\.(\d+)(?:\.\d+)*") if packages else (),
        gcc=_majors(Path("/usr/lib/gcc").glob("*linux*"), r"(\d+)[.\d]*"),
    )
