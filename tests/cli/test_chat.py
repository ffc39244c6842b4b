import json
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


def saved_by(model, lines, path, *arguments):
    invoke("chat", model, "-n", 4, "--seed", 1, *arguments, stdin=f"{lines}\n/save {path}\n")
    return json.loads(path.read_text())


def test_a_retry_replaces_the_last_reply_with_another(endless, tmp_path):
    before = tmp_path / "before.json"
    after = saved_by(endless, f"/usr\nb\n/save {before}\n/help\n/retry", tmp_path / "after.json")
    first = json.loads(before.read_text())
    assert [message["content"] for message in after[::2]] == ["/usr", "b"]
    assert len(after) == 4 and after[:3] == first[:3] and after[3] != first[3]


def test_saving_replaces_its_own_file_and_no_other(endless, tmp_path):
    path = tmp_path / "my chat é.md"
    invoke("chat", endless, "-n", 1, "--system", "Be brief.", stdin=f"a\n/save '{path}'\nb\n/save\n")
    text = path.read_text()
    assert (
        text.startswith("## System\n\nBe brief.\n\n## User\n\na\n\n## Assistant") and "## User\n\nb\n" in text
    )
    with pytest.raises(InputError, match="exists already"):
        invoke("chat", endless, "-n", 1, stdin=f"c\n/save {path}\n")
    assert path.read_text() == text


def test_a_template_of_ones_own_and_the_switch_for_thinking_shape_the_prompt(endless, tmp_path):
    template = tmp_path / "mine.jinja"
    template.write_text("{{ messages[-1].content }}{% if enable_thinking %}<think>{% endif %}", "utf-16")
    options = "--chat-template", template, "--think", "on"
    messages = saved_by(endless, "a\n/think OFF\nb", tmp_path / "chat.json", *options)
    assert ["reasoning_content" in reply for reply in messages[1::2]] == [True, False]


@pytest.mark.parametrize(
    ("variable", "setting", "words"),
    [
        ("nothing", "on", "no switch for thinking"),
        ("reasoning_effort", "off", "Choose low, medium or high"),
        ("enable_thinking", "high", "Choose on or off"),
    ],
)
def test_a_setting_that_the_template_would_ignore_is_refused(endless, tmp_path, variable, setting, words):
    (tmp_path / "mine.jinja").write_text(f"a{{{{ {variable} }}}}")
    with pytest.raises(InputError, match=words):
        invoke("chat", endless, "--chat-template", tmp_path / "mine.jinja", "--think", setting)
