"""How much device time Llama 2 70B loses on a trace of spot nodes, with the real controller and layout chooser.

python -m benchmarks.spot_simulation [TRACE.csv | --seed N] [--draws 3] [--restart-seconds 60 ...]

Each node of the trace stands for one with 8 GPUs, and is lost without notice. No GPU runs: an iteration takes what the
speed model predicts, and every other time is an assumption that `--help` lists and an option changes. Snapshots
are taken not to slow the iterations beside them, and the nodes have no labels for zones or racks.
"""

import argparse
import dataclasses
import functools
import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass, field

from benchmarks.spot_cluster import CUT_SHORT, GPUS_ON_A_NODE, KEPT, REPEATED, USES, SpotCluster
from benchmarks.spot_traces import changes, read_trace, seeded_trace
from packtrain import Recipe
from packtrain.checkpoint.state import state_bytes
from packtrain.elastic.copies import MOST_PARTNERS
from packtrain.elastic.state import ControllerSettings
from packtrain.layout.choosing import Devices, LayoutChooser, Lessons
from packtrain.layout.gpus import named_gpu
from packtrain.model.trained import trained_config
from packtrain.recipe.running import ENDLESS

MOST_DEVICES = 256
WHOLE_REPLICAS = {
    "parallel": {"tensor": 8, "pipeline": 4, "data": [1, 8], "zero": 1, "sequence": True},
    "memory": {"recompute": "selective"},
}
ANY_LAYOUT = {"parallel": {"devices": [32, MOST_DEVICES]}}


def _assumed(default, meaning):
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class Assumptions:
    gpu: str = _assumed("H100", "the kind of GPU")
    slowdown: float = _assumed(1.0, "an iteration's time over the speed model's prediction")
    host_memory_gb: float = _assumed(2000.0, "a node's free memory, which decides the number of copies")
    offloading_seconds: float = _assumed(0.5, "for a snapshot to get from the GPUs to their node's memory")
    copy_gb_per_s: float = _assumed(5.0, "at which a node sends a snapshot to another, or reads one at a start")
    node_storage_gb_per_s: float = _assumed(1.0, "at which a node writes or reads a checkpoint")
    storage_gb_per_s: float = _assumed(20.0, "the limit on that for all nodes together")
    checkpoint_delay_seconds: float = _assumed(1.0, "that writing a checkpoint takes from the training")
    checkpoint_every: int = _assumed(500, "the recipe's checkpoint.every")
    noticing_seconds: float = _assumed(15.0, "until the driver knows that a node is gone")
    restart_seconds: float = _assumed(60.0, "for all ranks to start in new processes, without reading their state")
    reforming_seconds: float = _assumed(20.0, "the same for ranks that keep their processes")
    compiling_seconds: float = _assumed(30.0, "more, the first time that the layers have other shapes")
    ready_seconds: float = _assumed(120.0, "for a new node to get its packages, tokens and agent")
    warm_up_seconds: float = _assumed(30.0, "more, for its processes to warm up, where processes are kept")


@dataclass(frozen=True)
class Policy:
    layout_keys: dict
    restarts: bool = False  # whether each change starts all ranks anew
    saves_plainly: bool = False  # with the next node as the one partner, two buffers, and no snapshot at a start
    checkpoint_interval: float | str = "auto"


EARLIER = "whole replicas, restarts, one partner, and checkpoints by iterations only"
RESTARTS = "whole replicas and restarts, with more copies and timed checkpoints"
DEVICES = "parallel.devices, kept processes, more copies and timed checkpoints"
POLICIES = {
    EARLIER: Policy(WHOLE_REPLICAS, restarts=True, saves_plainly=True, checkpoint_interval=0),
    RESTARTS: Policy(WHOLE_REPLICAS, restarts=True),
    DEVICES: Policy(ANY_LAYOUT),
}


@functools.cache
def _chooser(has_whole_replicas):
    """Return the recipe `llama2-70b-elastic` with one of the two sets of layout keys, its config and its chooser."""
    shipped = Recipe.load("llama2-70b-elastic")
    recipe = Recipe(
        model={"preset": shipped.model.preset, "tokenizer": "bytes"},
        data={"sources": [{"path": "builtin:python-docs"}], "seq_len": shipped.data.seq_len},
        batch={"global_size": shipped.batch.global_size},
        train={"iterations": 10**6},
        **(WHOLE_REPLICAS if has_whole_replicas else ANY_LAYOUT),
    )
    config = trained_config(recipe)
    return recipe, config, LayoutChooser(recipe, config)


def usual_iteration(assumed):
    """Return an iteration's seconds in whole replicas on all 256 GPUs."""
    gpu = named_gpu(assumed.gpu)
    devices = Devices((GPUS_ON_A_NODE,) * (MOST_DEVICES // GPUS_ON_A_NODE), int(gpu.memory * 2**30), gpu=gpu)
    return assumed.slowdown * _chooser(True)[2].choose(devices, Lessons()).seconds


def simulate(trace, policy, assumed, seed=0):
    """Return the cluster after it has played the trace. `seed` decides which nodes become each other's partners."""
    recipe, config, chooser = _chooser(policy.layout_keys == WHOLE_REPLICAS)
    parallel = recipe.parallel
    settings = ControllerSettings(
        group_size=parallel.tensor,
        stages=parallel.pipeline,
        fewest_replicas=parallel.replicas[0],
        iterations=ENDLESS,
        state_bytes=state_bytes(config.parameters),
        driver_node="head",
        global_size=recipe.batch.global_size,
        chooser_for=lambda _: chooser,
        device="cuda",
        chooses_its_layout=parallel.devices is not None,
        checkpoint_interval=policy.checkpoint_interval,
        most_partners=1 if policy.saves_plainly else MOST_PARTNERS,
        autoscaled=True,
    )
    # A chosen layout must not hide idle devices by using them badly. Whole replicas are never charged for their speed.
    usual = usual_iteration(assumed) * MOST_DEVICES if parallel.devices else math.inf
    return SpotCluster(trace, policy, assumed, settings, parallel.replicas, usual, seed).run()


def rented_device_seconds(trace):
    nodes = itertools.accumulate(1 if event.kind == "add" else -1 for event in trace)
    spans = (later.seconds - event.seconds for event, later in itertools.pairwise(trace))
    return GPUS_ON_A_NODE * sum(count * seconds for count, seconds in zip(nodes, spans, strict=False))


def _with_drawn_moments(trace, seed):
    """Delay each change by up to 30 s.

    A trace has whole minutes, but what a loss costs depends on the moment within an iteration.
    """
    draw = random.Random(seed)
    moments = sorted({event.seconds for event in trace} - {0})
    delays = {at: draw.uniform(0, min(later - at, 30)) for at, later in itertools.pairwise(moments)}
    return [event._replace(seconds=event.seconds + delays.get(event.seconds, 0)) for event in trace]


def measure(trace, policy, assumed, draws):
    """Return the mean share of the device time for each use, and the mean counts."""
    shares = Counter()
    counts = Counter()
    for seed in range(draws):
        drawn = _with_drawn_moments(trace, seed)
        cluster = simulate(drawn, policy, assumed, seed)
        shares.update({use: cluster.device_seconds[use] / rented_device_seconds(drawn) / draws for use in USES})
        counts.update({name: count / draws for name, count in {KEPT: cluster.iteration, **cluster.counts}.items()})
    return shares, counts


def report(trace, assumed, draws):
    state = state_bytes(_chooser(True)[1].parameters) / 1e9
    print(f"{len(changes(trace))} changes in {trace[-1].seconds / 3600:.1f} hours; means of {draws} draws")
    print(", ".join(f"{name} {value}" for name, value in dataclasses.asdict(assumed).items()))
    print(f"the state has {state:.0f} GB, and an iteration takes {usual_iteration(assumed):.1f} s on 256 GPUs")
    results = {}
    for name, policy in POLICIES.items():
        shares, counts = results[name] = measure(trace, policy, assumed, draws)
        print(f"\n{name}\n  " + ", ".join(f"{what}: {count:.1f}" for what, count in counts.items()))
        for use in USES:
            print(f"  {shares[use]:7.2%}  {use}")
    shares = {name: each for name, (each, _) in results.items()}
    ours, earlier = shares[DEVICES], shares[EARLIER]
    print(f"\nrepeated work: {ours[REPEATED]:.2%}, against {earlier[REPEATED]:.2%} with the first policy")
    both = [each[REPEATED] + each[CUT_SHORT] for each in (ours, earlier)]
    print(f"with the iterations that a fault cuts short: {both[0]:.2%}, against {both[1]:.2%}")
    lost = {name: 1 - each[KEPT] for name, each in shares.items()}
    ratios = (f"{lost[DEVICES] / lost[name]:.2f}x of {lost[name]:.1%}" for name in (EARLIER, RESTARTS))
    print(
        "lost device time: {:.1%}, which is {} with the first policy and {} with the second".format(
            lost[DEVICES], *ratios
        )
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", nargs="?", help="a trace's file; without it, one like the p3 trace is made")
    parser.add_argument("--seed", type=int, default=0, help="of the trace that is made")
    parser.add_argument("--hours", type=float, default=11.4, help="of the trace that is made")
    parser.add_argument("--draws", type=int, default=3, help="of who copies for whom, and of the changes' moments")
    for each in dataclasses.fields(Assumptions):
        meaning = f"{each.metadata['help']} (default {each.default})"
        parser.add_argument(f"--{each.name.replace('_', '-')}", type=each.type, default=each.default, help=meaning)
    options = parser.parse_args(arguments)
    try:
        trace = read_trace(options.trace) if options.trace else seeded_trace(options.seed, options.hours)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    assumed = Assumptions(**{each.name: getattr(options, each.name) for each in dataclasses.fields(Assumptions)})
    report(trace, assumed, options.draws)


if __name__ == "__main__":
    main()
