import errno
import os
import subprocess
import sys

import pytest

from ntbench.common.errors import NtbenchError
from ntbench.common.files import atomic_file, cache_folder, write_atomically


@pytest.fixture
def earlier(tmp_path):
    path = tmp_path / "result.json"
    path.write_text("earlier")
    return path


def test_a_full_disk_leaves_the_earlier_file_and_nothing_else(earlier):
    with pytest.raises(NtbenchError, match="Free some space"), atomic_file(earlier) as file:
        file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert list(earlier.parent.iterdir()) == [earlier]
    assert earlier.read_text() == "earlier"


def test_an_interrupt_leaves_no_partial_file(earlier):
    with pytest.raises(KeyboardInterrupt), atomic_file(earlier):
        raise KeyboardInterrupt
    assert list(earlier.parent.iterdir()) == [earlier]


def test_a_writer_that_is_killed_leaves_no_partial_file(earlier):
    job = "with atomic_file(Path(sys.argv[1])): os.kill(os.getpid(), 9)"
    imports = "import os, sys; from pathlib import Path; from ntbench.common.files import atomic_file"
    assert subprocess.run([sys.executable, "-c", f"{imports}\n{job}", earlier]).returncode == -9
    assert list(earlier.parent.iterdir()) == [earlier]


def test_writes_through_a_link_and_keeps_the_mode(earlier):
    earlier.chmod(0o600)
    link = earlier.with_name("link")
    link.symlink_to(earlier)
    write_atomically(link, "new")
    assert link.is_symlink()
    assert (earlier.read_text(), earlier.stat().st_mode & 0o777) == ("new", 0o600)


def test_never_replaces_what_is_not_a_regular_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(NtbenchError, match="not a regular file"):
        write_atomically(tmp_path / "pipe", "text")
    assert (tmp_path / "pipe").is_fifo()


def test_the_cache_follows_xdg_and_ignores_a_relative_path(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "elsewhere"))
    assert cache_folder() == tmp_path / "elsewhere/ntbench"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert cache_folder() == tmp_path / ".cache/ntbench"


@pytest.mark.parametrize("letter", ["a", "é", "語", "𠮷", "\udcff"], ids=ascii)
def test_writes_to_the_longest_name_that_is_legal(tmp_path, letter):
    path = tmp_path / (letter * (255 // len(os.fsencode(letter))))
    write_atomically(path, "text")
    assert list(tmp_path.iterdir()) == [path]
