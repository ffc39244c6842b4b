import pytest

from ntbench.common.errors import UnavailableError
from tests import needs


@pytest.mark.slow
def test_llama_bench_gives_a_row_with_its_build_and_instruction_set(compare):
    needs.program("llama-bench")
    [row] = compare("repeats: 2", peer="llama.cpp").result.peers
    assert row.status == "ok", row.reason
    assert len(row.decode_tokens_per_s.samples) == len(row.prompt_tokens_per_s.samples) == 2
    assert row.command == "llama-bench -m tiny.gguf -p 8 -n 8 -r 2 -t 1 -ngl 0 -o json"
    assert row.build and row.instruction_set and "No RAM budget" in row.budgets


def test_a_peer_that_fails_is_recorded_without_its_folders(compare, tmp_path):
    program = tmp_path / "llama-bench"
    program.write_text('#!/bin/sh\necho "cannot load $PWD/tiny.gguf" >&2\nexit 3\n')
    program.chmod(0o755)
    [row] = compare("repeats: 1", peer=str(program)).result.peers
    assert (row.status, row.reason) == ("failed", "llama-bench ended with the code 3: cannot load tiny.gguf")


def test_a_missing_peer_is_refused_before_anything_runs(compare, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UnavailableError, match="not on the PATH"):
        compare("repeats: 1", peer="llama.cpp")
