"""How the command line starts and ends, whatever happens to its signals and its standard streams."""

import os
import socket
import subprocess
import sys

import pytest
from rich.table import Table

from ntbench.bench.workers import forkserver
from ntbench.cli import terminal
from tests.cli.invoking import CPU

# Sends the signal as the command line first imports Typer: plainly, or from code that loses the exception.
SIGNALLED = """
import runpy, signal, sys, time

def plainly():
    signal.raise_signal({number})

def in_a_finalizer():
    type("Garbage", (), dict(__del__=lambda self: plainly()))()
    time.sleep(30)

def in_an_extension_that_loads():
    try:
        plainly()
    finally:
        raise ImportError("initialization failed") from None

sys.addaudithook(lambda event, details: event == "import" and details[0] == "typer" and {where}())
runpy.run_module("ntbench", run_name="__main__")
"""


def in_a_shell(redirection, *arguments):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-m", "ntbench", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("where", ["plainly", "in_a_finalizer", "in_an_extension_that_loads"])
@pytest.mark.parametrize("number", [2, 15])
def test_a_signal_at_any_moment_gives_one_word(where, number):
    program = SIGNALLED.format(where=where, number=number)
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=20)
    assert (finished.returncode, finished.stderr) == (128 + number, "\nInterrupted.\n")


def test_the_fork_server_is_silent_when_its_parent_leaves_an_answer_unread():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs:
        theirs.send(b"unread")
        ours.close()
        command = [sys.executable, "-m", forkserver.__name__, str(os.getpid()), str(theirs.fileno())]
        finished = subprocess.run(command, pass_fds=[theirs.fileno()], capture_output=True, timeout=20)
    assert (finished.returncode, finished.stderr) == (0, b"")


@pytest.mark.slow
def test_closed_streams_act_as_dev_null(endless):
    assert in_a_shell("<&- >&- 2>&-", "chat", endless.paths[0], *CPU).returncode == 0
    finished = in_a_shell(">&-", "run", endless.paths[0], *CPU, "-p", "a", "-n", "2")
    assert finished.returncode == 0 and finished.stderr.startswith("[first token after")


def test_a_full_disk_behind_standard_output_gives_one_message():
    finished = in_a_shell(">/dev/full", "--version")
    assert finished.returncode == 1
    assert finished.stderr == "A system call failed: No space left on device.\nMend that, then run again.\n"


def test_no_text_in_a_table_can_drive_the_terminal(capsys):
    table = Table("Model", box=None)
    table.add_row("a\x1b]0;title\x07")
    terminal.console().print(table)
    assert capsys.readouterr().out.split() == ["Model", r"a\x1b]0;title\x07"]
