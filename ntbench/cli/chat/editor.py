"""The line editor of a chat at a terminal."""

import select
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, InMemoryHistory
from prompt_toolkit.input import create_input
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from ntbench.cli import terminal
from ntbench.cli.chat.session import COMMAND
from ntbench.common.files import cache_folder


def typed_messages(keep_history: bool) -> Iterator[str]:
    editor: PromptSession[str] = PromptSession(
        "> ",
        multiline=True,
        prompt_continuation="  ",
        key_bindings=_keys(),
        history=_PrivateHistory() if keep_history else InMemoryHistory(),
        input=create_input(sys.stdin),
        output=create_output(sys.stdout if sys.stdout.isatty() else sys.stderr),
    )
    terminal.note("/help lists the commands and keys. Ctrl-C stops a reply, and Ctrl-D ends.")
    while True:
        try:
            text = editor.prompt(handle_sigint=False)
        except EOFError:
            return
        except KeyboardInterrupt:
            if editor.default_buffer.text:  # only the draft is given up
                continue
            raise
        # The first line of pasted code keeps its indentation.
        if message := text.strip("\n").rstrip() if "\n" in text.strip() else text.strip():
            yield message


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    @keys.add("c-j", filter=~is_searching)  # an Enter that was typed while the model replied
    def send_or_go_on(event: KeyPressEvent) -> None:
        buffer, waiting = event.current_buffer, event.key_processor.input_queue
        if event.data == "\r" and waiting and waiting[0].key == Keys.ControlJ:
            waiting.popleft()
        if _is_pasting(event) and not COMMAND.fullmatch(buffer.text):
            buffer.insert_text("\n")
        elif buffer.text.endswith("\\") and buffer.document.is_cursor_at_the_end:
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    keys.add("tab")(lambda event: event.current_buffer.insert_text("\t"))
    return keys


def _is_pasting(event: KeyPressEvent) -> bool:
    """Some terminals do not mark a paste, and none does during a reply. Its next line is already waiting."""
    waiting = (press for press in event.key_processor.input_queue if press.key != Keys.CPRResponse)
    return any(waiting) or bool(select.select([event.app.input.fileno()], [], [], 0)[0])


class _PrivateHistory(FileHistory):
    """Only its owner may read the file, and a chat goes on if it cannot be kept."""

    def __init__(self) -> None:
        self._path = cache_folder() / "chat-history"
        super().__init__(self._path)

    def load_history_strings(self) -> Iterable[str]:
        with suppress(OSError):
            return super().load_history_strings()
        return ()

    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeEncodeError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch(0o600)
            super().store_string(string)
