"""Puts a guest's drive to some use, and checks that a command then refuses it."""

from contextlib import contextmanager

from ntbench.common.errors import RefusedError
from tests.guest import agent, host_jobs

SPARE = "SPARE-0001"
UUID = "0f0e0d0c-1111-4222-8333-444455556666"
TOOLS = f"""
gpt() {{ printf 'label: gpt\\n%b\\n' "$1" | sfdisk -q --no-tell-kernel $D; blockdev --rereadpt $D; }}
ext4() {{ mkfs.ext4 -q -O ^has_journal -E lazy_itable_init=0 -U {UUID} -L photos $1; }}
lvm() {{ command lvm "$@" --config 'activation{{udev_sync=0 udev_rules=0 monitoring=0}}'; }}
luks() {{ printf key | cryptsetup luksFormat -q --type luks1 --pbkdf-force-iterations 1000 $1 -; }}
unlock() {{ modprobe -a dm-crypt xts; printf key | cryptsetup open $1 $2 --key-file -; }}
volume() {{ lvm vgcreate vg0 $1; lvm lvcreate -n root -L 8m -Zn vg0; }}
"""
MOUNTED = "gpt ,; ext4 ${D}p1; mount ${D}p1 /disk"


@contextmanager
def prepared(guest, make, unmake="", serial=SPARE, namespace=1):
    device = guest.device(serial, namespace)
    shell = f"D={device}\n{TOOLS}"
    try:
        guest.sh(f"{shell}{make}\nsync")
        yield device
    finally:
        guest.sh(f"{shell}{unmake}\nblkdiscard -f $D; blockdev --rereadpt $D")


def assert_refused(guest, *causes, serial=SPARE, device=None, run=(agent.ntbench,), command=("bind",)):
    before, address = guest.digest(serial), guest.address(serial)
    finished = guest.start(*run, *command, device or address, "--yes").wait()
    assert finished.returncode == RefusedError.exit_code, finished.stderr
    for cause in (*causes, "Nothing was changed."):
        assert cause in finished.stderr
    assert guest.digest(serial) == before
    assert guest.in_agent(host_jobs.state, address) == host_jobs.UNTOUCHED
    return finished.stderr
