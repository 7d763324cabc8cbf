"""Plain references for sampling, a sampler that needs no Ray, and reward functions."""

import contextlib
import os
import socket
import stat
import struct
import threading

import pytest
import torch

from packtrain.node.calls import OfferWeights
from packtrain.recipe.inputs import INITIAL_WEIGHTS
from packtrain.sampling.engine import SampledModel
from packtrain.sampling.sampler import ModelSampler, engine_for
from packtrain.sampling.weight_stream import WeightReader

VLLM_PYTHON = os.environ.get("PACKTRAIN_TEST_VLLM_PYTHON")
WITH_VLLM = [
    pytest.mark.soak,
    pytest.mark.skipif(not VLLM_PYTHON, reason="PACKTRAIN_TEST_VLLM_PYTHON names no environment with vLLM"),
]


@torch.no_grad()
def plain_greedy(model, prompt, max_tokens, ends=(256,)):
    """Return the greedy answer to one prompt, from a whole pass for each token and without any cache or padding."""
    answer = []
    while len(answer) < max_tokens and not (answer and answer[-1] in ends):
        answer.append(int(model(torch.tensor([[*prompt, *answer]]), use_cache=False).logits[0, -1].argmax()))
    return answer


def answer_of(rollout):
    return [token for token, is_trained in zip(rollout["input_ids"], rollout["loss_mask"], strict=True) if is_trained]


def largest_gap(rollouts, scores):
    """Return the largest difference between the rollouts' log-probabilities and these, over the answers' tokens."""
    rows = (
        zip(row["logprobs"], each, row["loss_mask"], strict=True) for row, each in zip(rollouts, scores, strict=True)
    )
    return max(abs(ours - theirs) for row in rows for ours, theirs, is_trained in row if is_trained)


def sampler_of(prepared, precision="fp32"):
    recipe = prepared.recipe
    files = prepared.tokenizer_files() | {"tokenizer.json": prepared.data.codec.definition.encode()}
    model = SampledModel(prepared.config, precision, recipe.seed, recipe.data.seq_len, files, recipe.sampler)
    return ModelSampler(model, {INITIAL_WEIGHTS: prepared.weights}, engine_for(model, "cpu"), "cpu")


class LocalSampler(contextlib.ExitStack):
    """Serves a `BareTrainer`'s jobs from a thread of this process, with the real engine and the real weight stream."""

    is_shared = False

    def __init__(self, trainer):
        super().__init__()
        self._requests = requests = trainer._requests
        self.sampler = self.enter_context(contextlib.closing(sampler_of(requests.prepared, requests.precision)))
        self.generate, self.received = self.sampler.generate, []
        thread = threading.Thread(target=self._serve, daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(requests.sampling.retire, self)

    def _serve(self):
        try:
            self._requests.sampling.serve(self)
        except Exception as error:
            self._requests.sampling.fail_the_waiting(error, for_good=True)

    def reader(self):
        requests = self._requests
        answers = requests.ask(OfferWeights()).result()
        offers = [each.value for each in answers]
        return WeightReader(offers, answers[0].iteration, requests.prepared.config.parameters, requests.precision)

    def load(self):
        with self.reader() as reader:
            self.sampler.load(reader.read)
        self.received.append(reader.received)
        return self._requests.iteration


def tcp_bytes():
    """Return the bytes that this process's open TCP connections have sent and received, as the kernel counts them."""
    total = 0
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(int(name)).st_mode):  # `fromfd` would leak its copy of any other file
                with socket.fromfd(int(name), socket.AF_INET, socket.SOCK_STREAM) as copy:
                    facts = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                total += sum(struct.unpack_from("QQ", facts, 120))
    return total


@contextlib.contextmanager
def cut_short(address, count, then):
    """Yield the address of a relay to a rank's weights, which ends with a call of `then` after `count` bytes."""

    def pass_on(source, sink, left):
        with contextlib.suppress(OSError):
            while left and (data := source.recv(min(left, 1 << 16))):
                sink.sendall(data)
                left -= len(data)

    def relay():
        with listener.accept()[0] as sampler, socket.create_connection(address) as rank:
            threading.Thread(target=pass_on, args=(sampler, rank, 1 << 60), daemon=True).start()
            pass_on(rank, sampler, count)
            then()
            with contextlib.suppress(OSError):
                sampler.shutdown(socket.SHUT_RDWR)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        yield listener.getsockname()
