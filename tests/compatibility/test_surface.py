"""What a release offered, every later one offers. Additions pass."""

import json
from pathlib import Path

import pytest

from tests.compatibility.surface import PARTS

FROZEN = json.loads(Path(__file__).with_name("surface-27df052.json").read_text())


@pytest.mark.parametrize("part", FROZEN)
def test_nothing_of_27df052_is_gone_renamed_or_has_another_default(part, tmp_path):
    today = set(PARTS[part](tmp_path))
    lost = [fact for fact in FROZEN[part] if fact not in today]
    assert not lost, "\n".join(["No longer true:", *lost])
