"""Runs a suite in a child process, so that a check that crashes or hangs still fails by its name."""

import multiprocessing
import signal
from collections.abc import Iterator
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any

from ntbench.common.errors import NtbenchError
from ntbench.common.progress import Progress
from ntbench.engine.selftest.checks import Outcome, Suite, Verdict, Wanted

SILENCE_LIMIT_S = 120.0
MAX_CRASHES = 5
_EXIT_LIMIT_S = 10.0  # for the child to release a GPU or a drive


def run_suite(title: str, suite: Suite, wanted: Wanted, progress: Progress) -> list[Outcome]:
    """After a crash the other checks run in a new process, since a CUDA error spoils its whole context."""
    verdicts: dict[str, Verdict] = {}
    pending: list[str] = []
    for _ in range(MAX_CRASHES):
        crash = None
        for kind, content in _messages(suite, lambda name: wanted(name) and name not in verdicts):
            if kind == "names":
                pending = content
            elif kind == "verdict":
                verdicts[pending.pop(0)] = content
                progress(f"Checking {title}", len(verdicts), len(verdicts) + len(pending))
            elif kind == "progress":
                progress(*content)
            else:
                crash = content
        if crash:
            verdicts[pending.pop(0) if pending else title] = crash
        if not pending:
            break
    verdicts |= dict.fromkeys(pending, Verdict("skip", f"not run after {MAX_CRASHES} crashes"))
    progress(f"Checking {title}", 1, 1)
    return [Outcome(title, name, *verdict) for name, verdict in verdicts.items()]


def _messages(suite: Suite, wanted: Wanted) -> Iterator[tuple[str, Any]]:
    """What the child reports. The last message is a "crash" unless it ended well."""
    forking = multiprocessing.get_context("fork")  # this process never uses CUDA
    reader, writer = forking.Pipe(duplex=False)
    child = forking.Process(target=_work, args=(suite, wanted, reader, writer))
    with closing(writer):
        child.start()
    try:
        while reader.poll(SILENCE_LIMIT_S):
            message = reader.recv()
            yield message
            if message[0] == "crash":
                return
        yield "crash", Verdict("fail", f"no answer in {SILENCE_LIMIT_S:g} s")
    except EOFError:
        child.join()
        if code := child.exitcode:
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            yield "crash", Verdict("fail", f"its process ended: {cause}")
    finally:
        reader.close()
        child.terminate()
        child.join(_EXIT_LIMIT_S)
        child.kill()
        child.join(_EXIT_LIMIT_S)


def _work(suite: Suite, wanted: Wanted, reader: Connection, writer: Connection) -> None:
    reader.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    with suppress(BrokenPipeError):
        try:
            with suite(wanted, lambda *step: writer.send(("progress", step))) as every:
                checks = [check for check in every if wanted(check.name)]
                writer.send(("names", [check.name for check in checks]))
                for check in checks:
                    writer.send(("verdict", check.run()))
        except NtbenchError as error:
            writer.send(("crash", Verdict("fail", error.cause, error.fix or None)))
        except Exception as error:
            writer.send(("crash", Verdict("fail", f"{type(error).__name__}: {error}")))
