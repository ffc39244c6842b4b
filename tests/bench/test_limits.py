"""Whatever `compare` agrees to measure must fit in a result, and cost the same in a matrix of any shape."""

import json
import os
from types import SimpleNamespace

import pytest

import ntbench
from ntbench.bench import runner
from ntbench.bench.results import cells
from ntbench.common.errors import InputError
from ntbench.profiles import schema
from ntbench.reports import result, storage
from ntbench.reports.page import as_html
from ntbench.reports.storage import load_result
from tests.models import tiny_model

THIN = {"hidden": 32, "feed_forward": 32, "heads": 1, "kv_heads": 1, "head_size": 32}


def test_a_profile_asks_for_no_more_than_a_result_holds():
    assert schema.MAX_CELLS <= result.MAX_CELLS and schema.MAX_REPEATS <= result.MAX_SAMPLES


@pytest.mark.slow
def test_a_model_with_more_layers_than_a_result_has_rows_is_saved_in_runs_of_layers(compare, tmp_path):
    deep = tiny_model(tmp_path / "deep.gguf", layers=501, **THIN)
    saved = load_result(compare("repeats: 1", models=(deep,)).folder)
    rows = saved.cells[0].placement
    assert [row.name for row in (*rows[:2], *rows[-2:])] == ["0-1", "2-3", "500", "output"]
    assert rows[0].ram == 2 * rows[-2].ram > 0
    assert "a run of layers" in as_html([saved])


@pytest.mark.slow
def test_the_largest_matrix_of_a_deep_model_keeps_all_it_measured(compare, monkeypatch, tmp_path):
    """One cell is measured with the room that it has in the largest matrix, then grown and copied."""
    deep = tiny_model(tmp_path / "deep.gguf", layers=368, **THIN)  # fills every row that it may have
    monkeypatch.setattr(runner, "_SERIES_VALUES", runner._SERIES_VALUES // schema.MAX_CELLS)
    measured = compare("repeats: 1", models=(deep,)).result
    speeds = result.Measure.of([1.0] * schema.MAX_REPEATS)
    measures = ("decode_tokens_per_s", "prompt_tokens_per_s", "load_s", "first_token_s")
    full = measured.cells[0].model_copy(update=dict.fromkeys(measures, speeds) | {"token_ids": (1,) * 256})
    copies = tuple(full.model_copy(update={"name": str(number)}) for number in range(schema.MAX_CELLS))
    storage.save_result(measured.model_copy(update={"cells": copies}), tmp_path / "largest.json")
    assert load_result(tmp_path / "largest.json").cells == copies


def test_a_pass_with_more_reads_than_a_timeline_holds_joins_them():
    spans = [SimpleNamespace(activity="read", name="w", start_s=at, end_s=at + 0.5) for at in range(5000)]
    timeline = cells._timeline(SimpleNamespace(timeline=spans), 300)
    assert (len(timeline), timeline[0].start_s, timeline[-1].end_s) == (300, 0, 4999.5)


@pytest.mark.slow
def test_models_that_no_cell_uses_share_one_note_and_too_many_are_refused(compare, tmp_path):
    paths = [tiny_model(tmp_path / "0.gguf", layers=1, **THIN)]
    for number in range(1, schema.MAX_CELLS + 1):
        paths.append(tmp_path / f"{number}.gguf")
        os.link(paths[0], paths[-1])
    with pytest.raises(InputError, match="257 models are over the limit of 256"):
        compare("model: largest", models=tuple(paths))
    [note] = compare("repeats: 1\nmodel: largest", models=tuple(paths[:-1])).result.notes
    assert note.startswith("No cell of this profile uses 1.gguf, 2.gguf")


@pytest.mark.parametrize("ram", ["999999T", 10**19, 10**400, -1, float("nan")], ids=lambda ram: str(ram)[:8])
def test_a_budget_that_no_result_could_hold_is_refused_before_the_work(ram, tmp_path):
    with pytest.raises(InputError, match="ram cannot be"):
        ntbench.compare("unread.gguf", output=tmp_path / "out", ram=ram)


def test_saving_after_a_repeat_lays_out_only_the_cell_that_ran(compare, monkeypatch):
    laid_out, dumps = [], storage._dumps
    monkeypatch.setattr(
        storage, "_dumps", lambda record, *rest: laid_out.append(record) or dumps(record, *rest)
    )
    outcome = compare("repeats: 2\ncells: [{name: a}, {name: b}, {name: c}]")
    names = [record.name for record in laid_out if isinstance(record, result.Cell)]
    assert "".join(names) == "abc" + "abc" + "cba"  # before any ran, and in each round
    expected = json.dumps(outcome.result.model_dump(mode="json"), indent=2)
    assert (outcome.folder / "result.json").read_text() == expected + "\n"
