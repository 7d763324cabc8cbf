"""From the arguments of `report` to its page."""

from __future__ import annotations

from collections.abc import Sequence

from packtrain.errors import InputError
from packtrain.runs.folder import RunFolder
from packtrain.sdk.run import Run
from packtrain.storage.location import Location
from packtrain.tools.compare.command import short_names
from packtrain.tools.report.page import page


def report(targets: Sequence[str], out: str) -> str:
    locations = [Location.of(Run(each).dir) for each in targets]
    target = Location.of(out)
    if target.is_dir() or not target.name.endswith((".html", ".htm")):
        raise InputError(f"--out {out} must name an .html file")
    html = page({name: RunFolder(location) for name, location in zip(short_names(locations), locations, strict=True)})
    try:
        target.write(html.encode(errors="replace"), durable=False)
    except OSError as error:
        raise InputError(f"{target} cannot be written ({error.strerror or error}); name another with --out") from None
    return str(target)
