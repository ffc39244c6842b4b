"""Boots a QEMU guest and runs commands and Python functions in it.

    with boot(Machine(drives=(Drive("SPARE"),))) as guest:
        guest.ntbench("bind", guest.address("SPARE"), "--yes")

The guest sees this machine's Python and the project read-only, and writes only to `guest.shared`
and to its own drive images. It has no network.
"""

import compileall
import hashlib
import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests import needs
from tests.guest import agent, probes
from tests.guest.machine import hardware_arguments, quoted

PROJECT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ntbench-guest"
_TIMEOUT_S = 240


class GuestError(AssertionError):
    pass


class Process:
    """A job that runs in the guest while the test goes on."""

    def __init__(self, guest, pid):
        self._guest = guest
        self.pid = pid

    def type(self, text):
        self._guest.in_agent(agent.type_text, self.pid, text)

    def signal(self, number):
        self._guest.in_agent(os.kill, self.pid, number)

    def expect(self, text, timeout_s=_TIMEOUT_S):
        """Wait until the job has printed `text` on either stream."""
        deadline = time.monotonic() + timeout_s
        while True:
            printed = b"".join(self._guest.in_agent(agent.output, self.pid, n) for n in ("stdout", "stderr"))
            if text.encode() in printed:
                return
            if time.monotonic() > deadline:
                raise GuestError(f"The job never printed {text!r}, only {printed!r}")
            time.sleep(0.1)

    def wait(self, timeout_s=_TIMEOUT_S):
        """Close the job's standard input and wait for its end. A traceback fails the test."""
        finished = self._guest.in_agent(agent.wait, self.pid, timeout_s)
        if "Traceback" in finished.stderr:
            raise GuestError(finished.stderr)
        return finished


class Guest:
    def __init__(self, machine, folder, channel, monitor):
        self.machine = machine
        self.shared = folder / "shared"  # anybody may write here, on both sides, at the same path
        self._folder = folder
        self._channel = channel
        self._monitor = monitor

    def _answer(self):
        try:
            value, failure = agent.receive(self._channel)
        except (EOFError, OSError) as error:
            raise GuestError(f"The guest stopped answering:\n{self.console()[-4000:]}") from error
        if failure:
            raise GuestError(failure)
        return value

    def in_agent(self, function, *arguments):
        """Call a quick function as root without a fork. What it opens stays open in the agent."""
        agent.send(self._channel, (function, arguments))
        return self._answer()

    def start(self, function, *arguments, as_user=False):
        """Fork a job. `function` is defined at the top of a module that does not import pytest."""
        return Process(self, self.in_agent(agent.start, function, arguments, as_user))

    def call(self, function, *arguments, as_user=False):
        """Run a job and return its value."""
        return self._succeed(self.start(function, *arguments, as_user=as_user)).value

    def sh(self, script, as_user=False):
        """Run a shell script that must succeed, and return its output."""
        return self._succeed(self.start(agent.shell, script, as_user=as_user)).stdout

    @staticmethod
    def _succeed(process):
        finished = process.wait()
        if finished.returncode:
            raise GuestError(f"Exit {finished.returncode}:\n{finished.stdout}{finished.stderr}")
        return finished

    def start_ntbench(self, *arguments, as_user=False):
        return self.start(agent.ntbench, *map(str, arguments), as_user=as_user)

    def ntbench(self, *arguments, as_user=False, stdin=""):
        process = self.start_ntbench(*arguments, as_user=as_user)
        process.type(stdin)
        return process.wait()

    def qmp(self, command, **arguments):
        self._monitor.write(json.dumps({"execute": command, "arguments": arguments}).encode())
        while True:
            reply = json.loads(self._monitor.readline())
            if "error" in reply:
                raise GuestError(f"{command}: {reply['error']['desc']}")
            if "return" in reply:
                return reply["return"]

    def throttle(self, serial, bytes_per_s):
        """Limit a drive's rate, or lift the limit with 0."""
        unused = dict.fromkeys(("bps_rd", "bps_wr", "iops", "iops_rd", "iops_wr"), 0)
        backend = self.machine.drive(serial).backend()
        self.qmp("block_set_io_throttle", device=backend, bps=bytes_per_s, **unused)

    def address(self, serial):
        """The drive's PCI address, whichever driver has it."""
        pending = list(self.qmp("query-pci")[0]["devices"])
        while (device := pending.pop())["qdev_id"] != serial:
            pending += device.get("pci_bridge", {}).get("devices", [])
        return f"0000:{device['bus']:02x}:{device['slot']:02x}.{device['function']}"

    def driver(self, serial):
        return self.in_agent(probes.driver, self.address(serial))

    def device(self, serial, namespace=1):
        """The path of a namespace, such as /dev/nvme0n1. Ask again after a rebind: names change."""
        return self.in_agent(probes.block_device, serial, namespace)

    def image(self, serial, namespace=1):
        return self._folder / f"{self.machine.drive(serial).backend(namespace)}.img"

    def digest(self, serial):
        """A hash of all that the drive holds, taken outside the guest."""
        digest = hashlib.sha256()
        for namespace in range(1, self.machine.drive(serial).namespaces + 1):
            digest.update(self.image(serial, namespace).read_bytes())
        return digest.hexdigest()

    def console(self):
        return (self._folder / "console.log").read_text(errors="replace")


def _open_to_all(path):
    """The path, or its entries where the guest's plain user could not enter it."""
    if path.is_dir() and path.stat().st_mode & 0o005 != 0o005:
        return [entry for child in path.iterdir() for entry in _open_to_all(child)]
    return [path] if path.exists() else []


def _boot_script(machine, shared):
    wanted = {Path(path).absolute() for path in (PROJECT, sys.prefix, sys.base_prefix, *machine.visible)}
    tops = [path for path in sorted(wanted) if not (wanted | {Path("/usr")}) & set(path.parents)]
    paths = [entry for top in tops if top != Path("/usr") for entry in _open_to_all(top)]
    exposed = "".join(f"    {shlex.join(['expose', str(path.resolve()), str(path)])}\n" for path in paths)
    settings = {
        "shared": shared,
        "tools": CACHE.resolve() / "tools",
        "project": PROJECT,
        "python": sys.executable,
    }
    assignments = "".join(f"{name}={shlex.quote(str(value))}\n" for name, value in settings.items())
    return f"{assignments}expose_all() {{\n{exposed}}}\n{Path(__file__).with_name('boot.sh').read_text()}"


def _qemu_command(machine, folder, channel, monitor):
    sharing = "security_model=none,multidevs=remap"
    return [
        needs.program("qemu-system-x86_64"), *hardware_arguments(machine, folder),
        "-kernel", CACHE / "vmlinuz", "-initrd", CACHE / "initrd", "-serial", "stdio",
        # Emulation is slow enough without the kernel's self-tests and its hardening.
        "-append", "console=ttyS0 quiet panic=-1 intel_iommu=on iommu=pt mitigations=off "
        "cryptomgr.notests init_on_alloc=0 no_timer_check tsc=reliable norandmaps nokaslr",
        "-virtfs", f"local,path=/,mount_tag=host,readonly=on,{sharing}",
        "-virtfs", f"local,path={quoted(folder / 'shared')},mount_tag=shared,{sharing}",
        "-chardev", f"socket,id=agent,fd={channel}", "-device", "virtio-serial-pci",
        "-device", "virtserialport,chardev=agent,nr=1",
        "-chardev", f"socket,id=monitor,fd={monitor}", "-mon", "monitor,mode=control",
    ]  # fmt: skip


def _connection(stack):
    ours, theirs = map(stack.enter_context, socket.socketpair())
    ours.settimeout(2 * _TIMEOUT_S)
    return stack.enter_context(ours.makefile("rwb", buffering=0)), theirs


@contextmanager
def boot(machine):
    if not (CACHE / "initrd").exists():
        needs.missing("the guest's kernel is missing: run .ci/install-guest")
    for package in ("ntbench", "engine", "hostprep", "profiles", "reports", "tests"):
        compileall.compile_dir(PROJECT / package, quiet=2)  # far slower in the guest, and not kept there
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ntbench-guest-")))
        (channel, far_channel), (monitor, far_monitor) = _connection(stack), _connection(stack)
        guest = Guest(machine, folder, channel, monitor)
        guest.shared.mkdir()
        guest.shared.chmod(0o777)
        (guest.shared / ".boot.sh").write_text(_boot_script(machine, guest.shared))
        descriptors = far_channel.fileno(), far_monitor.fileno()
        log = stack.enter_context((folder / "console.log").open("wb"))
        command = _qemu_command(machine, folder, *descriptors)
        qemu = subprocess.Popen(
            command, pass_fds=descriptors, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        stack.enter_context(qemu)
        stack.callback(qemu.kill)
        far_channel.close()
        far_monitor.close()
        guest._answer()
        guest.qmp("qmp_capabilities")
        guest.in_agent(agent.preload, machine.preload)
        for drive in machine.drives:
            guest.device(drive.serial, drive.namespaces)
        yield guest
