"""The command line's start and end. This module imports little, so that an early Ctrl-C finds its handler."""

import io
import os
import signal
import sys

from ntbench.common.errors import NtbenchError


def main() -> None:
    interruption = _Interruption()
    try:
        try:
            interruption.listen()
            _run()
        finally:
            interruption.ended = True
    except BaseException as error:
        # A signal that arrives inside an import or a callback can come out as any other error.
        if interruption.signal:
            _exit("\nInterrupted.", 128 + interruption.signal)
        if failure := _failure(error):
            _exit(str(failure), failure.exit_code)
        raise


def _run() -> None:
    _open_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the locale may lack some of our characters
    # Idle BLAS threads spin, and would take cores from our own kernels.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from ntbench.cli.commands import app

    app(prog_name="ntbench")


class _Interruption:
    """Unwinds on SIGTERM as on Ctrl-C, so that devices are released and partial files removed."""

    def __init__(self) -> None:
        self.signal = 0
        self.ended = False

    def listen(self) -> None:
        signal.signal(signal.SIGTERM, self._unwind)
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as it is in a background job
            signal.signal(signal.SIGINT, self._unwind)
        sys.unraisablehook = self._unwind_later

    def _unwind(self, number: int, frame: object) -> None:
        if self.ended:
            os._exit(128 + number)
        self.signal = number
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _unwind_later(self, lost: "sys.UnraisableHookArgs") -> None:
        """Python prints and drops an exception that is raised inside a finalizer."""
        if self.signal and lost.exc_type in (KeyboardInterrupt, SystemExit):
            signal.signal(signal.SIGALRM, lambda _, frame: self._unwind(self.signal, frame))
            signal.setitimer(signal.ITIMER_REAL, 0.001)
        else:
            sys.__unraisablehook__(lost)


def _open_closed_streams() -> None:
    """A closed stream acts as /dev/null. Otherwise the next file that we opened would take its place."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)  # the lowest that is free
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode, errors="replace", closefd=False))


def _failure(error: BaseException) -> NtbenchError | None:
    if isinstance(error, MemoryError):
        fix = "Give a smaller --ram or --context, or close other programs."
        return NtbenchError("ntbench ran out of RAM.", fix)
    if isinstance(error, OSError):
        place = f" for {error.filename}" if error.filename else ""
        cause = f"A system call failed{place}: {error.strerror or error}."
        return NtbenchError(cause, "Mend that, then run again.")
    return error if isinstance(error, NtbenchError) else None


def _exit(message: str, code: int) -> None:
    from ntbench.common.text import escaped

    # A message may quote a file, and a file's escape codes must not drive the terminal.
    for stream, text in ((sys.stdout, ""), (sys.stderr, f"{escaped(message)}\n")):
        try:
            stream.write(text)
            stream.flush()
        except OSError:  # or Python would try again as it exits, and complain
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(code)
