import os
import pty
import signal

import pytest

from ntbench.common.errors import InputError
from ntbench.engine.models import open_model
from tests.cli.invoking import invoke, launch
from tests.models import tiny_model


def test_chat_remembers_until_it_is_cleared(real):
    lines = "\ufeffMy name is Zelda.\r\n\nRepeat my name.\n/clear\nMy name is Zelda.\n/exit\nunread\n"
    result = invoke("chat", real, "--temperature", 0, "-n", 12, stdin=lines)
    first, second, afresh = result.stdout.splitlines()
    assert "Zelda" in second
    assert afresh == first


def test_chat_refuses_a_model_with_no_template(tmp_path):
    model = open_model(tiny_model(tmp_path / "base.gguf", metadata={"tokenizer.chat_template": None}))
    with pytest.raises(InputError, match=r"base\.gguf.*no chat template"):
        invoke("chat", model, stdin="Hi\n")


@pytest.mark.slow
def test_ctrl_c_at_a_terminal_stops_the_reply_but_not_the_chat(endless):
    keyboard, terminal = pty.openpty()
    with launch("chat", endless, "--context", "65536", stdin=terminal) as process:
        os.write(keyboard, b"Hi\n")
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        os.write(keyboard, b"/exit\n")
        _, notes = process.communicate(timeout=30)
    os.close(keyboard)
    os.close(terminal)
    assert process.returncode == 0
    assert b"first token after" in notes
