import pytest
import torch

from packtrain_models.devices import backend
from packtrain_models.devices.cpu import products


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize(("rows", "columns"), [(257, 263), (601, 257)])
def test_either_library_gives_the_product_whichever_way_its_factors_lie(onednn, rows, columns, monkeypatch):
    monkeypatch.setattr(products, "uses_onednn", lambda: onednn and torch.backends.mkldnn.is_available())
    torch.manual_seed(0)
    a, b = torch.randn(rows, 269), torch.randn(269, columns)
    expected = (a.double() @ b.double()).float()
    for left in (a, a.T.contiguous().T):
        for right in (b, b.T.contiguous().T):
            total = backend.add_product_(torch.full_like(expected, torch.nan), left, right, 0.25, overwrite=True)
            results = backend.matmul(left, right), backend.add_product_(total, left, right, 0.75)
            torch.testing.assert_close(results, (expected, expected), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_many_16_bit_products_add_up_in_fp32(dtype):
    ones, total = torch.ones(3, 1, dtype=dtype), torch.zeros(3, 3)
    for _ in range(2051):  # past 2048, fp16 has no odd numbers
        backend.add_product_(total, ones, ones.T)
    assert total.unique().tolist() == [2051]
