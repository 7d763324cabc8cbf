"""The blocks in which `Trainer.weights` fetches the ranks' tensors."""

from packtrain.cluster.ray_internals import _OBJECT_STORE_BYTES
from packtrain.elastic.dispatch import CALLS_AT_ONCE
from packtrain.sdk.live_weights import BLOCK_ELEMENTS, BLOCKS_HELD


def test_the_blocks_in_use_leave_half_of_the_embedded_object_store_free():
    assert (BLOCKS_HELD + CALLS_AT_ONCE) * 4 * BLOCK_ELEMENTS <= _OBJECT_STORE_BYTES / 2
