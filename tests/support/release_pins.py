"""What a release's `make.py` pins, and the tests compare: public names, event fields and a run's results."""

import ast
import dataclasses
import inspect
import io
import re
import socket
from pathlib import Path

import typer

import packtrain
from packtrain.cli.main import app
from packtrain.cluster.gauges import FROM_RANK, FROM_RECORD
from packtrain.node.messages import FailureKind
from packtrain_models.batch import TokenBatch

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


def flags(command, name="packtrain"):
    found = {name: sorted(option for each in command.params for option in (*each.opts, *each.secondary_opts))}
    for child, subcommand in getattr(command, "commands", {}).items():
        found |= flags(subcommand, f"{name} {child}")
    return found


def sdk():
    """Each public function's and method's arguments, and each public class's attributes."""
    arguments, attributes = {}, {}
    for name in packtrain.__all__:
        value = getattr(packtrain, name)
        if inspect.isfunction(value):
            arguments[name] = list(inspect.signature(value).parameters)
        elif not issubclass(value, Exception):
            public = [each for each in (*vars(value), *getattr(value, "__annotations__", ())) if each[0] != "_"]
            documented = ("load", "override", "to_yaml")
            attributes[name] = sorted(set(documented if name == "Recipe" else public))
            for each in attributes[name]:
                if inspect.isroutine(method := getattr(value, each, None)):
                    arguments[f"{name}.{each}"] = list(inspect.signature(method).parameters)
    return {"names": packtrain.__all__, "arguments": arguments, "attributes": attributes}


def public_names(answers):
    """`answers` is the class of what `Outputs.answers` returns, whose module differs between releases."""
    schema = packtrain.Recipe.model_json_schema()
    return {
        "recipe_keys": {name: list(each["properties"]) for name, each in {"Recipe": schema, **schema["$defs"]}.items()},
        "flags": flags(typer.main.get_command(app)),
        "sdk": sdk(),
        "batch_fields": [field.name for field in dataclasses.fields(TokenBatch)],
        "answer_fields": answers._fields,
        "events": event_fields(),
        "fault_kinds": list(FailureKind),
        "gauges": [*FROM_RECORD, *FROM_RANK],
    }


def results(records):
    """Return what the tests compare of a finished run's metrics."""
    return {
        "losses": [record["loss"] for record in records],
        "digests": [record.get("digest") for record in records],
        "validation_loss": records[-1].get("validation_loss"),
        "metric_fields": list(records[-1]),
        "rank_fields": list(records[-1]["ranks"][0]),
    }


def train_until(recipe, last, **options):
    def stop(record):
        if record["iteration"] >= last:
            raise packtrain.StopRun

    return packtrain.train(recipe, callbacks=[stop], log=io.StringIO(), **options)


def hide_the_host(folder):
    for file in (*folder.glob("*/environment.json"), *folder.glob("*/events.jsonl")):
        file.write_text(re.sub(rf"\b{re.escape(socket.gethostname())}\b", "host", file.read_text()))
