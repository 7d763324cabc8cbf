"""The program that drives vLLM for `vllm_engine.py`. It imports nothing of Packtrain's, which its environment may lack.

Its one argument is a connection. Each message there names a method of `Server`, and gets an outcome and a value back.
"""

from __future__ import annotations

import os
import shutil
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

Listing = list[tuple[str, str, list[int]]]  # each tensor's name, type and shape
_FREE_SHARE = 0.9  # of the memory that a GPU has free at the start, vLLM takes this much


class WeightReceiver:
    """vLLM mixes this class into each of its workers."""

    reload_weights: Any  # the worker's own method

    def receive_packtrain_weights(self, address: str, listing: Listing) -> None:
        import torch

        def tensors() -> Iterator[tuple[str, torch.Tensor]]:
            for name, dtype, shape in listing:
                tensor = torch.empty(shape, dtype=getattr(torch, dtype.removeprefix("torch.")))
                if stream.readinto(tensor.view(-1).view(torch.uint8).numpy().data) != tensor.nbytes:
                    raise EOFError(f"the weights end within {name}")
                yield name, tensor

        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address)
            with connection.makefile("rb") as stream:
                self.reload_weights(weights_iterator=tensors())


class Server:
    def start(self, arguments: dict[str, Any]) -> None:
        import torch
        import vllm

        if "gpu_memory_utilization" not in arguments:  # the run's ranks may be on these GPUs too
            sizes = map(torch.cuda.mem_get_info, range(arguments["tensor_parallel_size"]))
            arguments["gpu_memory_utilization"] = _FREE_SHARE * min(free / total for free, total in sizes)
        self._llm = vllm.LLM(**arguments)
        self._can_sleep = bool(arguments.get("enable_sleep_mode"))
        self._is_asleep = False
        self._adapter: Any = None

    def _awake(self) -> Any:
        if self._is_asleep:
            self._llm.wake_up()
            self._is_asleep = False
        return self._llm

    def sleep(self) -> None:
        if self._can_sleep and not self._is_asleep:
            self._llm.sleep(level=1)
            self._is_asleep = True

    def count_workers(self) -> int:
        return self._llm.llm_engine.vllm_config.parallel_config.world_size

    def load_weights(self, address: str, listing: Listing) -> None:
        self._awake().collective_rpc("receive_packtrain_weights", args=(address, listing))
        self._llm.reset_prefix_cache()

    def load_adapter(self, folder: str) -> None:
        """Take the adapter under a new name and id, so that nothing that vLLM has cached for the last one is used."""
        from vllm.lora.request import LoRARequest

        engine = self._awake().llm_engine
        number = 1
        if self._adapter:
            number += self._adapter.lora_int_id
            engine.remove_lora(self._adapter.lora_int_id)
        self._adapter = LoRARequest(f"update-{number}", number, folder)
        engine.add_lora(self._adapter)

    def generate(self, asked: list[tuple[list[int], dict[str, Any]]]) -> list[tuple[list[int], list[float], bool]]:
        from vllm import SamplingParams

        results = self._awake().generate(
            [{"prompt_token_ids": prompt} for prompt, _ in asked],
            [SamplingParams(**parameters) for _, parameters in asked],
            lora_request=self._adapter,
            use_tqdm=False,
        )
        answers = []
        for answer in (result.outputs[0] for result in results):
            tokens = list(answer.token_ids)
            logprobs = [found[token].logprob for token, found in zip(tokens, answer.logprobs, strict=True)]
            answers.append((tokens, logprobs, answer.finish_reason == "stop"))
        return answers


def _end_with_the_sampler() -> None:
    """Wait for the end of the input, which only the sampler's death brings, and then end all of vLLM's processes."""
    while os.read(0, 1):
        pass
    shutil.rmtree(os.path.dirname(__file__), ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    threading.Thread(target=_end_with_the_sampler, daemon=True).start()
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    server = Server()
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return _end_with_the_sampler()
        try:
            connection.send(("done", getattr(server, method)(*arguments)))
        except Exception as error:
            is_missing = isinstance(error, ModuleNotFoundError) and error.name in ("vllm", "torch")
            connection.send(("missing", str(error)) if is_missing else ("failed", traceback.format_exc()))


if __name__ == "__main__":
    main()
