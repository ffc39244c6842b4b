"""Types and pastes into `chat` through a pseudo-terminal."""

import fcntl
import json
import os
import pty
import select
import struct
import subprocess
import sys
import termios

import pytest

from tests.cli.invoking import CPU

PROMPT_BEGINS, PROMPT_ENDS = b"\x1b[?2004h", b"\x1b[?2004l"  # the terminal is told to mark pastes, or not
UP, ALT_ENTER, CTRL_C, CTRL_R = "\x1b[A", "\x1b\r", "\x03", "\x12"


class Terminal:
    def __init__(self, model, cache, *arguments):
        self._keyboard, self._device = pty.openpty()
        fcntl.ioctl(self._device, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        self._unread = b""
        self.process = subprocess.Popen(
            [sys.executable, "-m", "ntbench", "chat", model.paths[0], *CPU, "-n", "2", *arguments],
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._device),
            env=os.environ | {"TERM": "xterm", "XDG_CACHE_HOME": str(cache), "PROMPT_TOOLKIT_NO_CPR": "1"},
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)
        os.close(self._device)

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self._device)[3] & termios.ECHO)

    def read_until(self, mark):
        while mark not in self._unread:
            assert select.select([self._keyboard], [], [], 60)[0], self._unread
            self._unread += os.read(self._keyboard, 65536)
        before, _, self._unread = self._unread.partition(mark)
        return before.decode(errors="replace")

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def enter(self, keys):
        """Returns what is printed until the next prompt."""
        self.type(keys)
        self.read_until(PROMPT_ENDS)
        return self.read_until(PROMPT_BEGINS)


@pytest.mark.slow
def test_a_paste_is_one_message_and_the_keys_edit_and_recall(endless, tmp_path):
    with Terminal(endless, tmp_path) as terminal:
        terminal.read_until(PROMPT_BEGINS)
        terminal.enter("\x1b[200~  one\r\ttwo\r/exit\r\x1b[201~\r")
        terminal.enter("not\r\n\tmarked\r\ras é paste\r")
        terminal.enter(f"given up{CTRL_C}")
        terminal.type(f"alt{ALT_ENTER}slash\\\r")
        terminal.read_until(b"slash")
        terminal.enter("ed\x1b[Dn\r")
        terminal.enter(f"{UP}!\r")
        assert "no command /rety" in terminal.enter("/rety\r")
        assert "Cannot write" in terminal.enter(f"/save {endless.paths[0]}/chat.md\r")
        terminal.enter(f"/save {tmp_path}/chat.json\r")
        terminal.type("\x04")
        assert terminal.process.wait(30) == 0
    sent = [message["content"] for message in json.loads((tmp_path / "chat.json").read_text())[::2]]
    assert sent == [
        "  one\n\ttwo\n/exit",
        "not\n\tmarked\n\nas é paste",
        "alt\nslash\nend",
        "alt\nslash\nend!",
    ]
    assert (tmp_path / "ntbench/chat-history").stat().st_mode & 0o777 == 0o600

    with Terminal(endless, tmp_path) as terminal:
        terminal.read_until(PROMPT_BEGINS)
        terminal.type(f"{CTRL_R}mark")
        terminal.read_until(b"paste")
        assert not terminal.echoes
        terminal.process.terminate()
        assert "Traceback" not in terminal.read_until(b"Interrupted.")
        assert terminal.process.wait(30) == 143 and terminal.echoes
