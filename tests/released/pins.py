"""What both a release's `make.py` and the tests of it use."""

import ast
from pathlib import Path

import packtrain

# With these, torch takes the same kernels on every x86 CPU. The tiny models' products are too small for oneDNN.
PORTABLE_BITS = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE"}


def event_fields():
    """By each kind of event that the source writes, the fields that it names there, whether or not a test sees one."""
    found = {}
    for path in sorted(Path(packtrain.__file__).parent.rglob("*.py")):
        for call in ast.walk(ast.parse(path.read_text())):
            if not isinstance(call, ast.Call) or not call.args or not isinstance(call.args[0], ast.Constant):
                continue
            function = ast.unparse(call.func)
            if function == "Notice" or ("event" in function.lower() and function.endswith((".add", ".add_once"))):
                fields = {*found.get(call.args[0].value, ()), *(each.arg for each in call.keywords if each.arg)}
                found[call.args[0].value] = sorted(fields)
    return found
