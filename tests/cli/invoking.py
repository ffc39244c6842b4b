"""Runs a command on a model, on one core: in this process, or in its own."""

import subprocess
import sys

from typer.testing import CliRunner

from ntbench.cli.commands import app

CPU = ("--backend", "cpu", "--threads", "1")


def invoke(command, model, *arguments, stdin=None):
    words = [command, str(model.paths[0]), *CPU, *map(str, arguments)]
    result = CliRunner().invoke(app, words, input=stdin, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def launch(command, model, *arguments, stdin=None):
    words = [sys.executable, "-m", "ntbench", command, model.paths[0], *CPU, *arguments]
    return subprocess.Popen(words, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
