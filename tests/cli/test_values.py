"""An option and a profile's key read the same text as the same value."""

from contextlib import suppress
from pathlib import Path

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

from ntbench.cli import options
from ntbench.cli.commands import app
from ntbench.common import values
from ntbench.common.errors import InputError
from ntbench.profiles.loader import parse_profile

RUN = typer.main.get_command(app).commands["run"]


def from_option(key, text):
    parsed = RUN.make_context("run", ["model.gguf", f"--{key}={text}"]).params[key]
    if key == "tokens":
        return parsed
    settings = options.settings(**{key: parsed})
    return settings.skip.fraction if key == "skip" else getattr(settings, key.replace("ram", "ram_bytes"))


def from_profile(key, text):
    profile = parse_profile(f"{key}: '{text}'", Path("mine.yaml"))
    return profile.tokens if key == "tokens" else getattr(profile.entries[0].point, key)


@pytest.mark.parametrize(
    ("key", "texts", "value"),
    [
        ("skip", ("25%", "25 %", "0,25", ".25", "25e-2"), 0.25),
        ("skip", ("none", "Off", "0"), 0),
        ("ram", ("1,5G", "1536 MiB"), 1536 * 2**20),
        ("ram", ("free", "Auto"), None),
        ("tokens", ("1000", "+1000", "1000.0", "1_000"), 1000),
        ("source", ("mmap_advised", "MMAP-advised"), "mmap-advised"),
        ("draft", ("Lookup",), "lookup"),
        ("draft", ("none",), None),
    ],
)
def test_both_accept(key, texts, value):
    for text in texts:
        assert from_option(key, text) == from_profile(key, text) == value


@pytest.mark.parametrize(
    ("key", "texts"),
    [
        ("skip", ("25", "100%", "-1", "nan", "%", "1,2,3")),
        ("ram", ("24", "1,500G", "9999T")),
        ("tokens", ("1.000", "1,000", "0", "9" * 5000)),
        ("source", ("mmpa",)),
    ],
)
def test_both_refuse(key, texts):
    for text in texts:
        with pytest.raises((InputError, typer.BadParameter)):
            from_option(key, text)
        with pytest.raises(InputError):
            from_profile(key, text)


@given(st.text("0123456789٣.,_+-%e Gminfs", max_size=8) | st.text())
def test_any_text_is_read_or_refused(text):
    for read in values.number, values.whole_number(), values.duration_s, values.budget:
        with suppress(InputError):
            assert isinstance(read(text), int | float | None)
