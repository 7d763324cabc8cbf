import gzip
import json

import pytest

from packtrain import InputError
from packtrain.metrics.log import iteration_line
from packtrain.tools.compare import command as tool
from tests.support.made_up import record, run_folder


def megatron_llama(batch, milliseconds, first=20, gpus=8, counted=4096):
    return "".join(
        f" iteration {n:8}/    1000 | consumed samples: {n * batch} | elapsed time per iteration (ms): {ms} | "
        f"average overall token/sec : {batch * counted / ms * 1000:.1f} | average token/sec/GPU : "
        f"{batch * counted / ms * 1000 / gpus:.1f} | learning rate: 6.000E-06 | global batch size: {batch} | "
        "lm loss: 3.1E+00 |\n"
        for n, ms in enumerate(milliseconds, first)
    )


def megatron_lm(milliseconds, arguments=()):
    lines = [f"[default7]:  {name} {'.' * (45 - len(name))} {value}" for name, value in dict(arguments).items()]
    for n, ms in enumerate(milliseconds, 1):
        lines += [
            f"7: [default7]: [2026-03-01 10:00:{n:02}] iteration {10 * n:8}/     500 | consumed samples: {320 * n} | "
            f"elapsed time per iteration (ms): {ms} | throughput per GPU (TFLOP/s/GPU): {4e5 / ms:.1f} | "
            "global batch size:    32 | lm loss: 6.5E+00 |",
            " validation loss at iteration 10 | lm loss value: 6.1E+00 |\nNCCL INFO iteration 3/ 4 done",
        ]
    return "\n".join(lines)


# Llama 2 7B on 8 A800s, from a public Megatron-LLaMA issue.
TP4, DP8 = megatron_llama(64, [5245.2, 5240.6, 5223.7]), megatron_llama(256, [15088.2, 15052.3, 15057.8])


@pytest.fixture
def compare(tmp_path):
    def compare(*logs, model=None, gpu=None, devices=(), seq_len=()):
        paths = [tmp_path / name for name in "abc"[: len(logs)]]
        for path, log in zip(paths, logs, strict=True):
            path.write_bytes(log if isinstance(log, bytes) else log.encode())
        return tool.compare(list(map(str, paths)), model, gpu, devices, seq_len)

    return compare


def test_a_shorter_iteration_is_put_down_to_its_smaller_batch(compare):
    result = compare(TP4, DP8)
    assert [(run["devices"], run["tokens_per_sample"], run["iterations_used"]) for run in result["runs"]] == [
        (8, 4096, 3)
    ] * 2
    assert result["explanation"][0].startswith("b is 1.39x faster for each GPU than a")
    assert result["explanation"][1].endswith("only because its global batch is 64 against 256.")
    assert [run["seconds_for_same_tokens"] for run in result["runs"]] == pytest.approx([4 * 5.2406, 15.0578])


def test_a_figure_beyond_the_card_is_flagged_until_the_real_length_is_given(compare):
    result = compare(TP4, DP8, model="llama2-7b", gpu="A800")
    flops = 6 * (32 * (4 * 4096**2 + 3 * 4096 * 11008) + 32000 * 4096 + 32 * 4096 * 4096)
    assert result["runs"][1]["mfu"] == pytest.approx(8704.6 * flops / 312e12, rel=1e-4)
    assert [run["possible"] for run in result["runs"]] == [True, False]
    assert (
        "b: about 8,700 tokens/s for each GPU would need 373 TFLOP/s, more than the A800's 312" in result["warnings"][1]
    )
    assert "maximum positions" in result["warnings"][1]
    mended = compare(TP4, DP8, model="llama2-7b", gpu="A800", seq_len=[2048])
    assert (mended["runs"][1]["possible"], mended["runs"][1]["relative"]) == (True, pytest.approx(1.392, abs=1e-3))
    assert all("2.00x the ones here" in warning for warning in mended["warnings"])


def test_megatron_lms_arguments_give_the_devices_the_length_and_the_layout(compare):
    common = {"world_size": 16, "seq_length": 8192}
    slow = megatron_lm([9000, 1200, 1210, 1190], common | {"tensor_model_parallel_size": 8})
    result = compare(slow, megatron_lm([7000, 1000, 1001, 999], common | {"tensor_model_parallel_size": 2}), gpu="H100")
    assert [(run["tokens_per_s_per_device"], run["iterations_dropped"]) for run in result["runs"]] == [
        (pytest.approx(32 * 8192 / 16 / seconds), 1) for seconds in (1.2, 1.0)
    ]
    assert result["runs"][1]["mfu"] == pytest.approx(400 / 989, rel=1e-3)
    assert result["differences"]["recipe"] == {"parallel.tensor": [8, 2]}
    assert "a has parallel.tensor 8 against 2: tensor parallelism" in result["explanation"][1]


def test_what_a_log_does_not_say_is_asked_for(compare):
    bare = megatron_lm([1000] * 4)
    with pytest.raises(InputError, match=r"/b does not say how many devices .* add --devices and --seq-len"):
        compare(TP4, bare)
    result = compare(bare, bare, devices=[8, 16], seq_len=[2048])
    assert (result["runs"][1]["relative"], "trains 1.00x as fast" in result["explanation"][1]) == (0.5, True)
    for logs, options, message in [
        ((TP4, "hello\n"), {}, "/b has no line such as"),
        ((TP4,), {}, "two or more"),
        ((TP4, DP8), {"gpu": "Z9"}, "--gpu Z9 is unknown"),
        ((TP4, DP8), {"devices": [1, 2, 3]}, "3 times for 2 logs"),
    ]:
        with pytest.raises(InputError, match=message):
            compare(*logs, **options)


def test_a_gap_within_the_scatter_is_called_noise(compare):
    result = compare(megatron_llama(64, [1000, 1100, 900, 1050, 950]), megatron_llama(64, [1040, 1140, 940, 1090, 990]))
    assert (len(result["explanation"]), "within the noise" in result["explanation"][0]) == (1, True)


@pytest.mark.parametrize(
    "saved",
    [
        DP8.encode("utf-16"),
        DP8.replace("\n", "\r\n").encode("utf-8-sig"),
        gzip.compress(DP8.encode()),
        DP8.replace("\n", "") + DP8[:90],
        b"\xff\x80 binary\n" + "".join(f"\x1b[36m(pid=1)\x1b[0m {line}\n" * 2 for line in DP8.splitlines()).encode(),
    ],
    ids=["utf-16", "windows", "gzip", "run together and cut", "coloured twice"],
)
def test_a_log_as_people_save_it_reads_like_a_clean_one(compare, saved):
    assert compare(TP4, saved) == compare(TP4, DP8)


def test_a_run_and_its_own_log_agree(tmp_path):
    records = [record(n, compute=900 if n < 3 else 96) for n in range(1, 9)]
    (tmp_path / "log").write_text("\n".join(iteration_line(each, 8) for each in records))
    result = tool.compare([run_folder(tmp_path / "run", records), str(tmp_path / "log")], None, None, (), ())
    assert [(run["tokens_per_s_per_device"], run["iterations_dropped"]) for run in result["runs"]] == [(5120, 2)] * 2


@pytest.mark.parametrize(
    ("figures", "changes", "cause"),
    [
        ({"compute": 300, "matmul_ms": 30}, {"threads": 1, "stated_threads": 1}, "1 thread each against 4"),
        ({"compute": 200, "matmul_ms": 20}, {}, "busy with something else"),
        ({"communication": 60}, {"overrides": ["parallel.zero=2"]}, "100% of the gap lies in waiting for other ranks"),
        ({"saving": 50}, {"overrides": ["checkpoint.every=1"]}, "checkpoint.every 1 against 50"),
    ],
)  # fmt: skip
def test_the_cause_of_a_slower_run_is_named(tmp_path, figures, changes, cause):
    usual = run_folder(tmp_path / "usual", [record(n) for n in range(1, 9)])
    slow = run_folder(tmp_path / "slow", [record(n, **figures) for n in range(1, 9)], **changes)
    result = json.loads(json.dumps(tool.compare([slow, usual], None, None, (), ()), allow_nan=False))
    assert result["explanation"][0].startswith("usual is ")
    assert cause in " ".join(result["explanation"][1:])
