"""Text models that Transformers has only inside an image-text model, against that whole model."""

import pytest
import torch

from packtrain import InputError
from packtrain.model.trained import trained_config
from packtrain_models.batch_builder import build_batch
from packtrain_models.files.weights import initial_weights, load_weights
from packtrain_models.from_transformers import text_alone
from packtrain_models.from_transformers.logit_rules import check_the_added_output_layer, rule_at_the_real_width
from packtrain_models.layers.execution import Execution
from packtrain_models.registry import build_model
from tests.support import reference
from tests.support.image_models import shrunk_whole_model

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["granite_docling", "muse_glimmer"])
def test_a_scale_or_a_cap_that_only_the_whole_model_applies_is_in_the_loss(make_recipe, tmp_path, name):
    whole = shrunk_whole_model(tmp_path, name)
    config = trained_config(make_recipe(model={"source": tmp_path, "tokenizer": "bytes"}))
    shard = build_model(config, Execution())
    load_weights(shard, initial_weights(config, 0, tmp_path))
    tokens, labels = torch.randint(3, 200, (2, 1, 37))
    rows = tokens, labels, torch.cat([torch.arange(length) for length in (23, 1, 13)])[None]
    assert shard(build_batch(*rows)).item() == pytest.approx(reference.summed_loss(whole, *rows)[0].item(), rel=1e-5)


def test_a_setting_for_the_logits_that_the_text_model_lacks_is_refused(make_recipe, tmp_path, monkeypatch):
    shrunk_whole_model(tmp_path, "granite_docling")
    monkeypatch.setattr(text_alone, "_scaled_and_capped", lambda products, _: products)
    check_the_added_output_layer.cache_clear()  # another test has passed the same config
    with pytest.raises(InputError, match="GraniteDoclingForConditionalGeneration computes its logits"):
        trained_config(make_recipe(model={"source": tmp_path, "tokenizer": "bytes"}))


def test_the_scale_is_found_at_a_models_real_size():
    assert rule_at_the_real_width({"model_type": "granite", "logits_scaling": 8.0}) == (0.125, None)
