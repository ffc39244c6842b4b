import pytest

from ntbench.common.errors import InputError
from ntbench.engine.staging.catalog import choose_staging
from ntbench.engine.staging.writer import stage_model


def test_a_model_to_remove_is_named_by_file_name_or_fingerprint(images, model, other_model):
    device = images.new()
    stagings = [
        stage_model(model, [device], [device]).staging,
        stage_model(other_model, [device], []).staging,
    ]
    for wanted in str(model.paths[0]), "tiny q8_0", model.fingerprint[:6].upper():
        assert choose_staging(stagings, wanted).fingerprint == model.fingerprint
    for wanted, message in ("Tiny", "several"), (model.fingerprint[:2], "none"), ("", "none"):
        with pytest.raises(InputError, match=f"names {message} of the models"):
            choose_staging(stagings, wanted)
