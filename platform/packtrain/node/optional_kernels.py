"""The optional packages of GPU kernels that Packtrain uses, and how to install each. Imports no torch."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import Any

from packaging.version import Version

from packtrain_models.devices.fast_paths import OPTIONAL_MODULES, FastPath

RECURRENT_EXTRA = "run `pip install '.[recurrent]'` in Packtrain's checkout, on every node"
_BUILD_FLASH_3 = "build FlashAttention-3 from the hopper/ folder of the flash-attention repository, on every node"
_INSTALL_FLASH_4 = "install torch 2.14 or later and run `pip install --pre flash-attn-4`, on every node"


def is_installed(path: FastPath) -> bool:
    """Return whether the package that a fast path needs can be found. Most need none beyond torch."""
    try:
        return path not in OPTIONAL_MODULES or importlib.util.find_spec(OPTIONAL_MODULES[path]) is not None
    except ImportError:  # of the package that would hold the module
        return False


def installed_packages() -> list[str]:
    return [path.value for path in OPTIONAL_MODULES if is_installed(path)]


def attention_advice(node: Mapping[str, Any]) -> tuple[str, str] | None:
    """Return the problem and its fix, if a node's Hopper or Blackwell cards lack their attention package."""
    card = node["gpus"][0]
    packages = node.get("kernel_packages", ())
    fix = {9: _BUILD_FLASH_3, 10: _INSTALL_FLASH_4}.get(card["capability"][0])
    if not fix or (card["capability"][0] == 9 and FastPath.FLASH_3.value in packages):
        return None
    if FastPath.FLASH_4.value not in packages:
        return f"packed documents use FlashAttention-2, which lacks the {card['name']}'s own instructions", fix
    if Version(node["packages"]["torch"]).release < (2, 14):  # it unpacks two results, and the package returns more
        return f"torch {node['packages']['torch']} cannot call recent releases of FlashAttention-4", fix
    return None
