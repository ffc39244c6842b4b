"""Runs inside the guest and serves the harness's calls.

Python starts slowly under emulation, so this one process imports everything and forks for each job.
"""

import functools
import gc
import os
import pickle
import re
import resource
import select
import signal
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

USER_NAME, USER_ID = "reviewer", 1000
_JOBS = Path("/run/jobs")
_inputs = {}


@dataclass(frozen=True)
class Finished:
    returncode: int  # negative for a signal, as in subprocess
    stdout: str
    stderr: str
    elapsed_s: float
    value: object = None


def send(channel, message):
    content = pickle.dumps(message)
    remaining = memoryview(len(content).to_bytes(8, "little") + content)
    while remaining:
        remaining = remaining[channel.write(remaining) :]


def _read_exactly(channel, size):
    content = bytearray()
    while len(content) < size:
        if not (part := channel.read(min(size - len(content), 65536))):
            raise EOFError
        content += part
    return content


def receive(channel):
    return pickle.loads(_read_exactly(channel, int.from_bytes(_read_exactly(channel, 8), "little")))


def preload(modules):
    for module in modules:
        import_module(module)
    # In every job, typer would build its tree of commands and import what parses their arguments.
    typer_main = import_module("typer.main")
    typer_main.get_command = functools.cache(typer_main.get_command)
    commands = typer_main.get_command(import_module("ntbench.cli.commands").app).commands
    for name, arguments in (("doctor", []), ("bind", ["DEVICE"]), ("unbind", ["DEVICE"])):
        commands[name].make_context(name, arguments)
    gc.freeze()  # or every child's collector would copy the parent's pages


def ntbench(*arguments):
    sys.argv = ["ntbench", *arguments]
    import_module("ntbench.cli").main()


def shell(script):
    os.execv("/bin/sh", ["sh", "-ec", script])


def _log_in():
    """Become the plain user, with the memlock limit that pam_limits would grant."""
    for file in sorted(Path("/etc/security/limits.d").glob("*.conf")):
        for value in re.findall(rf"(?m)^{USER_NAME}\s+-\s+memlock\s+(\w+)", file.read_text()):
            limit = resource.RLIM_INFINITY if value == "unlimited" else int(value) * 1024
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
    os.setgroups([])
    os.setgid(USER_ID)
    os.setuid(USER_ID)
    os.environ.update(HOME=f"/home/{USER_NAME}", USER=USER_NAME)
    for name in ("SUDO_UID", "SUDO_GID", "SUDO_USER"):
        del os.environ[name]


def _run_job(function, arguments, as_user, stdin):
    folder = _JOBS / str(os.getpid())
    folder.mkdir(parents=True, exist_ok=True)
    os.dup2(stdin, 0)
    for number, name in ((1, "stdout"), (2, "stderr"), (3, "value")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    os.closerange(4, 256)
    os.set_inheritable(3, False)
    os.setsid()
    if as_user:
        _log_in()
    os.chdir(Path.home())
    try:
        with os.fdopen(3, "wb") as file:
            pickle.dump(function(*arguments), file)
    except SystemExit as stop:
        return stop.code or 0
    return 0


def start(function, arguments, as_user):
    read_end, write_end = os.pipe()
    started_s = time.monotonic()
    if pid := os.fork():
        os.close(read_end)
        _inputs[pid] = os.fdopen(write_end, "wb", buffering=0), started_s
        return pid
    code = 1
    try:
        code = _run_job(function, arguments, as_user, read_end)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


def type_text(pid, text):
    with suppress(BrokenPipeError):
        _inputs[pid][0].write(text.encode())


def output(pid, name):
    path = _JOBS / str(pid) / name
    return path.read_bytes() if path.exists() else b""


def wait(pid, timeout_s):
    stdin, started_s = _inputs.pop(pid)
    stdin.close()
    handle = os.pidfd_open(pid)
    ended = select.select([handle], [], [], timeout_s)[0]
    os.close(handle)
    if not ended:
        os.killpg(pid, signal.SIGKILL)
        raise TimeoutError(f"Still running after {timeout_s} s:\n{output(pid, 'stderr').decode()}")
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    stdout, stderr = (output(pid, name).decode(errors="replace") for name in ("stdout", "stderr"))
    value = pickle.loads(pickled) if (pickled := output(pid, "value")) else None
    return Finished(code, stdout, stderr, time.monotonic() - started_s, value)


def serve():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # init started us with it ignored
    with next(Path("/dev").glob("vport*p1")).open("r+b", buffering=0) as channel:
        send(channel, (None, None))
        while True:
            try:
                function, arguments = receive(channel)
                answer = function(*arguments), None
            except EOFError:
                return
            except Exception:
                answer = None, traceback.format_exc()
            send(channel, answer)
