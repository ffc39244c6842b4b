import pytest

from tests.models import tiny_model


@pytest.mark.slow
@pytest.mark.parametrize("command", [("plan",), ("run", "-p", "Hello")])
def test_the_command_line_names_a_missing_truncated_or_foreign_file(ntbench, tmp_path, command):
    (tmp_path / "cut.gguf").write_bytes(tiny_model(tmp_path / "whole.gguf").read_bytes()[:-1000])
    (tmp_path / "notes.txt").write_text("Not a model")
    for name, words in (
        ("absent.gguf", "No such file"),
        ("cut.gguf", "truncated"),
        ("notes.txt", "not a GGUF"),
    ):
        finished = ntbench(*command, tmp_path / name)
        assert (finished.returncode, finished.stdout) == (2, "")
        assert name in finished.stderr
        assert words in finished.stderr
