from ntbench.engine.models import open_model
from ntbench.engine.synth.recipes import full_layers, synthetic_bytes


def test_the_command_writes_a_marked_model_with_fewer_layers(ntbench, tmp_path):
    finished = ntbench("synth", "1B", "--layers", 1, "--quant", "Q6_K", "-o", tmp_path / "model.gguf")
    assert (finished.returncode, finished.stdout) == (0, "")
    model = open_model(tmp_path / "model.gguf")
    assert (model.synthetic, model.name, model.quantization) == (
        True,
        "Synthetic 1B (1 of 16 layers)",
        "Q6_K",
    )
    assert (len(model.layers), full_layers(model)) == (1, 16)
    assert model.paths[0].stat().st_size == synthetic_bytes("1b", "Q6_K", 1)
    model.paths[0].unlink()
