"""Builds the CPU kernels for each instruction set, and the expert cache. These need no Python headers."""

import os
import platform
import shlex
import shutil
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import PlatformError

# The compiler must neither fuse nor reorder arithmetic, whatever CFLAGS says: a token's result would then
# differ between two tile shapes.
ARITHMETIC = "-fno-fast-math -ffp-contract=off -fno-math-errno"
FLAGS = f"-std=gnu11 -O3 {ARITHMETIC} -Wall -Wextra -fPIC -fvisibility=hidden -pthread"

INSTRUCTION_SETS = {"portable": ""}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = "-DKERNELS_AVX2 -mavx2 -mfma -mf16c"
    INSTRUCTION_SETS["avx512-vnni"] = (
        "-DKERNELS_AVX512_VNNI -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c"
    )


def find_compiler() -> list[str]:
    if chosen := os.environ.get("CC"):
        return shlex.split(chosen)
    for name in ("cc", "gcc", "clang"):
        if shutil.which(name):
            return [name]
    raise PlatformError(
        "ntbench needs a C compiler for its CPU kernels. Install gcc or clang, then try again."
    )


class BuildKernels(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return f"{Path(*fullname.split('.'))}.so"

    def build_extension(self, extension: Extension) -> None:
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        flags = [*shlex.split(os.environ.get("CFLAGS", "")), *extension.extra_compile_args]
        self.spawn([*find_compiler(), *flags, "-shared", *extension.sources, "-lm", "-o", str(target)])


def library(package: str, name: str, flags: str = "") -> Extension:
    sources = sorted(map(str, Path(*package.split("."), "csrc").glob("*.c")))
    return Extension(f"{package}.{name}", sources, extra_compile_args=f"{FLAGS} {flags}".split())


setup(
    ext_modules=[
        *(
            library("ntbench.engine.backends.cpu", f"kernels-{name}", flags)
            for name, flags in INSTRUCTION_SETS.items()
        ),
        library("ntbench.engine.weights.experts", "expert-cache"),
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"build_ext": {"parallel": len(INSTRUCTION_SETS)}},
)
