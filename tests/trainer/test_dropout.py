"""LoRA's dropout and rank-stabilised scale against PEFT, and the statistics of the masks."""

import itertools
import json
from types import SimpleNamespace

import peft
import pytest
import torch
import torch.nn.functional as F

from packtrain import InputError
from packtrain.model.trained import trained_config
from tests.support import reference
from tests.support.dropout import dropout_mask
from tests.support.prepared_data import batches


@pytest.fixture(scope="module")
def adapter(odd_llama, tmp_path_factory):
    settings = peft.LoraConfig(
        r=3, lora_alpha=5, lora_dropout=0.3, use_rslora=True, init_lora_weights=False, target_modules="all-linear"
    )
    torch.manual_seed(0)
    peft.get_peft_model(reference.load(odd_llama), settings).save_pretrained(path := tmp_path_factory.mktemp("lora"))
    return path


def test_an_adapter_trains_as_in_peft_with_the_same_masks_and_keeps_its_settings(
    bare, make_recipe, odd_llama, adapter, tmp_path
):
    model = {"source": odd_llama, "tokenizer": "bytes"}
    layout = {"parallel": {"tensor": 2, "sequence": True}, "memory__recompute": "full"}
    recipe = make_recipe(model=model, lora={"source": adapter}, train__iterations=2, optim__eps=1e-4, **layout)
    result, run = bare.run(recipe)
    theirs = peft.PeftModel.from_pretrained(reference.load(odd_llama), adapter, is_trainable=True).train()
    masked = recipe.override({"lora.dropout": 0.3})
    for name, module in theirs.get_base_model().named_modules():
        if isinstance(module, peft.tuners.lora.Linear):
            module.lora_dropout["default"].forward = lambda x, name=name: (
                x * dropout_mask(masked, record["iteration"], name, ids, x.shape[-1]) / 0.7
            )
    adam = reference.adamw([each for each in theirs.parameters() if each.requires_grad], recipe.optim)
    for record, rows in zip(result.records, batches(result), strict=True):
        loss = 0
        for ids, labels in reference.documents(rows.input_ids, rows.labels, rows.position_ids):
            loss += F.cross_entropy(theirs(ids[None]).logits[0], labels, reduction="sum") / (rows.labels != -100).sum()
        loss.backward()
        expected = [loss.item(), reference.step(adam, recipe.optim, record["lr"])]
        assert [record["loss"], record["grad_norm"]] == pytest.approx(expected, rel=1e-4)
    exported = json.loads((run.export(tmp_path / "out", adapter=True) / "adapter_config.json").read_text())
    assert [exported[key] for key in ("r", "lora_alpha", "lora_dropout", "use_rslora")] == [3, 5, 0.3, True]


def test_validation_drops_nothing(bare, make_recipe, odd_llama, adapter):
    model = {"source": odd_llama, "tokenizer": "bytes"}
    still = {"model": model, "optim__lr": 0, "train__iterations": 1, "data__validation": 0.2}
    dropped, whole = (
        bare.train(make_recipe(lora={"source": adapter, "dropout": rate}, **still)).records[0] for rate in (0.5, 0)
    )
    assert (dropped["validation_loss"], dropped["loss"] != whole["loss"]) == (whole["validation_loss"], True)


@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_the_masks_have_their_rate_and_are_independent(rate):
    """Every figure is in standard deviations of what independent draws would give."""
    ids = torch.randint(3, (1021,), generator=torch.Generator().manual_seed(0))

    def standardised(seed=0, iteration=1, module="q_proj", ids=ids):
        recipe = SimpleNamespace(seed=seed, lora=SimpleNamespace(dropout=rate))
        return (1 - dropout_mask(recipe, iteration, module, ids, 509).double() - rate) / (rate * (1 - rate)) ** 0.5

    first = standardised()
    others = [standardised(seed=1), standardised(iteration=2), standardised(module="k_proj")]
    others += [standardised(ids=ids + 1), first.roll(1, 0), first.roll(1, 1), first.roll((1, 1), (0, 1))]
    squares = first * others[-3] * others[-2] * others[-1]
    for terms in (first, squares, *(one * other for one, other in itertools.combinations([first, *others], 2))):
        assert abs(terms.sum()) / terms.numel() ** 0.5 < 4.5
    for by_line in (first.sum(0) / 1021**0.5, first.sum(1) / 509**0.5):  # no token or column is favoured
        assert abs(by_line.square().sum() - len(by_line)) / (2 * len(by_line)) ** 0.5 < 4.5


def test_dropout_on_the_output_layer_is_refused_by_name(make_recipe):
    with pytest.raises(InputError, match=r"lm_head; set lora.dropout=0"):
        trained_config(make_recipe(lora={"targets": ["lm_head"], "dropout": 0.1}))
