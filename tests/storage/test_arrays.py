import ast
import gc
import io
import sys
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
    gc.callbacks.append(lambda *_: time.sleep(1e-3) if sys._getframe(1).f_code is ast.parse.__code__ else None)
    gc.set_threshold(5, 10**6, 10**6)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(read, range(11))) == [21] * 11
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()
