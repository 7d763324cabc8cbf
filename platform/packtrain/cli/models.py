"""The commands that check a layout, and score and sample a model."""

import sys
from typing import Annotated

import typer

from packtrain.cli.options import AsJson, Overrides, application, emit
from packtrain.errors import RunError

app = application("")
Target = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run (also RUN@N or RUN@best), a Hugging Face folder or a hub id.")
]


@app.command()
def verify(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE|RUN@N", help="A recipe, or a run with an iteration.")],
    overrides: Overrides = None,
    iterations: Annotated[int, typer.Option(min=1)] = 3,
    shrink: Annotated[bool | None, typer.Option(help="Default: only if the model would not fit one device.")] = None,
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
    verdict = "matches" if result["ok"] else "differs from"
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
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, folder, glob or URI, as in data.sources.")],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Print a model's loss and perplexity on some data, using this machine."""
    from packtrain.tools.eval import evaluate

    score = evaluate(model, data, overrides or ())
    loss, perplexity = (float("nan") if score[key] is None else score[key] for key in ("loss", "perplexity"))
    emit(as_json, score, f"loss {loss:.6f}, perplexity {perplexity:.4f}, over {score['tokens']:,} tokens")


@app.command()
def generate(
    model: Target,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT")],
    max_tokens: Annotated[int, typer.Option(min=1)] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.0,
    seed: int = 0,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, even if there is a chat template.")] = False,
    as_json: AsJson = False,
) -> None:
    """Sample from a model, through its chat template if it has one."""
    from packtrain.data.report import printable
    from packtrain.tools.generate import generate

    text = generate(model, prompt, max_tokens, temperature, seed, raw)
    emit(as_json, {"text": text}, printable(text))
