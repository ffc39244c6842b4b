"""The Command register of a PCI function's configuration space, in the names of <linux/pci_regs.h>."""

from ntbench.engine.sources.nvme.vfio import VfioDevice

PCI_COMMAND = 0x04
PCI_COMMAND_MEMORY = 1 << 1
PCI_COMMAND_MASTER = 1 << 2
PCI_COMMAND_INTX_DISABLE = 1 << 10


def set_bus_master(device: VfioDevice, *, enabled: bool) -> None:
    """Allow or forbid all DMA by the function. Its registers stay reachable and its interrupt stays off."""
    command = int.from_bytes(device.read_config(PCI_COMMAND, 2), "little")
    command |= PCI_COMMAND_MEMORY | PCI_COMMAND_INTX_DISABLE
    command = command | PCI_COMMAND_MASTER if enabled else command & ~PCI_COMMAND_MASTER
    device.write_config(PCI_COMMAND, command.to_bytes(2, "little"))
