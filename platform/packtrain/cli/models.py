"""The commands that check a layout, and score, sample and average models."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from packtrain.cli.options import AsJson, OverridesArgument, application, emit
from packtrain.errors import InputError, RunError
from packtrain.text.progress import Task

app = application("")
Target = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run (also RUN@N or RUN@best), a Hugging Face folder or a hub id.")
]


@app.command()
def verify(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE|RUN@N", help="A recipe, or a run with an iteration.")],
    overrides: OverridesArgument = None,
    iterations: Annotated[int, typer.Option(min=1)] = 3,
    shrink: Annotated[
        bool | None, typer.Option(help="Check a smaller copy. Default: only if the model is too large.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare a recipe's layout with one process, or replay a run to an iteration and compare it with its records."""
    from packtrain import Recipe
    from packtrain.checkpoint.references import Reference, is_run
    from packtrain.cli.tools_text import replayed
    from packtrain.metrics.log import Log
    from packtrain.tools import verify as verifying
    from packtrain.tools.replay import replay

    if is_run(recipe) and not recipe.endswith((".yaml", ".yml")):
        result = replay(Reference.of(recipe), overrides or (), Log(sys.stderr))
        emit(as_json, result, replayed(result))
        if not result["ok"]:
            raise RunError(f"{recipe} does not come out again")
        return
    result = verifying.verify(Recipe.load(recipe, overrides), Log(sys.stderr), iterations, shrink)
    errors = ", ".join(f"{what} {error:.1e}" for what, error in result["largest"].items())
    matches = "has the bits of" if result["to_the_bit"] else "matches"
    verdict = matches if result["ok"] else "differs from"
    model = " on a shrunken model" if result["shrunken"] else ""
    emit(as_json, result, f"{result['layout']} {verdict} one process{model}; largest relative errors: {errors}")
    if not result["ok"]:
        first = result["differences"][0]
        raise RunError(
            f"{first['name']} is the first to differ: its {first['what']} in iteration {first['iteration']}, "
            f"by {first['error']:.1e}; --json lists all {len(result['differences'])} differences"
        )


@app.command("eval")
def evaluate(
    model: Target,
    data: Annotated[
        str | None, typer.Argument(metavar="[DATA]", help="A file, folder, glob or URI, as in data.sources.")
    ] = None,
    overrides: OverridesArgument = None,
    task: Annotated[list[str] | None, typer.Option(metavar="FILE", help="A task to score. May be repeated.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Put each --task through the chat template.")] = False,
    score: Annotated[
        str | None,
        typer.Option(
            metavar="FUNCTION",
            help="Generate each --task's answers, and grade them by exact_match, final_number or module:function.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print a model's loss on some data, and its scores on tasks, using this machine. Default: a run's own tasks."""
    from packtrain import Recipe
    from packtrain.metrics.fields import describe_task
    from packtrain.tools.eval import evaluate

    overrides = list(overrides or ())
    if data and re.match(rf"(?i)({'|'.join(Recipe.model_fields)})[\w.]*=", data) and not os.path.exists(data):
        overrides.insert(0, data)
        data = None
    if chat and not task:
        raise InputError("--chat goes with --task; in evaluation.tasks, give a task chat: true")
    if score and not task:
        raise InputError("--score goes with --task; in evaluation.tasks, give a task its own score")
    if task:
        if any(each.lower().startswith(("evaluation.tasks=", "evaluation=")) for each in overrides):
            raise InputError("--task and evaluation.tasks both list the tasks; use one of them")
        tasks = [{"path": each, "chat": chat or None, "score": score} for each in task]
        overrides.insert(0, f"evaluation.tasks={json.dumps(tasks, ensure_ascii=False)}")
    with Task(f"evaluating {model}"):
        result = evaluate(model, data, overrides)
    lines = [f"task {describe_task(name, scores)}" for name, scores in result.get("tasks", {}).items()]
    if "pairs" in result:
        figures = f"accuracy {result['accuracy']:.1%}, loss {result['loss']:.6f}, margin {result['margin']:.4f}"
        lines.insert(0, f"{figures}, over {result['pairs']:,} pairs")
    elif data:
        loss, perplexity = (float("nan") if result[key] is None else result[key] for key in ("loss", "perplexity"))
        lines.insert(0, f"loss {loss:.6f}, perplexity {perplexity:.4f}, over {result['tokens']:,} tokens")
    emit(as_json, result, "\n".join(lines))


@app.command()
def generate(
    model: Target,
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]")] = None,
    prompts: Annotated[
        str | None, typer.Option(metavar="FILE", help="A prompt on each line, or records with a prompt.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1)] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.0,
    seed: int = 0,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, even if there is a chat template.")] = False,
    image: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Show this image before the prompt, or at its <image>.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Sample from a model, through its chat template if it has one."""
    from packtrain.data.report import printable
    from packtrain.data.tasks.prompts import read_prompts
    from packtrain.tools.generate import generate_each

    if (prompt is None) == (prompts is None):
        raise InputError("give either a PROMPT or --prompts FILE")
    asked = [prompt or ""] if prompts is None else read_prompts(prompts)
    with Task("generating", len(asked) if len(asked) > 1 else None) as task:
        for each, text in zip(
            asked, generate_each(model, asked, max_tokens, temperature, seed, raw, image or ()), strict=True
        ):
            task.advance()
            if prompts is None:
                emit(as_json, {"text": text}, printable(text))
            else:
                shown = each if isinstance(each, str) else each.messages[-1]["content"]
                emit(
                    as_json,
                    {"prompt": each if isinstance(each, str) else each.messages, "text": text},
                    f"> {printable(shown)}\n{printable(text)}",
                )


@app.command()
def average(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Runs, checkpoints, folders or hub ids.")],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new Hugging Face folder.")],
    weights: Annotated[
        list[str] | None, typer.Option(metavar="W,W...", help="One for each model. Default: all alike.")
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(help="fp32, bf16 or fp16. Default: the first model's, or fp32 if that keeps more of the mean."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write the weighted mean of models of one shape. LoRA runs are merged first."""
    from packtrain.tools.average import average

    # `--weights 1 2 3` gives the option the first of them, and the others arrive among the models.
    further = [
        each for each in models if weights and re.fullmatch(r"[\d.eE+,-]*\d,?", each) and not os.path.exists(each)
    ]
    listed = " ".join([*(weights or ()), *further]).replace(",", " ").split()
    try:
        numbers = [float(each) for each in listed]
    except ValueError:
        raise InputError(f"--weights must be numbers, such as 1,2,1, and is {' '.join(listed)}") from None
    with Task("reading the models"):
        result = average([each for each in models if each not in further], out, numbers, precision)
    parts = ", ".join(
        f"{share:.4g} x {name}" for name, share in zip(result["average_of"], result["weights"], strict=True)
    )
    emit(as_json, result, f"{out}: {parts}, in {result['precision']}")
