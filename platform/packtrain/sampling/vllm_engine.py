"""Sampling with vLLM, which runs in a process of its own so that it may have its own environment."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Collection, Mapping, Sequence
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from packtrain.checkpoint.export import DTYPES, export_unties_embeddings
from packtrain.checkpoint.model_folder import tensors_on_disk, write_description
from packtrain.errors import InputError
from packtrain.node.host import free_memory
from packtrain.sampling.engine import LoraPair, SampledModel
from packtrain.sampling.jobs import Answer, Job
from packtrain.sampling.memory import cache_bytes_for_a_token
from packtrain_models.adapters import kind_of, pair_names
from packtrain_models.boxes import Box
from packtrain_models.files.hf_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PEFT_PREFIX
from packtrain_models.stored.tensors import ReadRows, as_bytes, torch_type

_MODULE = "packtrain_vllm"  # what `vllm_process.py` is called in vLLM's processes
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the limits that vLLM accepts
_CONNECTING_SECONDS = 120.0
_HOST_CACHE_SEQUENCES = 64  # that the KV cache on a CPU has room for, if the memory allows


class VllmEngine:
    name = "vLLM"

    def __init__(self, model: SampledModel, device: str, keeps_apart: Collection[str]) -> None:
        config = model.config
        rank = max((config.parameters[pair_names(config, each)[0]].shape[0] for each in keeps_apart), default=0)
        self.keeps_apart: Collection[str] = dict.fromkeys(keeps_apart if rank <= _LORA_RANKS[-1] else ())
        self._model = model
        # On a CPU, vLLM keeps a packed copy of a tied output layer, which a reload of the embeddings leaves as it was.
        self._is_untied = export_unties_embeddings(config) or (device == "cpu" and config.tie_word_embeddings)
        self._cleanup = contextlib.ExitStack()
        self._folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="packtrain-vllm-")))
        try:
            self._start_the_process(device)
            self._call("start", self._arguments(device, rank))
        except BaseException:
            self.close()
            raise

    def _start_the_process(self, device: str) -> None:
        settings = self._model.settings
        script = shutil.copy(Path(__file__).with_name("vllm_process.py"), self._folder / f"{_MODULE}.py")
        defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_LOGGING_LEVEL": "WARNING"}
        if device == "cpu":  # vLLM would pin its threads to cores that the node's ranks use too
            defaults |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        inherited = [] if settings.python else os.environ.get("PYTHONPATH", "").split(os.pathsep)
        environment = defaults | dict(os.environ)
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(self._folder), *inherited]))
        environment["OMP_NUM_THREADS"] = str(torch.get_num_threads())
        self._connection, theirs = Pipe()
        self._cleanup.callback(self._connection.close)
        with theirs:
            command = [os.path.expanduser(settings.python or sys.executable), str(script), str(theirs.fileno())]
            try:
                self._process = subprocess.Popen(
                    command, env=environment, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], process_group=0
                )
            except OSError as error:
                raise InputError(
                    f"sampler.python {settings.python} cannot be started on {socket.gethostname()} ({error.strerror}); "
                    "name the python of an environment that has vLLM, at a path that every node has"
                ) from None
        self._cleanup.enter_context(self._process)
        self._cleanup.callback(self._kill)

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _arguments(self, device: str, lora_rank: int) -> dict[str, Any]:
        """Write a model folder without weights, and return the arguments of `vllm.LLM` for it."""
        model = self._model
        settings = model.settings
        described = model.described
        longest = max(model.longest, described.get("max_position_embeddings", 0))
        (folder := self._folder / "model").mkdir()
        described |= {} if model.config.architecture.short_length else {"max_position_embeddings": longest}
        write_description(described, self._is_untied, model.tokenizer_files, folder, model.precision)
        arguments: dict[str, Any] = {
            "model": str(folder),
            "load_format": "dummy",
            "dtype": DTYPES[model.precision][1],
            "max_model_len": model.longest,
            "generation_config": "vllm",
            "logprobs_mode": "processed_logprobs",
            "worker_extension_cls": f"{_MODULE}.WeightReceiver",
        }
        if self.keeps_apart:
            arguments |= {"enable_lora": True, "max_lora_rank": min(n for n in _LORA_RANKS if n >= lora_rank)}
        if device == "cpu":
            token = cache_bytes_for_a_token(model.config, torch_type(DTYPES[model.precision][0]).itemsize)
            cache = min(_HOST_CACHE_SEQUENCES * token * max(model.longest, 128), free_memory() // 4)
            arguments |= {"enforce_eager": True, "kv_cache_memory_bytes": cache, "gpu_memory_utilization": 0.05}
        else:
            arguments |= {"tensor_parallel_size": settings.tensor, "enable_sleep_mode": True}
            arguments |= {"distributed_executor_backend": "mp"} if settings.tensor > 1 else {}
        return arguments | settings.options

    def _call(self, method: str, *arguments: Any) -> Any:
        self._connection.send((method, arguments))
        return self._result()

    def _result(self) -> Any:
        try:
            outcome, value = self._connection.recv()
        except (EOFError, OSError):
            raise RuntimeError(
                "vLLM's process has ended; the sampler's log in Ray's dashboard has its output"
            ) from None
        if outcome == "missing":
            python = self._model.settings.python or sys.executable
            raise InputError(
                f"sampler.engine is vllm, but {python} on {socket.gethostname()} cannot import it ({value}); install "
                "vLLM there, name another environment's python in sampler.python, or set sampler.engine=transformers"
            )
        if outcome == "failed":
            raise RuntimeError(f"vLLM failed:\n{value[-3000:]}")
        return value

    def load_weights(self, read: ReadRows, changed: Collection[str]) -> None:
        """Stream all tensors, as a checkpoint has them, to each of vLLM's workers."""
        problems: list[Exception] = []

        def read_or_zeros(name: str, box: Box) -> torch.Tensor:
            """Keep the stream whole after a failed read, since vLLM does not survive a reload that is cut short."""
            try:
                return torch.zeros(box.shape) if problems else read(name, box)
            except Exception as error:
                problems.append(error)
                return torch.zeros(box.shape)

        config = self._model.config
        tensors = tensors_on_disk(config, read_or_zeros, self._is_untied, None)
        tensors = {name: each for name, each in tensors.items() if name not in config.added_parameters}
        types = {name: each.dtype or DTYPES[self._model.precision][0] for name, each in tensors.items()}
        listing = [(name, str(torch_type(types[name])), list(each.shape)) for name, each in tensors.items()]
        with socket.socket(socket.AF_UNIX) as listener, contextlib.ExitStack() as streams:
            listener.bind(address := str(self._folder / uuid.uuid4().hex[:8]))
            streams.callback(os.unlink, address)
            listener.listen()
            listener.settimeout(_CONNECTING_SECONDS)
            workers = self._call("count_workers")
            self._connection.send(("load_weights", (address, listing)))
            with contextlib.suppress(BrokenPipeError, ConnectionError, TimeoutError):  # the result says what happened
                accepted = [streams.enter_context(listener.accept()[0]) for _ in range(workers)]
                for name, tensor in tensors.items():
                    for values in tensor.values():
                        content = as_bytes(values, types[name])
                        for stream in accepted:
                            stream.sendall(content)
        self._result()
        if problems:
            raise problems[0]

    def load_adapter(self, pairs: Mapping[str, LoraPair]) -> None:
        """Write the adapter as PEFT would, and have vLLM use it for all later requests."""
        tensors: dict[str, torch.Tensor] = {}
        for module, pair in pairs.items():
            names = pair_names(self._model.config, module)
            tensors |= {PEFT_PREFIX + name: each.contiguous() for name, each in zip(names, pair, strict=True)}
        rank = max(len(pair.down) for pair in pairs.values())
        described = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": [*{*map(kind_of, pairs)}]}
        (folder := self._folder / "adapter").mkdir(exist_ok=True)
        (folder / ADAPTER_WEIGHTS).unlink(missing_ok=True)  # vLLM may still have the last one mapped
        save_file(tensors, folder / ADAPTER_WEIGHTS)
        (folder / ADAPTER_CONFIG).write_text(json.dumps(described))
        self._call("load_adapter", str(folder))

    def generate(self, jobs: Sequence[Job]) -> list[list[Answer]]:
        asked = [(list(job.prompt), _parameters(job, seed)) for job in jobs for seed in job.seeds]
        answers = iter(self._call("generate", asked))
        return [[Answer(*next(answers)) for _ in job.seeds] for job in jobs]

    def sleep(self) -> None:
        self._call("sleep")

    def close(self) -> None:
        self._cleanup.close()


def _parameters(job: Job, seed: int) -> dict[str, Any]:
    """Return the arguments of `vllm.SamplingParams` for one answer."""
    return {
        "max_tokens": job.max_tokens,
        "temperature": job.temperature,
        "seed": seed,
        "logprobs": 0,
        "ignore_eos": True,
        "stop_token_ids": sorted(job.end_tokens),
        "stop": list(job.stop),
        "detokenize": bool(job.stop),
        "skip_special_tokens": False,
    }
