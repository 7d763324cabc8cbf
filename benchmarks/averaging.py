"""The peak memory of `packtrain average` on three models, and on three of ten times the size.

python -m benchmarks.averaging
"""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from packtrain.node.host import peak_resident_memory
from packtrain.tools.average import average
from packtrain_models.families.presets import PRESETS

WIDER = {"hidden_size": 2048, "intermediate_size": 5504, "num_hidden_layers": 8}


def measured(folder, out):
    import torch  # noqa: F401

    before, started = peak_resident_memory(), time.perf_counter()
    average([str(folder)] * 3, out, [1, 2, 3])
    return before, peak_resident_memory(), time.perf_counter() - started


def main():
    from tests.support.reference import make_model

    for shape in (PRESETS["benchmark"], PRESETS["benchmark"] | WIDER):
        with tempfile.TemporaryDirectory() as scratch:
            folder = make_model(Path(scratch, "model"), shape)
            size = sum(each.stat().st_size for each in folder.glob("*.safetensors"))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                before, peak, seconds = process.submit(measured, folder, Path(scratch, "out")).result()
        largest = 4 * shape["vocab_size"] * shape["hidden_size"]
        print(
            f"{size >> 20:,} MiB, with a largest tensor of {largest >> 20}: a peak of {peak >> 20} MiB, which is "
            f"{(peak - before) >> 20} above the imports, in {seconds:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
