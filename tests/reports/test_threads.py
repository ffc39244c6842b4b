import logging
import warnings
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import pytest

import ntbench
from tests.reports.made_up import bare_cell, result_of


@pytest.mark.slow
def test_four_threads_write_the_same_page_and_leave_the_callers_settings(tmp_path):
    result = result_of(bare_cell("direct", tiered=False))
    paths = [tmp_path / f"{number}.html" for number in range(4)]

    def settings():
        fonts = logging.getLogger("matplotlib.font_manager")
        return dict(dict.items(matplotlib.rcParams)), list(warnings.filters), fonts.level

    ntbench.write_report([result], tmp_path / "alone.html")
    with matplotlib.rc_context({"font.size": 30}), ThreadPoolExecutor(4) as threads:
        before = settings()
        list(threads.map(lambda path: ntbench.write_report([result], path), paths))
        assert settings() == before and before[2] == logging.NOTSET
    assert {path.read_text() for path in paths} == {(tmp_path / "alone.html").read_text()}
