"""Compiles a kernel, and keeps the result on disk. It needs no GPU."""

import hashlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from cupy.cuda import nvrtc

from ntbench.common.errors import NtbenchError, UnavailableError
from ntbench.common.files import cache_folder, write_atomically
from ntbench.engine.backends.cuda import grids
from ntbench.engine.backends.cuda.variants import Variant
from ntbench.engine.gguf.grids import GRID_FORMATS

KERNELS = Path(__file__).with_name("kernels")
_DIGEST_BYTES = hashlib.sha256().digest_size


def target_for(architecture: int) -> str:
    """A cubin target if NVRTC knows the GPU. A newer GPU gets PTX, which the driver compiles."""
    try:
        known = nvrtc.getSupportedArchs()
    except (ImportError, OSError, RuntimeError) as error:
        raise UnavailableError(
            f"NVRTC, which compiles the GPU kernels, cannot be loaded: {str(error).splitlines()[0]}",
            'Run `pip install ".[cuda13]"` in the ntbench folder (cuda12 for a driver older than 580).',
        ) from error
    if architecture in known:
        return f"sm_{architecture}"
    return f"compute_{max(older for older in known if older < architecture)}"


def image_of(variant: Variant, target: str) -> bytes:
    """A module that the driver can load."""
    options = [
        "--std=c++17",
        "-default-device",
        "-ftz=true",
        f"-arch={'sm_90a' if variant.kernel == 'gemm_wgmma' else target}",
        *(f"-D{name}={value}" for name, value in variant.macros),
    ]
    on_grid = any(("FORMAT", block_format.name) in variant.macros for block_format in GRID_FORMATS)
    options += ["-DON_GRID"] if on_grid else []
    key = hashlib.sha256(repr((nvrtc.getVersion(), options, _sources_digest(on_grid))).encode()).hexdigest()[
        :24
    ]
    path = cache_folder() / "kernels" / f"{variant.kernel}-{key}"
    with suppress(OSError):
        stored = path.read_bytes()
        image = stored[_DIGEST_BYTES:]
        if hashlib.sha256(image).digest() == stored[:_DIGEST_BYTES]:  # the driver would crash on a short file
            return image
    image = _compile(f"{variant.kernel}.cu", _sources(on_grid), options, is_ptx=target.startswith("compute"))
    with suppress(NtbenchError):  # a cache that cannot be written costs only time
        write_atomically(path, hashlib.sha256(image).digest() + image)
    return image


@cache
def _sources(on_grid: bool) -> dict[str, str]:
    files = {path.name: path.read_text("utf-8") for path in sorted(KERNELS.glob("*.cu*"))}
    return files | ({grids.HEADER: grids.header_text()} if on_grid else {})


@cache
def _sources_digest(on_grid: bool) -> str:
    return hashlib.sha256(repr(_sources(on_grid)).encode()).hexdigest()


def _compile(name: str, sources: dict[str, str], options: list[str], is_ptx: bool) -> bytes:
    headers = {file.encode(): text.encode() for file, text in sources.items() if file.endswith(".cuh")}
    program = nvrtc.createProgram(sources[name], name, list(headers.values()), list(headers))
    try:
        nvrtc.compileProgram(program, options)
        return bytes(nvrtc.getPTX(program) if is_ptx else nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError as error:
        raise NtbenchError(
            f"NVRTC cannot compile {name} with {' '.join(options)}:\n{nvrtc.getProgramLog(program)}",
            "Reinstall ntbench with its CUDA extra, or use --backend cpu.",
        ) from error
    finally:
        nvrtc.destroyProgram(program)
