"""Finds marks in text that arrives in pieces, even where a mark spans several."""

from collections.abc import Collection, Iterable, Iterator

from ntbench.engine.decoding.replies.parts import Answer, Part


def cut(text: str, marks: Collection[str]) -> tuple[str, str | None, str]:
    """Like `partition`, at the first mark. With none, the last item is the end that may yet become one."""
    if found := [(at + len(mark), at, mark) for mark in marks if (at := text.find(mark)) >= 0]:
        end, start, mark = min(found)  # the first to be complete, however the text was divided
        return text[:start], mark, text[end:]
    earliest = max(0, len(text) - max(map(len, marks), default=0))
    starts = (at for at in range(earliest, len(text)) if any(mark.startswith(text[at:]) for mark in marks))
    start = next(starts, len(text))
    return text[:start], None, text[start:]


class Scanner:
    def __init__(self, pieces: Iterable[str]) -> None:
        self.found: str | None = None  # the mark at which `until` last stopped
        self._pieces = iter(pieces)
        self._held = ""

    def skip(self, marks: Collection[str]) -> str | None:
        """Pass over white space and one of the marks, if that is what comes next."""
        while True:
            ahead = self._held.lstrip()
            for mark in marks:
                if ahead.startswith(mark):
                    self._held = ahead[len(mark) :]
                    return mark
            if not any(mark.startswith(ahead) for mark in marks) or not self._read():
                return None

    def until(self, *marks: str) -> Iterator[str]:
        """Yield the text up to the first of the marks, or up to the end."""
        while True:
            before, self.found, self._held = cut(self._held, marks)
            if before:
                yield before
            if self.found:
                return
            if not self._read():
                rest, self._held = self._held, ""
                yield from filter(None, [rest])
                return

    def _read(self) -> bool:
        piece = next(self._pieces, None)
        self._held += piece or ""
        return piece is not None


def until_stop(parts: Iterable[Part], stops: Collection[str]) -> Iterator[Part | None]:
    """The parts up to the answer's first stop string. If there is one, the last item is None."""
    held = ""
    for part in parts:
        if not isinstance(part, Answer):
            yield part
            continue
        before, found, held = cut(held + part.text, stops)
        if before:
            yield Answer(before)
        if found:
            yield None
            return
    if held:
        yield Answer(held)
