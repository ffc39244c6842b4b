import pytest

from ntbench.engine.decoding.speculative.governor import Governor


def share_drafted(governor, passes, tree_s, tokens_per_tree):
    drafted = 0
    for _ in range(passes):
        drafted += governor.drafts
        governor.record(*((tree_s, tokens_per_tree) if governor.drafts else (1.0, 1)))
    return drafted / passes


@pytest.mark.parametrize(("tree_s", "wins"), [(2.7, False), (1.5, True)])
def test_the_faster_way_gets_nearly_all_passes(tree_s, wins):
    assert abs(share_drafted(Governor(), 1200, tree_s, 2) - wins) < 0.05


def test_a_draft_comes_back_once_it_pays_again():
    governor = Governor()
    share_drafted(governor, 1000, 2.7, 2)
    share_drafted(governor, 400, 1.5, 2)
    assert share_drafted(governor, 400, 1.5, 2) > 0.8
