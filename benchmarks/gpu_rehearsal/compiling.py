"""Compile every fused kernel for one kind of GPU, on a CUDA build of torch and a machine that has none.

    python -m benchmarks.gpu_rehearsal.compiling 90

A layer and the loss run on fake CUDA tensors, through the real `Kernels.compiled`. torch and Triton are told of a card
that is not there, Inductor writes its kernels, and Triton and ptxas build them. Only their loading is left out.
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


def compile_all(architecture):
    """By each kernel's name, the number of binaries that were built for it."""
    import torch
    import triton
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from torch._subclasses import FakeTensorMode

    from packtrain_models.layers.kernels import Kernels

    pretend_a_card(architecture)
    binaries, build = [], triton.compile

    def counted(*arguments, **options):
        kernel = build(*arguments, **options)
        assert kernel.metadata.target.arch == architecture and kernel.asm["cubin"]
        binaries.append(kernel)
        return kernel

    def backend(graph, inputs):
        compile_fx(graph, inputs)
        return lambda *_: [None] * len(next(iter(graph.graph.find_nodes(op="output"))).args[0])

    def fail(cause):
        raise RuntimeError(f"a kernel could not be compiled: {cause}")

    built = {}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("triton.compile", counted))
        stack.enter_context(
            mock.patch.object(CachingAutotuner, "precompile", lambda self, *_, **__: self._precompile_worker())
        )
        kernels, mode = Kernels.compiled(fail, backend), FakeTensorMode()
        for kernel, arguments in _calls():
            with mode:
                tensors = [
                    torch.empty_strided(*each[:2], dtype=each[2], device="cuda") if isinstance(each, _Shape) else each
                    for each in arguments
                ]
            before = len(binaries)
            kernels.run(kernel, *tensors)
            name = kernel.function.__name__.strip("_")
            built[name] = built.get(name, 0) + len(binaries) - before
    return built


def _calls():
    """Each kind of call that Qwen3, Gemma 3 and Phi-4 make at Llama 3 8B's widths, with chatml's two tokens, and
    that Qwen3-30B-A3B makes. Qwen3 also has the other objectives."""
    import torch
    from torch._subclasses import FakeTensorMode

    from packtrain.tools.plan.trace.observer import Observer
    from packtrain_models.batch import TokenBatch
    from packtrain_models.families import read_config
    from packtrain_models.families.presets import PRESETS
    from packtrain_models.layers.execution import Execution
    from packtrain_models.layers.kernels import Kernels
    from tests.support.objectives import OBJECTIVES, with_fields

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
    positions = torch.arange(4096)[None]
    batch = with_fields(TokenBatch.from_rows(positions, positions, positions))
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        Observer(torch.device("meta")),
        torch.device("meta"),
        mock.patch("packtrain_models.devices.cuda.operations.attend", lambda q, k, v, *_: q + (k + v).sum()),
    ):
        for config, dtype in itertools.product(configs, (torch.bfloat16, torch.float16)):
            model = config.build(Execution(kernels=Kernels(recorded), dtype=dtype))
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
