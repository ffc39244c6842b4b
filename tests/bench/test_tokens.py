from ntbench.bench.results import tokens
from ntbench.reports.result import MAX_CELLS, Cell, ModelFacts, SettingsRecord


def cell(name, token_ids, fingerprint="f", **fields):
    model = ModelFacts(name="m", fingerprint=fingerprint)
    return Cell(name=name, status="not_run", model=model, token_ids=token_ids, **fields)


def test_only_cells_that_compute_the_same_thing_are_compared():
    others = [
        cell("skip", (2,), skip=0.25),
        cell("model", (3,), fingerprint="g"),
        cell("prompt", (4,), settings=SettingsRecord(prompt_tokens=9)),
    ]
    check = tokens.check([cell("a", (1,)), cell("b", (1,), source="mmap"), *others])
    assert (check.compared, check.mismatches, check.ties) == (2, (), ())


def test_other_arithmetic_is_shown_and_does_not_fail():
    offloaded = cell("offload", (1, 2, 8), settings=SettingsRecord(offload="auto"))
    check = tokens.check([cell("draft", (1, 9, 3), draft="lookup"), cell("plain", (1, 2, 3)), offloaded])
    assert not check.mismatches
    assert [tie.partition(";")[0] for tie in check.ties] == [
        "“draft” differs from “plain” from token 2 on",
        "“offload” differs from “plain” from token 3 on",
    ]


def test_a_cell_that_differs_from_its_own_first_repeat_is_a_mismatch():
    assert tokens.check([cell("a", (1,), warnings=(f"{tokens.UNSTEADY}: repeat 2",))]).mismatches


def test_the_largest_matrix_can_record_that_every_cell_is_wrong_twice():
    unsteady = (f"{tokens.UNSTEADY}: repeat 2",)
    cells = [cell(f"cell {number}", (number,), warnings=unsteady) for number in range(MAX_CELLS)]
    assert len(tokens.check(cells).mismatches) == MAX_CELLS
