import pytest

from ntbench.common.errors import InputError
from ntbench.common.text import read_bytes, read_text

TEXT = "name: café\nsecond line\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_every_editors_file_gives_the_same_text(tmp_path, encoding, newline):
    path = tmp_path / "file"
    path.write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(path, "profile", 1000) == TEXT


@pytest.mark.parametrize("text", ["", "a", "é", "Hi", "€5", "日本", "+/v8 abc", "\x1b[31m", "{[<$%^>]}"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_short_text_is_never_misread(tmp_path, encoding, text):
    path = tmp_path / "file"
    path.write_bytes(text.encode(encoding))
    assert read_text(path, "prompt file", 1000) == text


@pytest.mark.parametrize(
    "text", ["a", "Hi", "“Hello,” she said. What next?", "日本 is in Asia.", "─── A title\n"]
)
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_needs_no_byte_order_mark(tmp_path, encoding, text):
    path = tmp_path / "file"
    path.write_bytes(text.encode(encoding))
    assert read_text(path, "prompt file", 1000) == text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("one\ncafé au lait".encode("cp1252"), "Line 2"),
        (b"\xef\xbb\xbfone\n\xe9\n", "Line 2 .* is not UTF-8"),
        ("Привет, мир!".encode("cp1251"), "Line 1 .* is not UTF-8"),
        ("日本語です".encode("shift_jis"), "Line 1 .* is not UTF-8"),
        ("一个模型".encode("utf-16-le"), "not UTF-8|binary"),
        (b"a\0nd the rest", "binary"),
        (b"an even count of bytes\0 and more", "binary"),
        (b"x" * 1001, "over the limit"),
        (b"some text\0 and more", "binary"),
    ],
)
def test_names_what_is_wrong_with_a_file(tmp_path, content, cause):
    path = tmp_path / "file"
    path.write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_text(path, "profile", 1000)


def test_names_a_missing_file(tmp_path):
    with pytest.raises(InputError, match=r"gone\.txt"):
        read_text(tmp_path / "gone.txt", "prompt file", 1000)


def test_bytes_come_back_unchanged_up_to_the_limit(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"\xff\0\r\n")
    assert read_bytes(path, "snapshot", 4) == b"\xff\0\r\n"
    with pytest.raises(InputError, match="over the limit"):
        read_bytes(path, "snapshot", 3)
