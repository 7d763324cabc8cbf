"""Compile every fused kernel for one kind of GPU, on a CUDA build of torch and a machine that has none.

    python -m benchmarks.gpu_rehearsal.compiling 90

That includes FlexAttention with a soft cap, and the grouped products. A layer and the loss run on fake tensors,
through the real `Kernels.compiled`. torch and Triton are told of a card that is not there, Inductor writes its kernels,
and Triton and ptxas build them. Only their loading is left out.
"""

import collections
import contextlib
import itertools
import json
import os
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

_Shape = collections.namedtuple("_Shape", "size stride dtype")
_LEAST_SHARED_MEMORY = 99 << 10  # for a block, on an L4 or an RTX card
PROCESSORS = {80: 108, 90: 132, 100: 148}  # of an A100, an H100 and a B200


def pretend_a_card(architecture):
    import torch
    import triton
    from torch._dynamo.device_interface import CudaInterface
    from triton.backends.compiler import GPUTarget

    major, minor = divmod(architecture, 10)
    card = SimpleNamespace(
        name=f"sm_{architecture}",
        gcnArchName="",
        major=major,
        minor=minor,
        multi_processor_count=PROCESSORS[architecture],
        regs_per_multiprocessor=1 << 16,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
        total_memory=80 << 30,
        L2_cache_size=40 << 20,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=160 << 10,
        shared_memory_per_multiprocessor=164 << 10,
    )
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": card,
        "get_device_capability": (major, minor),
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
        **dict.fromkeys(("_lazy_init", "set_device", "set_rng_state", "synchronize")),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        for attribute in (name, name.lstrip("_")):
            if hasattr(CudaInterface, attribute):
                setattr(CudaInterface, attribute, staticmethod(getattr(torch.cuda, name)))
    mock.patch("torch._subclasses.fake_tensor.init_gpu_context").start()
    torch._C._ensureCUDADeviceGuardSet()  # a guard that needs no driver, as fake tensors use where there is no GPU
    torch.accelerator.is_available = lambda: False  # or Dynamo asks the driver for its streams
    # Inductor traces these patterns on the device. They are for attention, products and random numbers, and so match
    # nothing in element-wise kernels.
    mock.patch("torch._inductor.fx_passes.joint_graph.lazy_init").start()
    # This pass computes a graph's constants on the device, such as the zero in `logsumexp`.
    mock.patch("torch._inductor.fx_passes.joint_graph.constant_fold_uniform_value").start()
    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", architecture, 32), get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)
    mock.patch("triton.backends.nvidia.driver.CudaUtils").start()  # it would link against the driver


def compile_for_the_card(graph, inputs):
    """Inductor's whole compilation, for a graph of CPU tensors that move to the GPU once autograd is done with them.

    Autograd asks the driver for a CUDA tensor's stream, so it cannot trace a backward pass on the card itself.
    """
    import torch
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._subclasses import FakeTensor
    from torch.utils._pytree import tree_leaves

    card = torch.device("cuda", 0)

    def moved(graph, inputs, **options):
        nodes = [
            node for each in graph.modules() if isinstance(each, torch.fx.GraphModule) for node in each.graph.nodes
        ]
        for node in nodes:
            if "device" in node.kwargs:
                node.update_kwarg("device", card)
        for tensor in tree_leaves([inputs, *(node.meta.get("val") for node in nodes)]):
            if isinstance(tensor, FakeTensor):
                tensor.fake_device = card
        for each in graph.modules():
            each.recompile()
        return compile_fx_inner(graph, inputs, **options)

    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        return compile_fx(graph, inputs, inner_compile=moved)


def compile_all(architecture):
    """By each kernel's name, the number of binaries that were built for it."""
    import torch
    import triton
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from torch._subclasses import FakeTensorMode

    from packtrain_models.layers.fusing import FusedKernel
    from packtrain_models.layers.kernels import Kernels

    pretend_a_card(architecture)
    binaries, build = [], triton.compile

    def counted(*arguments, **options):
        kernel = build(*arguments, **options)
        assert kernel.metadata.target.arch == architecture and kernel.asm["cubin"]
        binaries.append(kernel)
        return kernel

    def backend(graph, inputs):
        compile_for_the_card(graph, inputs)
        return lambda *_: [None] * len(next(iter(graph.graph.find_nodes(op="output"))).args[0])

    def fail(cause):
        raise RuntimeError(f"a kernel could not be compiled: {cause}")

    built = {}
    with contextlib.ExitStack() as stack:
        for name in ("triton.compile", "triton.compiler.compile"):
            stack.enter_context(mock.patch(name, counted))
        stack.enter_context(
            mock.patch.object(CachingAutotuner, "precompile", lambda self, *_, **__: self._precompile_worker())
        )
        # The compiled kernels cannot run here, so neither can the check of their first call.
        stack.enter_context(
            mock.patch.object(FusedKernel, "_run_and_check", lambda self, given, _: self._run_compiled(given))
        )
        kernels, mode = Kernels.compiled(fail, backend), FakeTensorMode()
        for kernel, arguments in _calls():
            with mode:
                tensors = [
                    torch.empty_strided(*each[:2], dtype=each[2]) if isinstance(each, _Shape) else each
                    for each in arguments
                ]
            before = len(binaries)
            kernels.run(kernel, *tensors)
            name = kernel.function.__name__.strip("_")
            built[name] = built.get(name, 0) + len(binaries) - before
        for name, compile_one in (("flex", _compile_flex), ("grouped_products", _compile_grouped_products)):
            before = len(binaries)
            compile_one(mode)
            built[name] = len(binaries) - before
    assert max(each.metadata.shared for each in binaries[before:]) <= _LEAST_SHARED_MEMORY
    return built


def _compile_flex(mode):
    """Both passes at Gemma 2's head sizes. Other lengths must not be compiled again."""
    import torch

    from packtrain_models.devices.cuda import capped_attention

    graphs = []

    class Compiled(Exception):
        pass

    def backend(graph, inputs):
        graphs.append(compile_for_the_card(graph, inputs))
        return mock.Mock(side_effect=Compiled)

    compiled = torch.compile(capped_attention.flex, fullgraph=True, dynamic=False, backend=backend)
    forms = list(itertools.product(((8, 4, 256), (32, 16, 128)), (False, True)))
    with mock.patch("torch.nn.attention.flex_attention._validate_device", lambda *_: None):  # a CPU has no backward
        for ((heads, kv_heads, size), has_gradients), (queries, keys) in itertools.product(
            forms, ((509, 509), (4096, 4096), (1000, 9001), (257, 257))
        ):
            seen = capped_attention.keys_seen(queries, keys, None, None, torch.zeros(1))
            on_the_host = seen, *capped_attention.block_lists(seen, keys)
            with mode:
                seen, *lists = (torch.empty(each.shape, dtype=each.dtype) for each in on_the_host)
                qkv = [
                    torch.empty(*shape, size, dtype=torch.bfloat16, requires_grad=has_gradients)
                    for shape in ((queries, heads), (keys, kv_heads), (keys, kv_heads))
                ]
            capped_attention.mark_the_lengths(*qkv, seen, lists)
            with contextlib.suppress(Compiled), torch.set_grad_enabled(has_gradients):
                compiled(*qkv, seen, tuple(lists), size**-0.5, 50.0)
    assert len(graphs) == len(forms), f"FlexAttention was compiled {len(graphs)} times for {len(forms)} forms"


def _compile_grouped_products(mode):
    """At Qwen3-30B-A3B's widths and at a LoRA rank of 1, with the rows in order and gathered."""
    import torch
    import triton

    from packtrain_models.devices.cuda import grouped_kernels

    def compile_only(kernel, grid):
        return lambda *arguments, **options: kernel.warmup(*arguments, grid=grid, **options)

    sizes = itertools.product((torch.bfloat16, torch.float16), ((1536, 2048), (1, 2048), (2048, 1)), (False, True))
    with (
        mock.patch.object(triton.runtime.JITFunction, "__getitem__", compile_only),
        mock.patch.object(triton.runtime.driver.active, "get_current_stream"),
    ):
        for dtype, (outputs, inputs), gathers in sizes:
            x, grad, matrices = (
                torch.empty(shape, dtype=dtype) for shape in ((64, inputs), (64, outputs), (3, outputs, inputs))
            )
            index, ends = torch.arange(64) if gathers else None, torch.zeros(3, dtype=torch.int32)
            grouped_kernels.multiply(x, index, matrices.mT, ends, grad)
            grouped_kernels.multiply(grad, index, matrices, ends, x)
            grouped_kernels.add_product_(matrices.float(), grad, None, x, index, ends, 1.0, False)
            grouped_kernels.add_product_(matrices.float(), grad, index, x, None, ends, 1.0, False)


def _calls():
    """Each kind of call that Qwen3, Gemma 3 and Phi-4 make at Llama 3 8B's widths, with chatml's two tokens, and
    that Qwen3-30B-A3B, gpt-oss, Gemma 2 and Nemotron-H's experts make. Qwen3 also has the other objectives."""
    import torch
    from torch._subclasses import FakeTensorMode

    from packtrain.tools.plan.trace.observer import Observer
    from packtrain_models.batch_builder import build_batch
    from packtrain_models.devices.fast_paths import FastPath
    from packtrain_models.families.presets import PRESETS
    from packtrain_models.from_transformers.examination import examined
    from packtrain_models.layers.execution import Execution
    from packtrain_models.layers.kernels import Kernels
    from packtrain_models.registry import build_model, read_config
    from tests.support.objectives import OBJECTIVES, with_fields
    from tests.support.other_models import SMALL

    calls = {}

    def recorded(kernel):
        def run(*arguments):
            kinds = (
                _Shape(each.shape, each.stride(), each.dtype) if torch.is_tensor(each) else each for each in arguments
            )
            calls[kernel, tuple(kinds)] = None
            return kernel.function(*arguments)

        return run

    shape = PRESETS["llama3-8b"] | {"head_dim": 128, "num_hidden_layers": 1, "vocab_size": 128258}
    configs = [read_config(shape | {"model_type": family}) for family in ("qwen3", "gemma3_text")]
    configs.append(read_config(shape | {"model_type": "phi3", "partial_rotary_factor": 0.75}))
    configs.append(read_config(PRESETS["qwen3-30b-a3b"] | {"num_hidden_layers": 1}))
    # These have activations and norms that are Transformers' own code.
    tiny = (
        SMALL["gpt_oss"],
        SMALL["granite"] | {"model_type": "gemma2"},
        SMALL["nemotron_h"] | {"layers_block_type": ["moe"]},
    )
    configs += [examined(read_config(each)) for each in tiny]
    positions = torch.arange(4096)[None]
    batch = with_fields(build_batch(positions, positions, positions))
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        Observer(torch.device("meta")),
        torch.device("meta"),
        mock.patch("packtrain_models.devices.cuda.operations.attend", lambda q, k, v, *_: q + (k + v).sum()),
    ):
        for config, dtype in itertools.product(configs, (torch.bfloat16, torch.float16)):
            model = build_model(
                config,
                Execution(kernels=Kernels(recorded), dtype=dtype, fast_paths=frozenset({FastPath.TORCH_GROUPED})),
            )
            empty = batch.map(lambda x: torch.empty(x.shape, dtype=x.dtype))
            model(empty).backward()
            for objective in OBJECTIVES if config is configs[0] else ():
                model(empty, score=lambda outputs, own=objective: own(outputs).total.sum()).backward()
    return list(calls)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # so that nothing counts as built that was only found
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache, TORCHINDUCTOR_COMPILE_THREADS="1")
        counts = compile_all(int(sys.argv[1]))
    print(json.dumps(counts))
    sys.exit(0 if all(counts.values()) else "a kernel gave no binary")
