import numpy as np
import pytest

from ntbench.common.errors import InputError
from ntbench.engine.gguf.header import MAX_TOTALS
from ntbench.engine.models import open_model
from tests.engine.gguf.files import METADATA, TENSORS, changed_model, refusal, write_gguf


def write_shards(folder, stem="model", count=3):
    folder.mkdir(parents=True, exist_ok=True)
    names = np.array_split(list(TENSORS), count)
    paths = []
    for index in range(count):
        split = {
            "split.no": np.uint16(index),
            "split.count": np.uint16(count),
            "split.tensors.count": np.int32(len(TENSORS)),
        }
        path = folder / f"{stem}-{index + 1:05}-of-{count:05}.gguf"
        tensors = {str(name): TENSORS[name] for name in names[index]}
        paths.append(write_gguf(path, split if index else METADATA | split, tensors))
    return tuple(paths)


def test_any_shard_or_the_folder_names_the_whole_model(tmp_path):
    paths = write_shards(tmp_path / "mes modèles", "Él [v1.5]")
    (paths[0].parent / "._Él.gguf").write_bytes(b"left by macOS")
    models = [open_model(path) for path in (*paths, paths[0].parent)]
    assert {(model.paths, model.name) for model in models} == {(paths, "Él [v1.5]")}
    assert len({model.fingerprint for model in models}) == 1


def test_an_output_head_in_a_later_shard_is_not_taken_for_tied(tmp_path):
    model = open_model(write_shards(tmp_path)[0])
    assert (model.embedding.shard, model.output.shard, model.output.name) == (0, 2, "output.weight")


@pytest.mark.parametrize("lost", range(3))
def test_names_a_missing_shard(tmp_path, lost):
    paths = write_shards(tmp_path)
    paths[lost].unlink()
    assert f"{paths[lost]} is missing" in refusal(paths[lost - 1])


def test_refuses_shards_that_were_swapped_or_renamed(tmp_path):
    paths = write_shards(tmp_path)
    paths[1].write_bytes(paths[2].read_bytes())
    assert "is not shard 2 of 3" in refusal(paths[1])
    assert "does not lead to the others" in refusal(paths[0].rename(tmp_path / "model.gguf"))


def test_the_limits_hold_for_all_shards_together(tmp_path, monkeypatch):
    monkeypatch.setitem(MAX_TOTALS, "tensors", len(TENSORS) - 1)
    assert "12 tensors, and the limit is 11" in refusal(write_shards(tmp_path)[0].parent)


def test_names_the_shard_that_is_truncated(tmp_path):
    paths = write_shards(tmp_path)
    paths[2].write_bytes(paths[2].read_bytes()[:-100])
    with pytest.raises(InputError, match=f"{paths[2].name} is truncated"):
        open_model(paths[0])


@pytest.mark.parametrize("link_name", ["mine.gguf", "model-00002-of-00003.gguf"])
def test_follows_a_link_to_shards_in_the_hugging_face_cache(tmp_path, link_name):
    snapshot = tmp_path / "snapshots" / "abc"
    (tmp_path / "blobs").mkdir()
    paths = write_shards(snapshot)
    for index, path in enumerate(paths):
        path.rename(tmp_path / "blobs" / f"f00{index}")
        path.symlink_to(f"../../blobs/f00{index}")
    (tmp_path / link_name).symlink_to(paths[1])
    assert open_model(tmp_path / link_name).paths == paths


def test_opens_an_ollama_blob_and_a_link_to_it(tmp_path):
    blob = changed_model(tmp_path).rename(tmp_path / "sha256-6a0746a1ec1a")
    (tmp_path / "llama3").symlink_to(blob)
    assert open_model(tmp_path / "llama3").fingerprint == open_model(blob).fingerprint


def test_a_folder_must_hold_exactly_one_model(tmp_path):
    assert "no .gguf file" in refusal(tmp_path)
    (tmp_path / "model.safetensors").touch()
    assert "ntbench import" in refusal(tmp_path)
    single = changed_model(tmp_path).rename(tmp_path / "ONE.GGUF")
    assert open_model(tmp_path).paths == (single,)
    write_shards(tmp_path, "two")
    assert "2 models: ONE.GGUF, two-00001-of-00003.gguf" in refusal(tmp_path)
