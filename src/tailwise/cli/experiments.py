"""The commands that train many models."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import tailwise
from tailwise.cli import options, render
from tailwise.cli.flags import with_flags
from tailwise.cli.terminal import Terminal, open_terminal
from tailwise.config.overrides import parse_settings
from tailwise.config.train_config import TrainConfig

app = typer.Typer()

Out = Annotated[
    Path | None, Option(help="The directory; a second call resumes it. By default in runs/.")
]
Seeds = Annotated[int, Option(help="How many seeds, counted from 0.")]
Concurrency = Annotated[
    int | None,
    Option(help="The most runs that train at once. By default 16 on a GPU, and 1 elsewhere."),
]
# An experiment sets these for each of its runs.
_PER_RUN_OPTIONS = ("preset", "recipe", "seed", "out", "resume", "report", "time_limit", "init")


def _get_output_directory(out: Path | None, data: str, suffix: str) -> Path:
    return out or Path("runs") / options.build_directory_name(data, suffix)


def _split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _print_sheet(terminal: Terminal, result: dict[str, Any]) -> None:
    def print_summary() -> None:
        table = result["table"]
        render.print_table(terminal, table["header"], table["rows"])
        terminal.print(f"\n{table['method']}\nPage: {Path(result['folder']) / 'table.html'}")

    terminal.print_result(result, print_summary)


@app.command("compare")
@with_flags(TrainConfig, exclude=_PER_RUN_OPTIONS)
def compare_recipes(
    data: options.Data,
    recipes: Annotated[str, Option(metavar="A,B", help="Recipes, TOML files or presets.")],
    flags: dict[str, Any],
    seeds: Seeds = 3,
    baseline: Annotated[str | None, Option(help="By default the first recipe.")] = None,
    concurrency: Concurrency = None,
    out: Out = None,
    as_json: options.Json = False,
) -> None:
    """Compare recipes over seeds, with intervals. Shared phases are trained once."""
    with open_terminal(as_json) as terminal:
        result = tailwise.compare(
            data,
            _split_names(recipes),
            seeds=seeds,
            baseline=baseline,
            out=_get_output_directory(out, data, "compare"),
            concurrency=concurrency,
            progress=terminal,
            **flags,
        )
        _print_sheet(terminal, result)


@app.command("study")
@with_flags(TrainConfig, exclude=_PER_RUN_OPTIONS)
def study_shift(
    data: options.Data,
    flags: dict[str, Any],
    recipes: Annotated[str | None, Option(metavar="A,B", help="By default the paper's.")] = None,
    seeds: Seeds = 1,
    concurrency: Concurrency = None,
    out: Out = None,
    as_json: options.Json = False,
) -> None:
    """Measure what the shift in rare classes costs, on balanced DATA with --imbalance."""
    with open_terminal(as_json) as terminal:
        if recipes:
            flags["recipes"] = _split_names(recipes)
        directory = _get_output_directory(out, data, "study")
        result = tailwise.study(
            data, seeds=seeds, out=directory, concurrency=concurrency, progress=terminal, **flags
        )
        _print_sheet(terminal, result)


@app.command("tune")
@with_flags(TrainConfig, exclude=set(_PER_RUN_OPTIONS) - {"seed"})
def tune_recipe(
    data: options.Data,
    recipe: Annotated[str, Option(help="A published method, a preset, or FILE.toml.")],
    flags: dict[str, Any],
    trials: Annotated[int, Option(help="The first is the recipe as it is.")] = 20,
    search: Annotated[
        list[str] | None, Option(metavar="KEY=[A,B]", help="A setting and its values to try.")
    ] = None,
    concurrency: Concurrency = None,
    out: Out = None,
    as_json: options.Json = False,
) -> None:
    """Search a recipe's settings on held-out data, and write the best as TOML."""
    with open_terminal(as_json) as terminal:
        result = tailwise.tune(
            data,
            recipe,
            trials=trials,
            search=parse_settings(search or ()),
            out=_get_output_directory(out, data, f"tune-{Path(recipe).stem}"),
            concurrency=concurrency,
            progress=terminal,
            **flags,
        )
        terminal.print_result(result, lambda: render.print_trials(terminal, result))
