"""The GPU, its driver, and whether CuPy and NVRTC fit them."""

import re
from collections.abc import Iterator

from ntbench.common.sizes import format_size
from ntbench.hostprep.doctor.checks.finding import Check, Rating, version_of
from ntbench.hostprep.doctor.checks.system import is_virtual, secure_boot_is_on
from ntbench.hostprep.host import pci
from ntbench.hostprep.host.facts import NvmlGpu, UnknownError
from ntbench.hostprep.host.view import Host

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_OLDEST_CUDA, _OLDEST_CUPY = 12, 14
_OLDEST_CARD_FOR_CUDA_13 = 75
_INSTALL_DRIVER = "sudo ubuntu-drivers install, or your distribution's NVIDIA package; then reboot"


def cards(host: Host) -> tuple[NvmlGpu, ...]:
    if not host.nvidia().cards:
        raise UnknownError("no NVIDIA GPU answers")
    return host.nvidia().cards


def cuda_name(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def capability_name(card: NvmlGpu) -> str:
    return "unknown" if card.compute_capability is None else f"{card.compute_capability / 10:.1f}"


def _on_the_bus(host: Host) -> bool:
    folders = (f"{pci.DEVICES}/{address}" for address in host.folder(pci.DEVICES))
    return any(
        host.hint(f"{f}/class").startswith(_DISPLAY_CLASS) and host.hint(f"{f}/vendor") == _NVIDIA
        for f in folders
    )


def _newest_usable_cuda(host: Host) -> int:
    nvidia = host.nvidia()
    too_old = any((card.compute_capability or 99) < _OLDEST_CARD_FOR_CUDA_13 for card in nvidia.cards)
    return 12 if too_old or (nvidia.cuda or 0) < 13000 else 13


def _install(host: Host) -> str:
    return f'In the ntbench folder: pip install ".[cuda{_newest_usable_cuda(host)}]"'


def _cupy_cuda(host: Host) -> int | None:
    """The CUDA that the installed CuPy wheel was built for."""
    matches = (re.fullmatch(r"cupy-cuda([0-9]{2})x", name) for name in host.software().packages)
    return next((int(match[1]) for match in matches if match), None)


def driver(host: Host) -> Rating:
    nvidia = host.nvidia()
    if nvidia.driver:
        return Rating("pass", nvidia.driver)
    if "mismatch" in nvidia.problem.lower():
        return Rating("fail", f"the driver does not answer: {nvidia.problem}", "sudo reboot")
    if not _on_the_bus(host):
        return Rating("warn", "no NVIDIA GPU was found", "None is needed for `--backend cpu`.")
    seen = f"an NVIDIA GPU is there, but its driver does not answer: {nvidia.problem or 'not installed'}"
    if host.process().container:
        return Rating("fail", seen, "Start the container with `--gpus all`.")
    signing = ". Secure Boot is on, so enrol the module's key when asked" if secure_boot_is_on(host) else ""
    return Rating("fail", seen, _INSTALL_DRIVER + signing)


def cuda(host: Host) -> Rating:
    if (version := host.nvidia().cuda) is None:
        raise UnknownError("no NVIDIA driver answers")
    seen = f"the driver runs CUDA up to {cuda_name(version)}"
    return Rating("fail", seen, _INSTALL_DRIVER) if version // 1000 < _OLDEST_CUDA else Rating("pass", seen)


def cupy(host: Host) -> Rating:
    packages, has_gpu = host.software().packages, bool(host.nvidia().cards)
    if not packages:
        return Rating("fail" if has_gpu else "warn", "not installed", _install(host))
    seen = ", ".join(f"{name} {version}" for name, version in packages.items())
    replace = f"pip uninstall {' '.join(packages)}. {_install(host)}"
    if len(packages) > 1:
        return Rating("fail", f"{seen}: they overwrite each other", replace)
    if version_of(next(iter(packages.values()))) < (_OLDEST_CUPY,):
        return Rating("fail", f"{seen} is older than {_OLDEST_CUPY}", replace)
    if has_gpu and (_cupy_cuda(host) or 0) > _newest_usable_cuda(host):
        return Rating("fail", f"{seen} needs a newer driver or card than this", replace)
    return Rating("pass", seen)


def nvrtc(host: Host) -> Rating:
    software, wanted = host.software(), _cupy_cuda(host)
    if not software.packages:
        raise UnknownError("CuPy is not installed")
    found = " and ".join(map(str, software.nvrtc))
    if wanted in software.nvrtc or (wanted is None and found):
        return Rating("pass", f"NVRTC {wanted or found}")
    seen = f"NVRTC {found} does not fit CuPy for CUDA {wanted}" if found else "libnvrtc was not found"
    return Rating(
        "fail", seen, f'pip install "cuda-toolkit[nvrtc,cudart]=={wanted or _newest_usable_cuda(host)}.*"'
    )


def _which(host: Host, card: NvmlGpu) -> str:
    """A finding's id ends in the card's address only where there are several cards."""
    return card.address or "" if len(cards(host)) > 1 else ""


def gpu(host: Host) -> Iterator[Rating]:
    for card in cards(host):
        vram = format_size(card.vram_bytes) if card.vram_bytes else "an unknown amount"
        seen = f"{card.name}, {vram} of VRAM, compute capability {capability_name(card)}"
        yield Rating("pass", seen, device=_which(host, card))


def bar1(host: Host) -> Iterator[Rating]:
    for card in cards(host):
        if card.bar1_bytes:
            yield Rating("pass", format_size(card.bar1_bytes), device=_which(host, card))
        else:
            yield Rating("unknown", "the driver does not report it", device=_which(host, card))


def _sysfs_path(host: Host, card: NvmlGpu) -> pci.PciePath | None:
    return pci.pcie_path(host, card.address) if card.address and not is_virtual(host) else None


def card_path(host: Host, card: NvmlGpu) -> pci.PciePath | None:
    """The card's PCIe path from sysfs, or from NVML where a sandbox or a hypervisor hides the bridges."""
    if path := _sysfs_path(host, card):
        return path
    if not (card.link_generation and card.link_width):
        return None
    best = pci.PcieLink(card.link_generation, max(card.max_link_width or 0, card.link_width))
    return pci.PciePath(best, best, pci.PcieLink(best.generation, card.link_width), "its slot")


def gpu_link(host: Host) -> Iterator[Rating]:
    for card in cards(host):
        if not (path := card_path(host, card)):
            yield Rating("unknown", "neither the kernel nor the driver reports it", device=_which(host, card))
            continue
        # An idle GPU slows its link to save power, and may narrow it too. Only sysfs shows if it is idle.
        is_idle = path.current.generation < path.allowed.generation
        is_busy = not is_idle and _sysfs_path(host, card) is not None
        lanes = min(path.allowed.width, path.current.width) if is_busy else path.allowed.width
        seen = (
            f"capable of {path.capable}; {pci.PcieLink(path.allowed.generation, lanes)} up to the root port"
        )
        if is_idle:
            seen += f" ({path.current} while idle)"
        if lanes < path.capable.width:
            fix = "Use the x16 slot that is wired to the CPU, and see whether an M.2 drive shares its lanes."
            yield Rating("warn", seen, fix, _which(host, card))
        elif path.current.width < lanes:
            seen += f"; only x{path.current.width} now, and `ntbench selftest` shows the width under load"
            yield Rating("unknown", seen, device=_which(host, card))
        else:
            yield Rating("pass", seen, device=_which(host, card))


STACK_CHECKS = (
    Check("nvidia_driver", driver, "The cuda back end needs it."),
    Check("cuda", cuda, "ntbench needs a driver for CUDA 12 or later. It needs no CUDA toolkit."),
    Check(
        "cupy",
        cupy,
        "The cuda back end needs one CuPy, built for a CUDA that the driver and the card can run.",
    ),
    Check("nvrtc", nvrtc, "It compiles the GPU kernels, and must be of CuPy's CUDA version."),
)
CHECKS = (
    *STACK_CHECKS,
    Check("gpu", gpu, "Weights that stay in VRAM are not streamed."),
    Check("bar1", bar1, "Any size will do: uploads go by DMA from pinned memory, not through this window."),
    Check("gpu_link", gpu_link, "Every streamed weight crosses this link once for each token."),
)
