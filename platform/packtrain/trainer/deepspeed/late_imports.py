"""Imports what DeepSpeed and torch would import only once a rank has started, so that the fork server has it ready."""

import contextlib
import importlib
from unittest import mock

for _name in (
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed.runtime.zero.muon.original_muon",
    "deepspeed.runtime.zero.stage3",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.module_inject.auto_ep_folding",
    "torch.utils.cpp_extension",
):
    # Muon, which no rank uses, would load the whole compiler just to decorate its functions.
    with contextlib.suppress(ImportError), mock.patch("torch.compile", lambda function, **_: function):
        importlib.import_module(_name)
