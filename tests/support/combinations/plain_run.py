"""What a recipe must compute, written plainly around Transformers' model: in one process, a document at a time.

From Packtrain it takes only its inputs: the tokens of each iteration, which tensors train or are held in four bits, and
the random values: those that LoRA, a reward head and new tokens start from, and dropout's masks.
"""

import contextlib
import functools
from dataclasses import replace
from typing import NamedTuple

import peft
import torch
import torch.nn.functional as F
from torch.func import functional_call

from packtrain.data.order.samples import Samples
from packtrain_models.boxes import Box
from packtrain_models.files.weights import initial_weights
from tests.support import plain_preferences, reference
from tests.support.balancing import Balanced
from tests.support.dropout import dropout_mask
from tests.support.plain_dpo import slic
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
        self._iteration = 0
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
        weights = {name: tensors[name] for name in config.base_parameters if name in tensors}
        for name in (name for name in tensors if name.endswith(_NEW_ROWS)):
            table = name.removesuffix(_NEW_ROWS) + ".weight"
            weights[table] = weights[table].index_copy(0, torch.tensor(config.new_tokens), tensors[name])
        weights.setdefault(config.architecture.output, weights[config.embedding])
        for name in (name for name in tensors if ".lora_" in name and "_A" in name):
            module = name.partition(".lora_")[0]
            target = module if module in weights else f"{module}.weight"
            update = self._scale(module) * tensors[name.replace("_A", "_B")] @ tensors[name]
            is_transposed = "lora_embedding" in name or self._stores_inputs_first(module)
            weights[target] = weights[target] + (update.mT if is_transposed else update)
        return weights

    def _scale(self, module):
        lora = self._recipe.lora
        if self._adapted:
            return self._adapted[module].scaling["default"]
        return lora.alpha / lora.rank ** (0.5 if lora.rank_stabilized else 1)

    def _train_on(self, weights, document):
        """Return the logits, or for a reward model the reward. Dropout corrects each merged module's output."""
        recipe, tensors = self._recipe, self._tensors

        def correct(name, module, inputs, output):
            kept = dropout_mask(recipe, self._iteration, name, document.ids, inputs[0].shape[-1])
            a, b = (tensors[f"{name}.lora_{matrix}.weight"] for matrix in "AB")
            return output + self._scale(name) * (inputs[0] * (kept / (1 - recipe.lora.dropout) - 1)) @ a.T @ b.T

        with contextlib.ExitStack() as hooks:
            for name, module in self._model.named_modules() if recipe.lora and recipe.lora.dropout else ():
                if f"{name}.lora_A.weight" in tensors:
                    hooks.enter_context(module.register_forward_hook(functools.partial(correct, name)))
            if recipe.objective.kind != "reward":
                return _logits(self._model, weights, document)
            hidden = _outputs(self._model, weights, document, output_hidden_states=True).hidden_states[-1]
            return tensors["score.weight"][0] @ hidden[0, -1]

    def _stores_inputs_first(self, module):
        owner = self._model.get_submodule(module.rpartition(".")[0])
        own = getattr(owner, module.rpartition(".")[2])
        return owner.is_transposed if isinstance(own, torch.Tensor) else type(own).__name__ == "Conv1D"

    def state(self):
        """Return what an export must hold, by the names that the tensors have in memory."""
        state = self._model.state_dict() | {name: each.detach() for name, each in self.weights().items()}
        if self._recipe.objective.kind != "reward":
            return state
        body = {name: each for name, each in state.items() if name.startswith(f"{self._model.base_model_prefix}.")}
        return body | {"score.weight": self._tensors["score.weight"].detach()}

    def with_initial_scores(self, rows):
        """Add the initial model's log-probabilities to a step's rows, as a Trainer does for DPO and KTO."""
        documents = [each for sample in samples_of_a_step(rows) for each in sample]
        losses = [F.cross_entropy(_logits(*self._initial, each), each.labels, reduction="none") for each in documents]
        return replace(rows, numbers=rows.numbers | {"reference_logprobs": -torch.cat(losses).roll(1).numpy()})

    def iterate(self, samples, rate):
        """Train on one global batch, and return the fields that its record must have."""
        weights = self.weights()
        self._iteration += 1
        objective = self._recipe.objective
        documents = [each for sample in samples for each in sample]
        baseline = self._mismatched_log_ratio(weights, documents) if objective.kind == "kto" else 0
        tokens_of_a_pair = sum(len(each.ids) - 1 for each in documents[::2]) / len(documents[::2])
        total = count = 0
        for sample in samples:
            outputs = [self._train_on(weights, document) for document in sample]
            if objective.kind in ("lm", "distill", "policy"):
                summed, weight = self._of_tokens(sample, outputs)
            else:
                losses = self._of_preferences(sample, outputs, baseline, tokens_of_a_pair)
                summed, weight = losses.sum(), len(losses)
            total, count = total + summed, count + weight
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

    def _of_preferences(self, sample, outputs, baseline, tokens_of_a_pair):
        """Return the loss of each of the sample's pairs, or for KTO of each answer."""
        objective = self._recipe.objective
        if objective.kind == "reward":
            return plain_preferences.reward(torch.stack(outputs).view(-1, 2), objective.center or 0)
        scores = torch.stack(list(map(_score, outputs, sample)))
        if objective.kind in ("dpo", "kto"):
            scores = scores - torch.stack([_score(_logits(*self._initial, each), each) for each in sample])
        if objective.kind == "kto":
            is_desirable = torch.stack([each.numbers["is_desirable"][each.labels != -100][0] > 0 for each in sample])
            return plain_preferences.kto(scores, is_desirable, baseline, objective)
        scores, counts = scores.view(-1, 2), torch.stack([(each.labels != -100).sum() for each in sample]).view(-1, 2)
        if objective.kind == "orpo":
            whole = zip(outputs[::2], sample[::2], strict=True)
            whole = torch.stack([F.cross_entropy(own[:-1], each.ids[1:], reduction="sum") for own, each in whole])
            nll = -scores[:, 0] / counts[:, 0] if objective.lm_loss_on == "answer" else whole / tokens_of_a_pair
            return nll + plain_preferences.odds_ratio(scores / counts, objective.beta)
        if objective.kind in ("dpo", "simpo"):
            return getattr(plain_preferences, objective.loss or objective.kind)(scores, counts, objective)
        return slic(scores, counts, objective.beta, **objective.options)

    @torch.no_grad()
    def _mismatched_log_ratio(self, weights, documents):
        """Return KTO's baseline: the mean log-ratio of each prompt with the answer before its own, if positive."""
        ends = [int((each.labels != -100).int().argmax()) + 1 for each in documents]
        ratios = []
        for at, document in enumerate(documents if len(documents) > 1 else ()):
            other, start = documents[at - 1], ends[at - 1]
            ids = torch.cat((document.ids[: ends[at]], other.ids[start:]))
            labels = torch.cat((torch.full((ends[at] - 1,), -100), other.labels[start - 1 :]))
            mismatched = Document(ids, labels, {})
            now, before = (_logits(*each, mismatched) for each in ((self._initial[0], weights), self._initial))
            ratios.append(_score(now, mismatched) - _score(before, mismatched))
        return max(sum(ratios) / max(len(ratios), 1), 0)


def _adapted_modules(recipe):
    """Return the modules of `lora.source` by name, as PEFT loads them."""
    if not (recipe.lora and recipe.lora.source):
        return {}
    model = peft.PeftModel.from_pretrained(reference.load(recipe.model.source), recipe.lora.source).get_base_model()
    return {name: each for name, each in model.named_modules() if isinstance(each, peft.tuners.lora.LoraLayer)}


def _outputs(model, weights, document, **options):
    return functional_call(model, weights, document.ids[None], {"use_cache": False, **options}, tie_weights=False)


def _logits(model, weights, document):
    return _outputs(model, weights, document).logits[0]


def _score(logits, document):
    return -F.cross_entropy(logits.double(), document.labels, reduction="sum")
