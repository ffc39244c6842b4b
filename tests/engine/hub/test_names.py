from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ntbench.common.errors import InputError
from ntbench.engine.hub.names import HubName, choose, variants_in

SPLIT = tuple(f"Q6_K/Big-70B-Q6_K-0000{number}-of-00002.gguf" for number in (1, 2))
FILES = (
    "README.md", "mmproj-F16.gguf", "imatrix_own.gguf", "Big-70B.imatrix.gguf",
    "Big-70B-Q4_K_M.gguf", "Big-70B-Q4_K_M-00001-of-00002.gguf", "Big-70B-Q4_K_M-00002-of-00002.gguf",
    "Big-70B-Q6_K_L.gguf", *SPLIT, "big-70b.q4_0.GGUF", "Big-70B-Q4_0_4_8.gguf",
    "Big-70B-UD-Q2_K_XL.gguf", "Big-70B-BF16.gguf", "Big-70B-Q5_0-00001-of-00002.gguf",
    "chat/Q8_0.gguf", "base/Q8_0.gguf", "Big-70B-IQ4_XS-imatrix.gguf",
)  # fmt: skip


def files_for(tag, files=FILES):
    return choose(HubName("a/b", tag), variants_in(files)).files


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        (None, ("Big-70B-Q4_K_M.gguf",)),
        ("q6_k", SPLIT),
        ("Q4_0", ("big-70b.q4_0.GGUF",)),
        ("Q2_K_XL", ("Big-70B-UD-Q2_K_XL.gguf",)),
        ("base/Q8_0", ("base/Q8_0.gguf",)),
    ],
)
def test_a_tag_names_one_model_with_all_its_shards(tag, files):
    assert files_for(tag) == files


def test_without_a_tag_or_a_default_only_a_lone_model_is_taken():
    assert files_for(None, ["model.gguf", "mmproj.gguf"]) == ("model.gguf",)
    with pytest.raises(InputError, match="one of: F16, Q2_K"):
        files_for(None, ["a-f16.gguf", "a-q2_k.gguf"])
    with pytest.raises(InputError, match="ntbench import a/b"):
        files_for(None, ["model.safetensors"])


def test_a_tag_that_fits_no_model_or_several_lists_tags_that_work():
    with pytest.raises(InputError, match=r"(?s)2 models in Q8_0.*base/Q8_0, chat/Q8_0"):
        files_for("Q8_0")
    with pytest.raises(InputError, match="has no F16") as refusal:
        files_for("F16")
    tags = refusal.value.fix.partition("one of: ")[2].rstrip(".").split(", ")
    assert len({files_for(HubName.parse(f"a/b:{tag}").tag) for tag in tags}) == len(tags) == 10


@pytest.mark.parametrize(
    "path",
    ["a/b.gguf", "a/B.GGUF", "./a/b", "../b", "/a/b", "a/b/c", "a/b/", "b", "a b/c", "~/b", Path("a/b")],
)
def test_what_looks_like_a_path_is_no_name(path):
    assert HubName.parse(path) is None


def test_a_local_file_wins_even_if_it_is_a_broken_link(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a").mkdir()
    assert HubName.parse("a/b:Q8_0") == HubName("a/b", "Q8_0")
    Path("a/b:Q8_0").symlink_to("nowhere")
    assert HubName.parse("a/b:Q8_0") is None


@given(st.lists(st.sampled_from(FILES) | st.text().map("{}.gguf".format)), st.none() | st.text())
def test_any_listing_gives_some_of_its_files_or_a_message(files, tag):
    with suppress(InputError):
        chosen = files_for(tag, files)
        assert chosen and set(chosen) <= set(files)
