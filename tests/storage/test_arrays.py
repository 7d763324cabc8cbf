import gc
import io
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from packtrain.storage.arrays import open_npz


def test_threads_can_read_arrays_while_the_garbage_collector_switches_between_them():
    np.savez(content := io.BytesIO(), values=np.arange(7))

    def read(depth):
        if depth:  # the parser fails only for threads whose stacks differ in depth
            return read(depth - 1)
        with open_npz(content.getvalue()) as arrays:
            return arrays["values"].sum()

    thresholds = gc.get_threshold()
    gc.callbacks.append(lambda *_: time.sleep(1e-5))
    gc.set_threshold(2, 10**6, 10**6)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(read, range(23))) == [21] * 23
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()
