"""What a recipe must compute, written plainly around Transformers' model: in one process, a document at a time.

From Packtrain it takes only its inputs: the tokens of each iteration, which tensors train or are held in four bits, and
the random values that LoRA and new tokens start from.
"""

from dataclasses import replace
from typing import NamedTuple

import peft
import torch
import torch.nn.functional as F
from torch.func import functional_call

from packtrain.data.order.samples import Samples
from packtrain_models.boxes import Box
from packtrain_models.files.weights import initial_weights
from tests.support import reference
from tests.support.balancing import Balanced
from tests.support.plain_training import PlainOptimizer, terms_of
from tests.support.rollouts import policy_terms, sequence_sums

_NEW_ROWS = ".token_adapter.trainable_tokens_delta"


class Document(NamedTuple):
    ids: torch.Tensor
    labels: torch.Tensor
    numbers: dict  # by name, each at the place of its token's label


def samples_of_a_file(prepared, iteration):
    """Return the iteration's samples, each a list of documents."""
    plan = prepared.data.plan
    rows = Samples(plan, prepared.data.root).train(plan.phase(iteration).samples(iteration))

    def document(row, packed):
        place = row, slice(packed.start, packed.start + packed.length)
        numbers = dict(zip(plan.fields, torch.from_numpy(rows.numbers[place]).T, strict=True))
        return Document(torch.from_numpy(rows.input_ids[place]), torch.from_numpy(rows.labels[place]), numbers)

    return [[document(row, each) for each in held] for row, held in enumerate(rows.documents)]


def samples_of_a_step(rows):
    """Return the samples of a Trainer's step, in which each document or pair is one."""
    columns = [rows.by_document(each) for each in (rows.ids, rows.labels, *rows.numbers.values())]
    documents = [
        Document(ids, labels, {name: each.roll(-1) for name, each in zip(rows.numbers, numbers, strict=True)})
        for ids, labels, *numbers in (map(torch.from_numpy, each) for each in zip(*columns, strict=True))
    ]
    return [documents[start : start + rows.sides] for start in range(0, len(documents), rows.sides)]


class PlainRun:
    def __init__(self, prepared):
        self._recipe = recipe = prepared.recipe
        self._config = config = prepared.config
        self._model = reference.load(recipe.model.source)
        self._teacher = recipe.objective.teacher and reference.load(recipe.objective.teacher)
        self._adapted = _adapted_modules(recipe)
        self._tensors = self._initial_tensors(initial_weights(config, recipe.seed, prepared.weights))
        trained = {
            name: each.requires_grad_() for name, each in self._tensors.items() if config.parameters[name].trains
        }
        self._optimizer = PlainOptimizer(self._model, recipe.optim, trained)
        self._initial = (
            reference.load(recipe.model.source),
            {name: each.detach().clone() for name, each in self.weights().items()},
        )
        self._balanced = Balanced(self._model, recipe.moe.balance, recipe.moe.weight) if config.routers else None

    def _initial_tensors(self, source):
        def drawn(name):
            shape = self._config.parameters[name].shape
            source.read(name, box := Box.whole(shape), values := torch.empty(box.shape))
            return values.view(shape)

        stored = {name: each.detach() for name, each in self._model.named_parameters()}
        has_fresh_rows = self._recipe.model.add_tokens or self._recipe.model.reset_tokens
        tensors = {}
        for name, spec in self._config.parameters.items():
            if spec.buffer:
                continue
            module, _, matrix = name.removesuffix(".weight").rpartition(".")
            if module in self._adapted and matrix.startswith("lora_"):
                tensors[name] = getattr(self._adapted[module], matrix)["default"].weight.detach()
            elif name.endswith(_NEW_ROWS):
                tensors[name] = drawn(name)
                for token in self._recipe.model.trainable_token_ids or ():
                    row = self._config.new_tokens.index(token)
                    tensors[name][row] = stored[name.removesuffix(_NEW_ROWS) + ".weight"][token]
            elif name not in stored or (has_fresh_rows and name in self._config.vocabulary_tables):
                tensors[name] = drawn(name)
            else:
                tensors[name] = reference.through_four_bits(stored[name]) if spec.quantization else stored[name].clone()
        return tensors

    def weights(self):
        """Return the model's tensors as it computes with them, with the new tokens' rows and LoRA merged in."""
        config, tensors = self._config, self._tensors
        lora = self._recipe.lora
        weights = {name: tensors[name] for name in config.base_parameters if name in tensors}
        for name in (name for name in tensors if name.endswith(_NEW_ROWS)):
            table = name.removesuffix(_NEW_ROWS) + ".weight"
            weights[table] = weights[table].index_copy(0, torch.tensor(config.new_tokens), tensors[name])
        weights.setdefault(config.architecture.output, weights[config.embedding])
        for name in (name for name in tensors if ".lora_" in name and "_A" in name):
            module = name.partition(".lora_")[0]
            target = module if module in weights else f"{module}.weight"
            scale = self._adapted[module].scaling["default"] if self._adapted else lora.alpha / lora.rank
            update = scale * tensors[name.replace("_A", "_B")] @ tensors[name]
            is_transposed = "lora_embedding" in name or self._stores_inputs_first(module)
            weights[target] = weights[target] + (update.mT if is_transposed else update)
        return weights

    def _stores_inputs_first(self, module):
        owner = self._model.get_submodule(module.rpartition(".")[0])
        own = getattr(owner, module.rpartition(".")[2])
        return owner.is_transposed if isinstance(own, torch.Tensor) else type(own).__name__ == "Conv1D"

    def state(self):
        """Return what an export must hold, by the names that the tensors have in memory."""
        return self._model.state_dict() | {name: each.detach() for name, each in self.weights().items()}

    def with_initial_scores(self, rows):
        """Add the initial model's log-probabilities to a step's rows, as a Trainer does for DPO."""
        documents = [each for sample in samples_of_a_step(rows) for each in sample]
        losses = [F.cross_entropy(_logits(*self._initial, each), each.labels, reduction="none") for each in documents]
        return replace(rows, numbers={"reference_logprobs": -torch.cat(losses).roll(1).numpy()})

    def iterate(self, samples, rate):
        """Train on one global batch, and return the fields that its record must have."""
        weights = self.weights()
        are_pairs = self._recipe.objective.kind not in ("lm", "distill", "policy")
        total = count = 0
        for sample in samples:
            logits = [_logits(self._model, weights, document) for document in sample]
            losses = self._of_pairs(sample, logits) if are_pairs else self._of_tokens(sample, logits)
            total, count = total + losses[0], count + losses[1]
            if self._balanced:
                self._balanced.end_sample()
        loss = total / count
        balancing, fields = self._balanced.end_batch() if self._balanced else (0, {})
        (loss + balancing).backward()
        return {"loss": loss.item(), "grad_norm": self._optimizer.step(self._recipe.optim, rate), **fields}

    def _of_tokens(self, sample, logits):
        """Return the sample's summed loss, and its share of what the step's is divided by."""
        objective = self._recipe.objective
        total = count = 0
        for document, own in zip(sample, logits, strict=True):
            trained = document.labels != -100
            targets = document.labels[trained]
            if objective.kind == "policy":
                numbers = {name: each[trained] for name, each in document.numbers.items()}
                sums, weight = sequence_sums(policy_terms(own[trained], targets, objective, **numbers), self._recipe)
                total, count = total + sums["loss"], count + weight
            else:
                with torch.no_grad():
                    taught = self._teacher(document.ids[None]).logits[0, trained] if self._teacher else None
                total += terms_of(own[trained], targets, objective, taught)["loss"]
                count += len(targets)
        return total, count

    def _of_pairs(self, sample, logits):
        """Return the sample's summed loss under DPO or the shipped SimPO, and the number of its pairs."""
        objective = self._recipe.objective

        def scores(each_logits):
            pairs = zip(each_logits, sample, strict=True)
            return -torch.stack([F.cross_entropy(each.double(), side.labels, reduction="sum") for each, side in pairs])

        if objective.kind == "dpo":
            rewards = scores(logits) - scores([_logits(*self._initial, each) for each in sample])
        else:
            rewards = scores(logits) / torch.stack([(each.labels != -100).sum() for each in sample])
        margins = objective.beta * (rewards[::2] - rewards[1::2]) - objective.options.get("gamma", 0)
        return -F.logsigmoid(margins).sum(), len(margins)


def _adapted_modules(recipe):
    """Return the modules of `lora.source` by name, as PEFT loads them."""
    if not (recipe.lora and recipe.lora.source):
        return {}
    model = peft.PeftModel.from_pretrained(reference.load(recipe.model.source), recipe.lora.source).get_base_model()
    return {name: each for name, each in model.named_modules() if isinstance(each, peft.tuners.lora.LoraLayer)}


def _logits(model, weights, document):
    return functional_call(model, weights, document.ids[None], {"use_cache": False}, tie_weights=False).logits[0]
