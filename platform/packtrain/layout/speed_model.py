"""How long an iteration takes on given hardware, by part. Pure arithmetic; benchmarks/results.md has its errors.

Every sample is taken as one document, so packed short documents run a little faster than this says.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from packtrain.layout.activations import setting_of, tile_count
from packtrain.layout.devices import Devices, auto_precision
from packtrain.layout.gpus import Gpu
from packtrain.layout.memory import BYTES_PER_VALUE
from packtrain.layout.ranks import Layout, accumulation
from packtrain.layout.stages import WeightCounts, stage_layers, stage_weights
from packtrain.layout.updates import orthogonalising_flops, units_of_a_rank
from packtrain.recipe.recipe import Recipe
from packtrain_models.architecture import MemorySetting
from packtrain_models.config import ModelConfig
from packtrain_models.devices.sizes import DEVICES
from packtrain_models.placement import AxisPosition, even_split

THREAD_SCALING = 0.85  # a CPU rank's speed grows with this power of its threads
_OF_RATED = 0.8  # the share of a memory's or a link's rated bandwidth that real transfers get
_NEVER_HIDDEN = 0.15  # of traffic that overlaps computing: its kernels take processors, and its end sticks out
_ORTHOGONALISING_RATE = 0.6  # of the peak FLOP/s; assumed
_HOST_LINK = 20e9  # bytes/s, for an offloaded optimiser
_HOST_ADAM = 0.5e9  # parameters/s
_DRAINED = 0.2  # of a layer's Python, the share for which the device idles after the host has waited for it
_BUSIEST = 1.1  # the rank with the most popular experts, against the mean, which all others wait for; assumed
_MASKED_KEYS = 96  # attention works in blocks, so each query is also multiplied by some keys that come after it


@dataclass(frozen=True)
class Hardware:
    """The machines to plan for. Rates are one device's, in FLOP/s and bytes/s. On a CPU, a device is a core."""

    name: str
    device: str
    nodes: int
    per_node: int
    precision: str
    memory: int  # bytes
    peak: float  # what MFU is a share of
    matmul: float  # of an endlessly large product
    edge: float  # a product with a side this short runs at half that
    attention: float  # model FLOP/s
    bandwidth: float
    link: float  # within a node
    network: float  # of a whole node
    latency: float  # seconds for each step of a collective
    layer_overhead: float  # seconds of Python for a layer's forward and backward pass
    gpu: Gpu | None = None
    host_memory: int | None = None  # bytes on a node with GPUs, if that is known

    @classmethod
    def of_gpus(cls, gpu: Gpu, nodes: int, per_node: int, precision: str, network_gbps: float | None) -> Hardware:
        precision = auto_precision(gpu.capability) if precision == "auto" else precision
        peak = gpu.flops(precision)
        # Assumed, not measured: what a card sustains for hours under its power limit. From Hopper on that is less,
        # and torch's flash attention does not use the newer instructions.
        matmul, attention = (0.70, 0.30) if peak > 500e12 else (0.76, 0.50)
        if gpu.capability < 8 or precision == "fp32":  # no flash attention
            attention = 0.25
        return cls(
            name=gpu.name,
            device="cuda",
            nodes=nodes,
            per_node=per_node,
            precision=precision,
            memory=int(gpu.memory * 2**30),
            peak=peak,
            matmul=matmul * peak,
            edge=peak / (gpu.bandwidth * 1e9),
            attention=attention * peak,
            bandwidth=_OF_RATED * gpu.bandwidth * 1e9,
            link=_OF_RATED * gpu.link * 1e9,
            network=_OF_RATED * (network_gbps or 100 * per_node) * 1e9 / 8,
            latency=5e-6,
            layer_overhead=1e-3,
            gpu=gpu,
        )

    @classmethod
    def of_cpus(
        cls,
        name: str,
        core_flops: float,
        nodes: int,
        cores: int,
        memory: int,
        precision: str,
        network_gbps: float | None,
    ) -> Hardware:
        """Describe CPU nodes by one core's measured rate. `memory` is a node's.

        The other rates are multiples of the measured one, fitted on the benchmark model.
        """
        return cls(
            name=name,
            device="cpu",
            nodes=nodes,
            per_node=cores,
            precision=auto_precision(None) if precision == "auto" else precision,
            memory=memory // cores,
            peak=core_flops,
            matmul=1.04 * core_flops,
            edge=20,
            attention=0.66 * core_flops,
            bandwidth=core_flops / 11,
            link=core_flops / 30,
            network=_OF_RATED * (network_gbps or 10) * 1e9 / 8,
            latency=1e-4,
            layer_overhead=1.5e8 / core_flops,
        )

    @property
    def capability(self) -> int | None:
        return self.gpu.capability if self.gpu else None

    def as_devices(self) -> Devices:
        """Return these machines as a run would find them."""
        gbps = self.network * 8 / 1e9 / _OF_RATED
        nodes = (self.per_node,) * self.nodes
        return Devices(nodes, self.memory, self.host_memory, self.gpu, core_flops=self.peak, network_gbps=gbps)

    def seen_by(self, layout: Layout) -> Hardware:
        """Return the hardware as one rank of this layout has it.

        CPU ranks divide the cores and the memory of their node among them, however many they are.
        """
        if self.device != "cpu":
            return self
        ranks = -(-layout.world_size // self.nodes)
        share = self.per_node / ranks if ranks > self.per_node else (self.per_node // ranks) ** THREAD_SCALING
        rates = {key: getattr(self, key) * share for key in ("matmul", "attention", "bandwidth", "link")}
        return replace(
            self,
            **rates,
            peak=self.peak * self.per_node / ranks,
            memory=self.memory * self.per_node // ranks,
            per_node=ranks,
            layer_overhead=self.layer_overhead / min(share, 1),
        )


@dataclass(frozen=True)
class IterationTime:
    """The parts of an iteration's time, in seconds. Communication counts only where computing does not hide it."""

    compute: float
    tensor_communication: float
    data_communication: float
    pipeline_communication: float
    bubble: float
    optimizer: float
    expert_communication: float
    context_communication: float

    @property
    def total(self) -> float:
        return sum(vars(self).values())


def iteration_time(
    recipe: Recipe, config: ModelConfig, layout: Layout, micro: int, on: Hardware, deferred: int = 0
) -> IterationTime:
    """Predict the time of one iteration, by part. `deferred` is the schedule's `most_deferred`."""
    on, tp, hidden, width = on.seen_by(layout), layout.tensor, config.hidden_size, BYTES_PER_VALUE[on.precision]
    cuda = on.device == "cuda"
    zero = recipe.parallel.zero
    seq_len = recipe.data.seq_len
    steps = accumulation(recipe.batch.global_size, layout.data, micro)
    tokens = len(even_split(recipe.batch.global_size, layout.data, 0)) * seq_len / steps / layout.context
    layer, head = _pass_seconds(recipe, config, layout, tokens, on)
    expert_chunks = _expert_chunks(recipe, on)
    stages = []
    weight_passes = []
    all_held = stage_weights(config, layout, seq_len)
    for stage, (layers, held) in enumerate(zip(stage_layers(config, layout.pipeline, seq_len), all_held, strict=True)):
        weights = held.whole.trained
        weight_passes.append(2 * tokens * held.deferrable / on.matmul)
        # From ZeRO-2 on, each micro-batch's part is added to the total. A CPU adds 16-bit products separately.
        adding = (12 / layout.holders if zero > 1 and layout.holders > 1 else 0) + (
            0 if cuda or width == 4 else width + 8
        )
        adding += (56 if cuda else 24) * recipe.train.exact  # cutting to the grid, and adding in 64 bits
        grouped = (2 * width + 8) * held.experts.trained * cuda * (expert_chunks if layout.expert > 1 else 1)
        output = head if stage == layout.pipeline - 1 else 0
        widening = (held.whole.quantized_bytes + held.whole.quantized * width) * (
            2 + (recipe.memory.recomputation == "full")
        )
        widening *= tile_count(recipe, config, layout, on.device, micro)
        stages.append(
            (len(layers) * layer + output + (weights * adding + grouped + widening) / on.bandwidth, len(layers))
        )
    compute, depth = max(stages)

    def gather(size: float, ranks: int, rate: float) -> float:
        """Return the seconds of an all-gather or a reduce-scatter. An all-reduce is one of each."""
        return (ranks - 1) * (size / ranks / rate + on.latency)

    # Of a layer's gathers, the sums of the input gradients (and with them the gathers of the inputs) run beside the
    # weight gradients. The others travel in chunks, all but one beside the product. A CPU hides none.
    chunked, beside = (6, 4) if recipe.parallel.sequence else (4, 4)
    if recipe.memory.recomputation == "full":
        chunked += 4
    rows = round(tokens * layout.context / seq_len)  # `tokens` is a mean, and only whole rows are cut into chunks
    chunks = 1 if recipe.train.exact else DEVICES[on.device].overlap_chunks(rows * seq_len // layout.context, tp)
    gathers = chunked * (1 + (chunks - 1) * _NEVER_HIDDEN) / chunks + beside * (_NEVER_HIDDEN if cuda else 1)
    tensor = (depth * gathers + 4) * gather(tokens * hidden * width, tp, on.link)
    if recipe.train.exact:  # half of a sparse layer's gathers then carry each expert's result apart
        tensor *= 1 + sum(router.chosen - 1 for router in config.routers) / 2 / config.num_hidden_layers
    one_node = layout.world_size <= on.per_node
    # Each rank of a group has a ring of its own, and the rings share their node's network.
    across = on.link if one_node else min(on.link, on.network / min(layout.tensor * layout.pipeline, on.per_node))

    def between_replicas(elements: Callable[[WeightCounts], float], size: int) -> float:
        return max(
            gather(elements(each.dense) * size, layout.holders, across)
            + gather(elements(each.experts) * size, layout.expert_holders, across) * bool(config.routers)
            for each in all_held
        )

    scatter = between_replicas(lambda held: held.trained, 8 if recipe.train.exact else 4)
    spread = between_replicas(lambda held: held.bytes(width) / width if zero == 3 else held.trained, width)

    def exposed(traffic: float, beside: float) -> float:
        return max(_NEVER_HIDDEN * traffic, traffic - beside) if cuda or not one_node else traffic

    backward = compute * 2 / 3
    forward = compute / 3
    data = {
        0: exposed(2 * scatter, backward),
        1: exposed(scatter, backward) + exposed(spread, forward),
        2: steps * exposed(scatter, backward) + exposed(spread, forward),
        3: steps * exposed(scatter + 2 * spread, compute),
    }[zero]
    sent = tokens * hidden * width / (tp if recipe.parallel.sequence else 1)
    pipeline = 2 * (sent / across + on.latency) if layout.pipeline > 1 else 0.0
    part = max((each.partition(layout) if zero else each.whole).trained for each in all_held)
    optimizer = (36 + (0 if width == 4 else 4 + width)) * part / on.bandwidth  # the norm, the fused step and the cast
    if recipe.memory.offload and cuda:
        optimizer = part * (8 / _HOST_LINK + 1 / _HOST_ADAM)
    by_stage = (units_of_a_rank(config, layout, recipe.data.seq_len, stage) for stage in range(layout.pipeline))
    owned = max(by_stage, key=lambda units: sum(unit.cost for unit in units))
    if layout.holders * tp > 1:  # there and back
        optimizer += 2 * width * sum(math.prod(unit.shape) for unit in owned) / across
    if recipe.optim.kind == "muon":
        optimizer += sum(orthogonalising_flops(unit.shape) for unit in owned) / (_ORTHOGONALISING_RATE * on.peak)
    bubble = sum(each[0] for each in stages) - compute + (layout.pipeline - 1) * (tensor + pipeline)
    if deferred:  # the last stage's waiting products leave the critical path, and one of each stage in between
        bubble -= min(sum(weight_passes[1:-1]) + deferred * weight_passes[-1], 2 / 3 * bubble)
    expert = _all_to_all(recipe, config, layout, tokens, on) * depth / config.num_hidden_layers
    with_the_tile, in_rounds = _key_value_transfer_seconds(recipe, config, layout, tokens, on)
    context = (with_the_tile + exposed(in_rounds, compute)) * depth / config.num_hidden_layers
    if recipe.memory.offload_activations and cuda:
        compute += exposed(2 * depth * sent / _HOST_LINK, compute)
    return IterationTime(
        steps * compute, steps * tensor, data, steps * pipeline, bubble, optimizer, steps * expert, steps * context
    )


def _key_value_transfer_seconds(
    recipe: Recipe, config: ModelConfig, layout: Layout, tokens: float, on: Hardware
) -> tuple[float, float]:
    """Return the seconds in which a micro-batch's keys and values travel among the context-parallel ranks.

    The first figure is for those that a tile waits for. The second is for those of earlier tiles, which come while
    others are computed. The backward pass fetches them again, and returns their gradients.
    """
    if layout.context == 1:
        return 0.0, 0.0
    rate = on.link if layout.tensor * layout.context <= on.per_node else min(on.link, on.network / on.per_node)
    ways = 4 if recipe.memory.recomputation == "full" else 3
    tiles = tile_count(recipe, config, layout, on.device, 1)
    with_the_tile = in_rounds = 0.0
    for work in config.attention_passes:
        count = sum(layer.attention.count(work) for layer in config.architecture.layers)
        size = 2 * -(-work.kv_heads // layout.tensor) * work.head_dim * BYTES_PER_VALUE[on.precision]
        all_others = count * ways * tokens * (layout.context - 1) * size / rate
        if work.window and work.window < recipe.data.seq_len:
            with_the_tile += all_others * min(3 * work.window * tiles / recipe.data.seq_len + 1 / layout.context, 1)
        else:
            with_the_tile += all_others
            in_rounds += all_others * (tiles - 1) / 2
        with_the_tile += count * ways * tiles * on.latency
    return with_the_tile, in_rounds


def _expert_chunks(recipe: Recipe, on: Hardware) -> int:
    return 1 if recipe.train.exact else DEVICES[on.device].expert_chunks


@functools.lru_cache(maxsize=256)
def _rows_sent(config: ModelConfig, expert_ranks: int) -> float:
    """Return how many times a token is sent to a rank of its expert-parallel group, in all layers together."""
    return sum(router.assumed_traffic(AxisPosition(expert_ranks, 0)).sent for router in config.routers)


def _all_to_all(recipe: Recipe, config: ModelConfig, layout: Layout, tokens: float, on: Hardware) -> float:
    """Return the exposed seconds of the experts' all-to-alls, for a micro-batch through all layers.

    Only the first chunk's way out and the last one's way back are exposed.
    """
    if layout.expert == 1:
        return 0.0
    on_one_node = layout.tensor * layout.context * layout.expert <= on.per_node
    rate = on.link if on_one_node else min(on.link, on.network / on.per_node)
    rows = _rows_sent(config, layout.expert)
    if recipe.train.exact:  # a token then travels once for each of its experts
        rows = sum(router.chosen for router in config.routers)
    each_way = tokens * rows * (1 - 1 / layout.expert) * config.hidden_size * BYTES_PER_VALUE[on.precision] / rate
    chunks = _expert_chunks(recipe, on)
    exposed = (1 + (chunks - 1) * _NEVER_HIDDEN) / chunks
    ways = 6 if recipe.memory.recomputation == "full" else 4
    return ways * each_way * exposed + len(config.routers) * (ways * on.latency + _DRAINED * on.layer_overhead)


class _MeanLayer(NamedTuple):
    """The work of a group's first rank for each token, as the mean over the layers."""

    # How many there are that a token is multiplied by: by their shape, and the share of the tokens that each gets.
    matrices: dict[tuple[int, int, float], float]
    attention: float  # the keys that a query meets, twice, times the queries' columns
    elementwise: float  # values read and written
    product_passes: float  # 1 if everything trains: frozen weights get no gradient
    other_passes: float  # 1 if the backward pass goes through every layer


@functools.lru_cache(maxsize=1024)
def _mean_layer(config: ModelConfig, on: MemorySetting) -> _MeanLayer:
    layers = config.architecture.layers
    matrices = defaultdict[tuple[int, int, float], float](float)
    for fused in (fused for layer in layers for fused in layer.matrices()):
        spec = config.parameters[fused[0]]
        shapes = [config.parameters[name].shape_at({"tensor": on.tensor}) for name in fused]
        rows = sum(math.prod(shape[:-1]) for shape in shapes)
        if spec.is_by_expert:
            padded = spec.shape[0] + -spec.shape[0] % on.expert.ranks  # all wait for a rank with an expert more
            used = spec.used_share * padded * (_BUSIEST if on.expert.ranks > 1 else 1)
            share = spec.used_share * on.expert.ranks / (on.device.expert_chunks if on.expert.ranks > 1 else 1)
            matrices[rows // spec.shape[0], shapes[0][-1], share] += used
        else:
            matrices[max(round(rows * spec.used_share), 1), shapes[0][-1], 1] += 1
    attention = 0.0
    for work in (work for layer in layers for work in layer.attention):
        columns = len(even_split(work.heads, *on.tensor)) * work.head_dim
        attention += columns * (work.twice_the_pairs(on.seq_len) / on.seq_len + _MASKED_KEYS)
    products, others = map(sum, zip(*config.layer_passes, strict=True))
    return _MeanLayer(
        matrices={shape: count / len(layers) for shape, count in matrices.items()},
        attention=attention / len(layers),
        elementwise=sum(layer.elementwise_values(on) for layer in layers) / len(layers),
        product_passes=products / (3 * sum(config.layer_weights)),
        other_passes=others / (3 * len(layers)),
    )


def _pass_seconds(
    recipe: Recipe, config: ModelConfig, layout: Layout, tokens: float, on: Hardware
) -> tuple[float, float]:
    """Return the seconds of a micro-batch's forward and backward pass through one layer, and the output layer."""
    hidden = config.hidden_size
    width = BYTES_PER_VALUE[on.precision]
    fused = recipe.train.compiles_on(on.device)
    mean = _mean_layer(config, setting_of(recipe, layout, on.device, width, on.capability))

    def products(rows: float, columns: float, share: float = 1) -> float:
        return 6 * tokens * rows * columns / on.matmul * (1 + on.edge * (1 / (tokens * share) + 1 / rows + 1 / columns))

    linear = mean.product_passes * sum(count * products(*shape) for shape, count in mean.matrices.items())
    attention = 6 * tokens * mean.attention / on.attention
    value_bytes = width if fused else 10 if width == 4 else 6  # unfused, 16-bit values go by way of fp32
    elementwise = tokens * mean.elementwise * value_bytes / on.bandwidth
    if recipe.lora:  # its thin products read and write the projections' inputs and outputs four more times
        sides = sum(count * sum(shape[:2]) for shape, count in mean.matrices.items())
        elementwise += 4 * tokens * sides * width / on.bandwidth
    layer = linear + (attention + elementwise) * mean.other_passes
    if recipe.memory.recomputation == "full":
        layer *= 4 / 3
    if recipe.memory.recomputation == "selective" or recipe.lora:
        layer += elementwise / 4
    layer = max(layer, on.layer_overhead) if on.device == "cuda" else layer + on.layer_overhead
    vocabulary = config.vocab_size / layout.tensor
    scoring = 3 * width if fused else 12 if on.device == "cpu" else 44  # on a CPU the blocks stay in the cache
    output_passes = 2 + config.output_trains + (not recipe.objective.takes_one_pass)  # others compute the logits again
    return layer, products(hidden, vocabulary) * output_passes / 3 + tokens * vocabulary * scoring / on.bandwidth
