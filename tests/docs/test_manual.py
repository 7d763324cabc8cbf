"""What the manual names must exist: its links, its commands and flags, and the messages that it quotes."""

import json
import re

import numpy as np
import pytest
import torch
import typer

from docs.site import hooks
from packtrain.cli.main import app
from packtrain.data.documents.records import Conversation, MaskedTokens, Pair
from packtrain.data.documents.shapes.interpreter import Interpreter
from packtrain.recipe.data import Source
from packtrain_models.batch_builder import build_batch
from packtrain_models.files.weights import initial_weights, load_weights
from packtrain_models.layers.execution import Execution
from packtrain_models.registry import build_model
from tests.support import reference
from tests.support.installs import ROOT
from tests.support.tiny_models import ODD_LLAMA

PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@each_page
def test_each_link_leads_to_a_file_and_its_heading(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in map(hooks.anchor, headings)


@each_page
def test_each_command_and_flag_exists(page):
    for line in re.findall(r"(?m)(?:^|`)packtrain ([^`#\n]+)", page.read_text()):
        command, words = typer.main.get_command(app), line.split()
        while hasattr(command, "commands") and not words[0].startswith("-"):
            command = command.commands[words.pop(0)]
        flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        assert set(re.findall(r"--[a-z-]+", line)) <= flags | {"--help"}


def test_troubleshooting_quotes_real_messages():
    source = "".join(path.read_text() for path in (ROOT / "platform").rglob("*.py"))
    quoted = re.findall(r'"([^"]+)"', (ROOT / "docs/troubleshooting.md").read_text())
    assert (len(quoted) > 10, [each for each in quoted if each not in source]) == (True, [])


def test_each_example_record_is_read_with_all_of_its_fields():
    blocks = re.findall(r"(?s)```json\n(.*?)```", (ROOT / "docs/data.md").read_text())
    kinds = set()
    for record in map(json.loads, "".join(blocks).splitlines()):
        read = Interpreter(Source(path="example.jsonl", format="pairs" if "chosen" in record else None))
        kinds.add(type(read(record)))
        assert (record.keys() - read.used, read.unused) == (set(), set())
    assert kinds == {str, np.ndarray, MaskedTokens, Conversation, Pair}


def test_the_guides_family_gives_the_loss_of_transformers(tmp_path):
    (example,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/guides/adding-a-family.md").read_text())
    defined = {}
    exec(example, defined)
    shape = ODD_LLAMA | {"hidden_act": "gelu_pytorch_tanh"}
    config = defined["FAMILIES"]["gelu_llama"].read(shape)
    model = build_model(config, Execution())
    load_weights(model, initial_weights(config, 0, reference.make_model(tmp_path, shape)))
    positions = torch.arange(37)[None]
    rows = 7 * positions, positions, positions
    expected, _ = reference.summed_loss(reference.load(tmp_path), *rows)
    assert model(build_batch(*rows)).item() == pytest.approx(expected.item(), rel=1e-6)
