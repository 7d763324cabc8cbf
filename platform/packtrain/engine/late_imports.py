"""What DeepSpeed and torch would import only once a rank has started; the fork server does it ahead."""

import contextlib
import importlib

for _name in (
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed.runtime.zero.muon.original_muon",
    "deepspeed.runtime.zero.stage3",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.module_inject.auto_ep_folding",
    "torch.utils.cpp_extension",
):
    with contextlib.suppress(ImportError):
        importlib.import_module(_name)
