"""Seeded chains of runs, in which every link must keep the loss.

Each run's result is exported or averaged, loaded in Transformers or PEFT, and then used as the source, the adapter or
the teacher of the next run.
"""

import json
import random
import shutil
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file

from packtrain import Run
from packtrain.data.order.samples import Samples
from packtrain.metrics.log import Log
from packtrain.tools.average import average
from tests.support import reference
from tests.support.multimodal import load_multimodal, multimodal
from tests.support.other_models import WITH_EXPERTS
from tests.support.peft_models import load_adapter
from tests.support.sequences import started
from tests.support.tiny_models import ODD_LLAMA, ODD_QWEN_MOE
from tests.support.weight_files import rewrite

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
BASES = {
    "llama": ODD_LLAMA,
    "tied": ODD_LLAMA | {"tie_word_embeddings": True},
    "multimodal": None,
    "qwen3_moe": ODD_QWEN_MOE,
    "deepseek_v3": WITH_EXPERTS["deepseek_v3"] | {"num_nextn_predict_layers": 1},
}
METHODS = {
    "full": {},
    "frozen": {"model.freeze": ["*layers.0.*"]},
    "lora": {"lora": {"rank": 3}},
    "lora with norms": {"lora": {"rank": 2, "targets": ["o_proj"], "modules_to_save": ["input_layernorm"]}},
    "qlora": {"lora": {"rank": 3}, "model.quantize": "nf4"},
}
LAYOUTS = [{}, {}, {"data": 2, "zero": 3}, {"data": 2, "zero": 1}]
DRAFT = "model.layers.2.eh_proj.weight"


@dataclass
class Link:
    """A model as the next run can name it, and as Transformers or PEFT has loaded it."""

    name: str
    model: torch.nn.Module
    as_an_adapter: dict | None = None  # the overrides that go on from it as an adapter


@torch.no_grad()
def assert_has_the_loss(model, result, iteration, teacher=None):
    """Check that the model has the loss which the run reported for this iteration's batch."""
    data = result.prepared.data
    rows = Samples(data.plan, data.root).train(data.plan.phase(iteration).samples(iteration))
    batch = rows.input_ids, rows.labels, rows.position_ids
    total, count = reference.summed_loss(model, *batch)
    if teacher:
        total = 0
        for ids, labels in reference.documents(*batch):
            ours, theirs = (each(ids[None]).logits[0, labels != -100].log_softmax(-1) for each in (model, teacher))
            total += (theirs.exp() * (theirs - ours)).sum()
    assert result["loss"][iteration - 1] == pytest.approx(total.item() / count, rel=2e-5, abs=2e-6)


class Chain:
    def __init__(self, seed, bare, make_recipe, folder):
        self.draw, self.bare, self.make_recipe, self.folder = random.Random(seed), bare, make_recipe, folder
        self.family = list(BASES)[seed % len(BASES)]
        self.load = load_multimodal if self.family == "multimodal" else reference.load
        self.base, self.story = folder / "base", [self.family]
        if self.family == "multimodal":
            multimodal(self.base, "gemma3")
        else:
            reference.make_model(self.base, BASES[self.family])
        if self.family == "deepseek_v3":
            rewrite(self.base / "model.safetensors", lambda tensors: tensors | {DRAFT: torch.randn(48, 96)})

    def choose(self, options):
        self.story.append(choice := self.draw.choice(list(options)))
        return choice

    def train(self, link, is_first):
        """Start a run from the link, and check its first loss. Returns the run and its result."""
        role = self.choose(
            ["source"] if is_first else ["source", "teacher", *["adapter"] * 2 * bool(link.as_an_adapter)]
        )
        if role == "adapter":
            overrides = link.as_an_adapter
        else:
            may_quantise = is_first and self.family in ("llama", "tied")
            overrides = METHODS[self.choose(name for name in METHODS if may_quantise or name != "qlora")]
            overrides = overrides | {"model.source": link.name if role == "source" else str(self.base)}
        if role == "teacher":
            overrides |= {"objective": {"kind": "distill", "teacher": link.name, "top_k": 263}}
        settings = {"model": {"source": "."}, "model.tokenizer": "bytes", "parallel": self.draw.choice(LAYOUTS)}
        settings |= {"train.iterations": 3, "checkpoint.every": 1, "optim": {"lr": 0.01, "schedule": "constant"}}
        # The last iteration changes nothing, so its loss is that of the finished model.
        recipe = self.make_recipe().override(settings | {"phases": [{"start": 3, "set": {"optim.lr": 0}}]})
        with started(recipe.override(overrides), False, Log(quiet=True)) as recorder, recorder:
            recipe = recorder.prepared.recipe
        result = self.bare.train(recipe)
        self.teacher = link.model if role == "teacher" else None
        if role == "adapter" or not recipe.model.quantize:  # quantising makes another model of the source
            assert_has_the_loss(self.load(self.base) if self.teacher else link.model, result, 1, self.teacher)
        return Run(recipe.run.dir), result

    def hand_on(self, run, result, out):
        """Write the run's model in some way, and check that it has the run's last loss."""
        recipe, model = result.prepared.recipe, self.load(exported := run.export(out / "export"))
        assert_has_the_loss(model, result, 3, self.teacher)
        link = Link(self.choose([str(exported), run.dir, f"{run.dir}@3"]), model)
        if recipe.lora:
            adapter = run.export(out / "adapter", adapter=True)
            if not recipe.model.quantize:  # PEFT would put it on the base as it was before it was quantised
                assert_has_the_loss(load_adapter(adapter), result, 3, self.teacher)
            base = json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
            source = self.choose([str(adapter), run.dir])
            link.as_an_adapter = {"model.source": base, "model.quantize": recipe.model.quantize, "lora.source": source}
        if self.choose(["as it is", "as it is", "averaged"]) == "averaged":
            earlier = self.load(run.export(out / "earlier", checkpoint=1)).state_dict()
            average([f"{run.dir}@1", link.name], exported := out / "average", [1, 3])
            mean = {name: 0.25 * earlier[name] + 0.75 * each for name, each in model.state_dict().items()}
            link = Link(str(exported), self.load(exported))
            torch.testing.assert_close(link.model.state_dict(), mean, rtol=1e-5, atol=1e-6)
        written, original = (load_file(each / "model.safetensors") for each in (exported, self.base))
        assert written.keys() == original.keys()
        untrained = [name for name in original if name == DRAFT or "vision_tower" in name]
        torch.testing.assert_close([written[name] for name in untrained], [original[name] for name in untrained])
        return link

    def follow(self, length):
        link, earlier = Link(str(self.base), self.load(self.base)), []
        for number in range(length):
            run, result = self.train(link, number == 0)
            if self.choose(["keep the earlier runs", "remove the earlier runs"]).startswith("remove"):
                for folder in (*earlier, self.folder / "cache" / "models"):
                    shutil.rmtree(folder, ignore_errors=True)
            link = self.hand_on(run, result, self.folder / str(number))
            earlier.append(run.dir)


@pytest.mark.parametrize(
    "seed",
    [0, *(pytest.param(n, marks=pytest.mark.slow if n < 10 else pytest.mark.soak) for n in range(1, 60))],
)
def test_every_link_of_a_chain_keeps_the_loss(bare, make_recipe, tmp_path, monkeypatch, seed):
    monkeypatch.setenv("PACKTRAIN_CACHE", str(tmp_path / "cache"))
    chain = Chain(seed, bare, make_recipe, tmp_path)
    try:
        chain.follow(3)
    except Exception as error:
        error.add_note(f"the chain: {chain.story}")
        raise
