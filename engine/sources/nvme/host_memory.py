"""The Host Memory Buffer, in which a drive without DRAM keeps its map of the flash."""

from ntbench.common.errors import UnavailableError
from ntbench.common.sizes import MIB, format_size
from ntbench.engine.backends.memory import PAGE_BYTES, HostBuffer
from ntbench.engine.sources.nvme import spec
from ntbench.engine.sources.nvme.admin import AdminCommand
from ntbench.engine.sources.nvme.vfio import Container

LARGEST_BYTES = 128 * MIB  # Linux's default limit, so that both drivers lend the same

RELEASE = AdminCommand(spec.AdminOpcode.SET_FEATURES, cdw10=spec.FID_HOST_MEMORY_BUFFER)


def map_host_memory(container: Container, identity: spec.IdentifyController) -> AdminCommand:
    """Pin what the drive prefers, and return the command that lends it."""
    if identity.hmmin * PAGE_BYTES > LARGEST_BYTES:
        least, limit = format_size(identity.hmmin * PAGE_BYTES), format_size(LARGEST_BYTES)
        raise UnavailableError(f"It needs {least}, and the limit is {limit}, as in Linux.")
    pages = min(identity.hmpre, LARGEST_BYTES // PAGE_BYTES)
    # The IOMMU makes the buffer contiguous, so one descriptor covers it.
    descriptors = HostBuffer(PAGE_BYTES)
    spec.HOST_MEMORY_DESCRIPTOR.pack_into(
        descriptors.bytes.data, 0, container.map(HostBuffer(pages * PAGE_BYTES)), pages
    )
    upper, lower = divmod(container.map(descriptors), 2**32)
    return RELEASE._replace(cdw11=spec.HMB_EHM, cdw12=pages, cdw13=lower, cdw14=upper, cdw15=1)
