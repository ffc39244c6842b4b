import pytest

from ntbench.bench.results import folder
from ntbench.common.errors import RefusedError


def test_an_earlier_result_is_moved_aside(compare, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "result.json").write_text("earlier")
    said = []
    compare("repeats: 1", say=said.append)
    [kept] = (tmp_path / "out").glob("earlier-*/result.json")
    assert kept.read_text() == "earlier" and str(kept.parent) in said[-1]


def test_two_users_cannot_share_a_folder(tmp_path, monkeypatch):
    with folder.claim(tmp_path / "out"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another user"))
        with pytest.raises(RefusedError, match="is writing to"), folder.claim(tmp_path / "out"):
            pass
