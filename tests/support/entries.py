"""Ranks with a fault built in. Each is what a rank runs in place of `packtrain.trainer.main:train`."""

import collections
import contextlib
import ctypes
import dataclasses
import functools
import itertools
import os
import signal
import socket
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest import mock

import torch

from packtrain.layout import replica_speeds, updates
from packtrain.node.link import Diverged, Miscomputed
from packtrain.plugins import muon
from packtrain.trainer import kernel_trials, main
from packtrain.trainer.communication import clock, connecting, mesh
from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.engine import pinning
from packtrain.trainer.engine.engine import Engine
from packtrain.trainer.engine.gradients import Gradients
from packtrain.trainer.engine.updating import Updater
from packtrain.trainer.saving import policy
from packtrain.trainer.saving.checkpoint_writer import CheckpointWriter
from packtrain.trainer.saving.saver import Saver
from packtrain.trainer.saving.slot_filling import GpuFiller
from packtrain.trainer.scoring import corpus
from packtrain.trainer.step import feed, progress
from packtrain.trainer.step.pipeline import PipelineStage
from packtrain.trainer.step.rank import Rank
from packtrain_models.devices.cpu import operations as cpu_operations
from packtrain_models.devices.cpu import shared_collectives
from packtrain_models.devices.cuda import experts as cuda_experts
from packtrain_models.devices.cuda import operations as cuda_operations
from packtrain_models.devices.fast_paths import PLAIN, FastPath
from packtrain_models.devices.sizes import CPU, CUDA
from packtrain_models.layers.decoder import DecoderShard
from packtrain_models.layers.experts import Experts
from packtrain_models.layers.gradient_buffers import gradient_sum
from packtrain_models.layers.kernels import Kernels
from packtrain_models.layers.linear import ColumnLinear, RowLinear
from packtrain_models.layers.offload import Offloader
from packtrain_models.placement import WHOLE
from tests.support.cluster import eventually

_PATCHES = contextlib.ExitStack()


def _patch(owner, name, value):
    """Replace an attribute for one generation. The process may serve the next as another rank."""
    _PATCHES.enter_context(mock.patch.object(owner, name, value))


def train(link, launch, spec):
    link.until_closed.push(_PATCHES)
    main.train(link, launch, spec)


def _before(owner, name, action):
    original = getattr(owner, name)

    def patched(self, *arguments, **options):
        action(self)
        return original(self, *arguments, **options)

    _patch(owner, name, patched)


def _in_iteration(number, action):
    _before(Rank, "iterate", lambda rank: rank.progress.iteration + 1 == number and action(rank))


def diverges_in_iteration_8(link, launch, spec):
    nan_on_one_rank(link, launch, spec, range(8, 40))


def nan_on_one_rank(link, launch, spec, iterations=(3,)):
    """In these iterations, one gradient of the last rank is NaN."""

    def poison(rank):
        def spoil(module, inputs, output):
            handle.remove()
            output.register_hook(lambda _: fill(module.weight))

        def fill(weight):
            gradient_sum(weight).fill_(float("nan"))

        handle = rank.engine.model.blocks[0].mlp.down.register_forward_hook(spoil)

    if spec.rank == launch.plan.layout.world_size - 1:
        for iteration in iterations:
            _in_iteration(iteration, poison)
    train(link, launch, spec)


def dies_in_6(link, launch, spec):
    if spec.rank == 1 and launch.generation.number == 1:
        _in_iteration(6, lambda _: time.sleep(0.5) or os.kill(os.getpid(), signal.SIGKILL))
    train(link, launch, spec)


def waits_for_a_stop_in_5(link, launch, spec):
    _in_iteration(5, lambda _: eventually(lambda: link.finish, "stop"))
    train(link, launch, spec)


def scores_slowly(link, launch, spec):
    corpus.STORE_SECONDS = 0
    if launch.generation.number == 1:
        _before(corpus.CorpusScoring, "report", lambda _: time.sleep(1))
    train(link, launch, spec)


def quick_loss_scale(link, launch, spec):
    progress.SCALE_WINDOW = 2
    train(link, launch, spec)


def overlapping_as_on_cuda(link, launch, spec, fast_paths=frozenset({FastPath.TORCH_GROUPED})):
    """gloo's collectives run beside the passes, as NCCL's do. Small chunks and buckets make many of them."""
    shared_collectives.MOST_RANKS = 0
    CPU.overlap_rows = 1
    CPU.bucket_elements = 6000
    CPU.expert_chunks = CUDA.expert_chunks
    cpu_operations.expert_rows = cuda_operations.expert_rows  # torch has the grouped product on a CPU too
    mesh.tried_fast_paths = lambda *_: fast_paths
    train(link, launch, spec)


def in_small_tiles(link, launch, spec, then=train):
    """The tests' samples are long ones here: they come in tiles, whose earlier keys come in several rounds."""
    CPU.longest_untiled = CPU.longest_masked = 1
    CPU.tile_tokens = 7
    CPU.keys_at_once = 1
    if launch.plan.tiles(launch.generation.first_iteration) > 1:
        launch = dataclasses.replace(launch, plan=dataclasses.replace(launch.plan, most_deferred={}))
    then(link, launch, spec)


def in_small_tiles_as_on_cuda(link, launch, spec):
    """Its experts take the plain path, as on a GPU whose grouped products have failed their trials."""
    in_small_tiles(link, launch, spec, functools.partial(overlapping_as_on_cuda, fast_paths=PLAIN))


def reports_its_engine(link, launch, spec):
    def report(engine):
        optimised = sum(len(bucket.master) for bucket in engine.buckets) / sum(each.size for each in engine.buckets)
        parameters = [member.parameter for bucket in engine.buckets for member in bucket.members]
        link.send(
            {
                "optimised": optimised,
                "held_whole": all(each.numel() for each in parameters),
                "dtypes": (
                    str(parameters[0].dtype),
                    *{str(each.dtype) for each in engine.gradients.partition_gradients.values()},
                ),
                "misaligned": sum(each.data_ptr() % 16 != 0 for each in parameters),
                "ray": "ray" in sys.modules,
            }
        )

    _before(Engine, "step", report)
    train(link, launch, spec)


def forgets_a_reduction(link, launch, spec):
    """The final norm's gradient is not summed over the group, as sequence parallelism needs."""
    unsummed = dataclasses.replace(launch.plan.run.config.parameters["model.norm.weight"], placement=WHOLE)
    config = dataclasses.replace(launch.plan.run.config, parameter_changes=(("model.norm.weight", unsummed),))
    run = dataclasses.replace(launch.plan.run, config=config)
    launch = dataclasses.replace(launch, plan=dataclasses.replace(launch.plan, run=run))
    train(link, launch, spec)


def stuck_then_bad_code(link, launch, spec):
    """On rank 1: a save that outlasts the time-out, which is no hang; a collective it never joins; later, a bug."""
    if spec.rank == 1 and launch.generation.number == 1:
        _before(CheckpointWriter, "_write", lambda _: time.sleep(5))
        _in_iteration(7, lambda _: time.sleep(3600))
    if spec.rank == 1:
        _in_iteration(12, lambda _: {}["no such key"])
    train(link, launch, spec)


def counts_its_compiles(link, launch, spec):
    """Sends the iteration in hand each time that Dynamo builds a graph."""
    compiled, iteration = Kernels.compiled, [0]
    CPU.logit_rows = 6  # so that some of the loss's chunks have one row

    def backend(graph, _):
        link.send(("compiled in", iteration[0]))
        return graph

    _patch(Kernels, "compiled", lambda warn: compiled(warn, backend))
    _before(Rank, "iterate", lambda rank: iteration.insert(0, rank.progress.iteration + 1))
    train(link, launch, spec)


def never_connects(link, launch, spec):
    """The last rank reaches the others' store, and then never joins its data group."""
    connecting.CONNECT_SECONDS, connect = 3, connecting.Rendezvous.connect
    if spec.rank == launch.plan.layout.world_size - 1:

        def sleeps_instead(self, name, members, action):
            return connect(self, name, members, (lambda: time.sleep(60)) if name == "data" else action)

        _patch(connecting.Rendezvous, "connect", sleeps_instead)
    train(link, launch, spec)


def trace_with_a_wait(link, descriptors, *arguments):
    from packtrain.tools.plan.trace.traced_rank import trace

    _before(Engine, "backward", lambda engine: engine.buckets[0].master[0].item())
    trace(link, descriptors, *arguments)


def slow_to_die_after_running_out_of_memory(link, launch, spec):
    """As under a GPU's driver, the process stays for a while after it was killed: a tracer holds on to it."""

    def run_out(_):
        hold = f"import ctypes, time; ctypes.CDLL(None).ptrace(0x4206, {os.getpid()}, 0, 0); print(); time.sleep(9)"
        ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1))  # PR_SET_PTRACER: any process may
        subprocess.Popen([sys.executable, "-uc", hold], stdout=subprocess.PIPE, process_group=0).stdout.readline()
        raise torch.OutOfMemoryError("CUDA out of memory")

    if spec.rank == 1:
        _in_iteration(3, run_out)
    train(link, launch, spec)


def on_two_threads(link, launch, spec):
    train(link, launch, dataclasses.replace(spec, threads=2))


def on_one_thread(link, launch, spec):
    train(link, launch, dataclasses.replace(spec, threads=1))


def multiplies_wrongly_on_a_marked_node(link, launch, spec):
    """From iteration 7 on, one value of each of a layer's products is a little off."""

    def spoil(module, inputs, output):
        output.data.view(-1)[:1] += 0.25

    if os.environ.get("MARKED_NODE"):
        for iteration in {7, max(launch.generation.first_iteration, 7)}:
            _in_iteration(iteration, lambda rank: rank.engine.model.blocks[0].mlp.down.register_forward_hook(spoil))
    train(link, launch, spec)


def trace_with_swapped_sums(link, descriptors, plan, rank, gpu):
    """Two of four ranks add up the iteration's totals along their axes in another order, so each waits for the next."""
    from packtrain.tools.plan.trace.traced_rank import trace

    if rank in (0, 3):
        Mesh.sum_ = lambda mesh, x: mesh.dense_holders.sum_(mesh.pipeline.sum_(mesh.tensor.sum_(x)))
    trace(link, descriptors, plan, rank, gpu)


def trace_with_a_send_before_each_receive(link, descriptors, *arguments):
    """Two stages then both send at once, which works only while their messages fit in a buffer."""
    from packtrain.tools.plan.trace.traced_rank import trace

    exchange = PipelineStage._exchange

    def one_after_the_other(stage, direction, send, receive_for):
        if send is not None:
            exchange(stage, direction, send, None)
        return exchange(stage, direction, None, receive_for)

    PipelineStage._exchange = one_after_the_other
    trace(link, descriptors, *arguments)


def trace_without_waiting_for_the_weights(link, descriptors, *arguments):
    from packtrain.tools.plan.trace.traced_rank import trace

    Updater._wait_for = lambda *_: None
    trace(link, descriptors, *arguments)


def trace_with_a_snapshot_that_does_not_wait_for_the_step(link, descriptors, *arguments):
    from packtrain.tools.plan.trace.traced_rank import trace

    GpuFiller.state_is_ready = lambda _: None
    trace(link, descriptors, *arguments)


def reports_its_schedule(link, launch, spec):
    """Sends the order of its passes: F and B, and W for a micro-batch's deferred weight gradients."""
    passes = []
    _before(DecoderShard, "forward", lambda _: passes.append("F"))
    _before(Engine, "backward", lambda _: passes.append("B"))
    _before(Gradients, "add_deferred", lambda _: passes.append("W"))
    _before(Engine, "step", lambda _: link.send((spec.rank, "".join(passes))) or passes.clear())
    train(link, launch, spec)


def deals_in_order(link, launch, spec):
    feed.rows_differ_in_cost = lambda *_: False
    train(link, launch, spec)


def meets_a_deepspeed_with_another_name(link, launch, spec):
    import deepspeed

    del deepspeed.DeepSpeedEngine._broadcast_model
    train(link, launch, spec)


def reports_what_it_orthogonalises(link, launch, spec):
    orthogonalised = muon._orthogonalised
    _patch(muon, "_orthogonalised", lambda x: link.send((spec.rank, tuple(x.shape))) or orthogonalised(x))
    train(link, launch, spec)


def in_small_pieces(link, launch, spec, then=in_small_tiles):
    """Beside the tiles, the logits come in many blocks, and an optimiser gathers a few experts at a time."""
    CPU.logit_rows = 29
    CPU.logit_columns = 47
    updates.EXPERTS_AT_ONCE = 5000
    then(link, launch, spec)


def uncompiled(link, launch, spec, then=train):
    """With `train.compile` the layers take the paths that they have for fused kernels, but Inductor is spared."""
    Kernels.compiled = lambda *_: Kernels(lambda kernel: kernel.function)
    then(link, launch, spec)


uncompiled_as_on_cuda = functools.partial(uncompiled, then=overlapping_as_on_cuda)
uncompiled_in_small_pieces = functools.partial(uncompiled, then=in_small_pieces)
uncompiled_in_small_pieces_as_on_cuda = functools.partial(
    uncompiled, then=functools.partial(in_small_pieces, then=in_small_tiles_as_on_cuda)
)


def scores_slowly_and_loses_a_rank_in_12(link, launch, spec):
    """The last rank is killed the first time that it reaches iteration 12 after the first generation."""

    def die_once(_):
        with contextlib.suppress(FileExistsError), open(f"{launch.plan.run.recipe.run.dir}.killed", "x"):
            os.kill(os.getpid(), signal.SIGKILL)

    if launch.generation.number == 1:
        _in_iteration(9, lambda _: time.sleep(3600))  # so that the run cannot end before it has lost a node
    elif spec.rank == launch.plan.layout.world_size - 1:
        _in_iteration(12, die_once)
    scores_slowly(link, launch, spec)


def _offer_grouped_products():
    """The CPU stands in for a GPU that has both grouped products."""
    CPU.fast_paths = lambda *_: frozenset({FastPath.TORCH_GROUPED, FastPath.TRITON_GROUPED})
    cpu_operations.expert_rows = cuda_operations.expert_rows


def _plant(fault):
    """Replace Packtrain's grouped product and torch's with two kernels that fail in different ways."""

    def raises(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    grouped_mm = torch._grouped_mm
    planted = {
        "raises": (raises, lambda *given: 1.01 * grouped_mm(*given)),
        "crashes": (lambda *_: os.kill(os.getpid(), signal.SIGSEGV), lambda *_: time.sleep(600)),
        "none": (raises, grouped_mm),
    }
    cuda_experts.grouped_product, torch._grouped_mm = planted[fault]


def tries_planted_kernels(verdicts, descriptors, paths, plan, spec):
    _offer_grouped_products()
    _plant(spec.environment["PLANTED_FAULT"])
    kernel_trials.try_each(verdicts, descriptors, paths, plan, spec)


def with_planted_kernels(link, launch, spec):
    """`launch.generation.attempt` names the fault. Sends the fast paths that the rank goes on to use."""
    _offer_grouped_products()
    _plant(launch.generation.attempt)
    kernel_trials.ENTRY = "tests.support.entries:tries_planted_kernels"
    kernel_trials.TRIAL_SECONDS = 15 if launch.generation.attempt == "crashes" else 600
    _before(Rank, "iterate", lambda rank: link.send(rank.engine.model.execution.fast_paths))
    environment = spec.environment | {"PLANTED_FAULT": launch.generation.attempt}
    train(link, launch, dataclasses.replace(spec, environment=environment))


def with_a_fast_path_on_the_first_rank_only(link, launch, spec):
    _before(Rank, "iterate", lambda rank: link.send(rank.engine.model.execution.fast_paths))
    overlapping_as_on_cuda(link, launch, spec, frozenset({FastPath.TORCH_GROUPED} if spec.rank == 0 else ()))


def cannot_reach_a_peer_directly(link, launch, spec):
    """All-reduces work, as they do over NCCL's ring or tree, but the last rank's other transfers never arrive."""
    connecting.CONNECT_SECONDS = 3
    if spec.rank == launch.plan.layout.world_size - 1:
        for name in ("batch_isend_irecv", "all_to_all_single"):
            _patch(torch.distributed, name, lambda *_, **__: time.sleep(60))
    train(link, launch, spec)


def trace_that_offloads_and_forgets_frozen_inputs(link, descriptors, *arguments):
    """Every layer's input is offloaded, and one that no backward pass takes back is simply dropped."""
    from packtrain.tools.plan.trace.traced_rank import trace

    keeping = Offloader.keeping
    pinning._PINNED = collections.deque(maxlen=0)
    Offloader.keeping = lambda self, x, _: keeping(self, x, torch.nn.Linear(1, 1))
    Offloader.end_iteration = lambda self: self._outstanding.clear()
    trace(link, descriptors, *arguments)


def _own_clock():
    """Give the rank a clock that a busy machine cannot delay. Return a function that spends seconds on it."""
    now, reads = 0.0, itertools.count()

    def spend(seconds):
        nonlocal now
        now += seconds

    _patch(clock, "time", SimpleNamespace(perf_counter=lambda: now + 1e-8 * next(reads)))
    return spend


def _is_on_the_last_replica(launch, spec):
    layout = launch.plan.layout
    return layout.place_of(spec.rank)["data"].rank == layout.data - 1


def _slower_on_the_last_replica(launch, spec):
    """Return a function that spends time on tokens, three times as much on the last replica as on the others."""
    spend, seconds_per_token = _own_clock(), 3 if _is_on_the_last_replica(launch, spec) else 1
    return lambda tokens: spend(seconds_per_token * len(tokens))


def last_replica_at_a_third_of_the_speed(link, launch, spec):
    spend_time_on, forward = _slower_on_the_last_replica(launch, spec), DecoderShard.forward

    def slow_forward(model, batch, *arguments, **options):
        spend_time_on(batch.tokens)
        return forward(model, batch, *arguments, **options)

    _patch(DecoderShard, "forward", slow_forward)
    train(link, launch, spec)


def deals_evenly(link, launch, spec):
    _patch(replica_speeds.SpeedEstimate, "add", lambda *_: None)
    train(link, launch, spec)


def products_of_the_last_replica_are_slow(link, launch, spec):
    """Its column-parallel layers take three times as long as the others'."""
    spend_time_on = _slower_on_the_last_replica(launch, spec)

    def slow_down(rank):
        for layer in rank.engine.model.timed_layers():
            layer.register_forward_pre_hook(lambda _, inputs: spend_time_on(inputs[0]))

    _in_iteration(launch.generation.first_iteration + 1, slow_down)
    train(link, launch, spec)


def products_take_a_fixed_time(link, launch, spec, slower_on_the_last_replica=()):
    """Linear layers and experts take the same time for any number of rows, as small ones do on a GPU.

    On the last replica, the modules of the class `slower_on_the_last_replica` take three times as long.
    """
    spend, slower = _own_clock(), slower_on_the_last_replica if _is_on_the_last_replica(launch, spec) else ()
    seconds = {ColumnLinear: 0.002, RowLinear: 0.1, Experts: 0.5}
    for kind in seconds:
        _before(kind, "forward", lambda module: spend(seconds[type(module)] * (3 if isinstance(module, slower) else 1)))
    train(link, launch, spec)


last_replica_has_popular_experts = functools.partial(products_take_a_fixed_time, slower_on_the_last_replica=Experts)
last_replica_is_a_straggler = functools.partial(products_take_a_fixed_time, slower_on_the_last_replica=ColumnLinear)


def fails_in_3_as_the_attempt_says(link, launch, spec):
    errors = {
        "device": RuntimeError("CUDA error: an uncorrectable ECC error was encountered"),
        "miscomputed": Miscomputed("the replicas disagree", 1, 0),
        "memory": torch.OutOfMemoryError("CUDA out of memory"),
        "diverged": Diverged("the run has diverged", 1),
    }

    def fail(_):
        if launch.generation.attempt == "stuck":
            time.sleep(3600)
        raise errors[launch.generation.attempt]

    if spec.rank == 1:
        _in_iteration(3, fail)
    train(link, launch, spec)


_CONNECTIONS = []


def keeps_a_connection(link, launch, spec):
    """`launch.generation.attempt` is the port of the test's own server."""
    address = "127.0.0.1", int(launch.generation.attempt)
    _in_iteration(1, lambda _: _CONNECTIONS.append(socket.create_connection(address)))
    train(link, launch, spec)


def runs_out_of_memory_above_two_samples(link, launch, spec):
    def fill_the_device(rank):
        if rank.progress.iteration >= 3 and launch.plan.micro_size(rank.progress.iteration + 1) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    if spec.rank == 0:
        _before(Rank, "iterate", fill_the_device)
    train(link, launch, spec)


_COMPILED_GRAPHS = []


def _note_the_graph(graph, _):
    _COMPILED_GRAPHS.append(None)
    return graph


def reports_the_graphs_of_its_process(link, launch, spec):
    """Before each iteration, it sends how many graphs Dynamo has built in this process."""
    compiled = Kernels.compiled
    _patch(Kernels, "compiled", lambda warn: compiled(warn, _note_the_graph))
    _before(Rank, "iterate", lambda _: link.send(len(_COMPILED_GRAPHS)))
    train(link, launch, spec)


def writes_its_first_checkpoint_until_iteration_7(link, launch, spec):
    _patch(policy, "is_due", lambda progress, *_: progress.iteration == 1)
    _before(Saver, "wants_snapshot", lambda it: eventually(lambda: link.replicated.qsize() == it._unreplicated, "copy"))
    reached = []
    _in_iteration(7, reached.append)
    _before(CheckpointWriter, "_write", lambda _: eventually(lambda: reached, "iteration 7"))
    train(link, launch, spec)


def without_room_for_a_sampler(link, launch, spec):
    """Train as if the second rank had no memory for a copy of the model."""
    from packtrain.trainer.evaluation import generating
    from packtrain.trainer.main import train

    if spec.rank == 1:
        generating.free_memory = lambda: 0
    generating.ModelSampler = None  # which no rank may then use
    train(link, launch, spec)
