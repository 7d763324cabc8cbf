"""Keeping credentials out of logs and run folders, where other libraries' error messages could put them."""

import os
import re
from urllib.parse import urlsplit

from packtrain.errors import InputError

WEBHOOK_VARIABLE = "PACKTRAIN_WEBHOOK"
_SECRET_NAME = re.compile(rf"(TOKEN|SECRET|PASSWORD|_KEY|_KEY_ID|{WEBHOOK_VARIABLE})$")
_SHORTEST = 8  # a shorter value would match ordinary words
_USER_PART = re.compile(r"(?<=://)[^/\s@:]*:[^/\s@]+(?=@)")
_SECRET_OPTION = re.compile(r"(?i)([?&][\w-]*(?:secret|token|password|signature|sig|key|credential)=)[^&\s\"']+")


def redact(text: str) -> str:
    """Return the text without the values of variables such as RAY_AUTH_TOKEN, or the passwords and keys in URIs."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value.strip()) >= _SHORTEST:
            text = text.replace(value.strip(), "***")
    return _SECRET_OPTION.sub(r"\1***", _USER_PART.sub("***", text))


def refuse_credentials(uri: str) -> None:
    if urlsplit(uri).password or _SECRET_OPTION.search(uri):
        raise InputError("a URI holds credentials, which would reach logs; put them in the environment instead")
