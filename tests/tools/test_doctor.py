import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtrain.tools.doctor.diagnosis import diagnose
from packtrain.tools.doctor.examination import neighbours

SOUND = {
    "device": "cuda", "python": "3.11.7", "packages": {"torch": "2.13.0"}, "cuda": "13.0", "blas": "mkl", "limits": {},
    "cpu_has": "AVX512", "cpu_capability": "AVX512", "cpu_mhz": 2500, "core_flops": 1e11, "cores": 48,
    "allowed_threads": 96, "ray_cpus": 96, "stated_threads": None, "shared_memory": 2**36, "failures": {},
    "gpus": [{"name": "NVIDIA A100-SXM4-80GB", "capability": [8, 0]}] * 4, "gpu_links": "NVLink",
    "gpu_flops": [2.6e14] * 4, "matmul_flops": 2.6e14, "all_reduce_inside": 2e11, "all_reduce_across": 2e10,
    "nvidia_cards": 4, "storage": {"/cache": {"free": 2**40, "write": 1e9}},
}  # fmt: skip
CPU = {"device": "cpu", "gpus": [], "nvidia_cards": 0}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"packages": {"torch": "2.14.1"}}, "its torch is 2.14.1, and 2.13.0 on 2 of the 3 nodes"),
        ({"gpu_links": "PCIe"}, "joined by PCIe, not NVLink"),
        ({"gpu_flops": [2.6e14, 2.6e14, 1.9e14, 2.6e14]}, "GPU 2 multiplies at only 190 TFLOP/s"),
        ({"all_reduce_across": 1e9}, "with other nodes at 1 GB/s, and the others at 20"),
        ({"limits": {"NCCL_P2P_DISABLE": "1"}}, "unset NCCL_P2P_DISABLE"),
        ({"transport_across": "NCCL NET/Socket on eth0"}, "reaches other nodes over TCP (NCCL NET/Socket on eth0)"),
        ({"gpus": [{"name": "NVIDIA H100", "capability": [9, 0]}] * 4}, "build FlashAttention-3"),
        ({"shared_memory": 64 << 20}, "--shm-size"),
        ({"storage": {"/runs": {"error": "is not the folder that the command sees"}}}, "mount it on every node"),
        (CPU | {"nvidia_cards": 4, "cuda": None}, "install a CUDA build"),
        (CPU | {"cpu_capability": "AVX2"}, "torch uses AVX2 vector instructions but the CPU has AVX512"),
        (CPU | {"core_flops": 9e9}, "a core multiplies at 9 GFLOP/s"),
        (CPU | {"allowed_threads": 4}, "--num-cpus=4"),
        (CPU | {"stated_threads": 1}, "OMP_NUM_THREADS=1 leaves some of 48 cores idle"),
        ({"error": "No module named 'deepspeed'"}, "deepspeed"),
    ],
)
def test_the_odd_node_is_named_with_its_fix(change, words):
    found = diagnose({"a": SOUND, "odd": SOUND | change, "c": SOUND})
    assert {each.node for each in found} == {"odd"}
    assert words in " ".join(f"{each.problem}; {each.fix}" for each in found)


def test_a_head_without_gpus_is_not_odd():
    assert diagnose({"head": SOUND | CPU | {"matmul_flops": 1e11}, "a": SOUND, "b": SOUND}) == []


@given(st.integers(0, 40))
def test_each_node_meets_both_neighbours_and_one_at_a_time(count):
    rounds = neighbours(list(range(count)))
    met = [[node for pair in pairs for node in pair] for pairs in rounds]
    assert all(len(set(nodes)) == len(nodes) for nodes in met)
    assert sorted(node for nodes in met for node in nodes) == sorted(list(range(count)) * min(count - 1, 2))
