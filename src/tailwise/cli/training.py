"""The commands that lead to a trained model."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument

import tailwise
from tailwise.cli import options, render
from tailwise.cli.flags import with_flags
from tailwise.cli.terminal import open_terminal
from tailwise.config.catalogue import SUFFIXES, find_recipe, list_recipes
from tailwise.config.serialization import to_table, to_toml
from tailwise.config.student import TRAIN_ONLY_OPTIONS, DistillConfig
from tailwise.config.train_config import DataOptions, TrainConfig

app = typer.Typer()


@app.command("demo")
def run_demo_command(as_json: options.Json = False) -> None:
    """Plain training beside tailwise on long-tailed digits. No download."""
    from tailwise.workflows.demo import run_demo

    with open_terminal(as_json) as terminal:
        result = run_demo(terminal)
        terminal.print_result(result, lambda: render.print_demo(terminal, result))


@app.command("inspect")
@with_flags(DataOptions)
def inspect_data(data: options.Data, flags: dict[str, Any], as_json: options.Json = False) -> None:
    """Show the classes, counts and problems of DATA."""
    with open_terminal(as_json) as terminal:
        inspection = tailwise.inspect(data, progress=terminal, **flags)
        terminal.print_result(
            inspection.to_dict(), lambda: render.print_inspection(terminal, inspection)
        )


@app.command("train")
@with_flags(TrainConfig)
def train_model(data: options.Data, flags: dict[str, Any], as_json: options.Json = False) -> None:
    """Train, calibrate and score a model, and write its directory."""
    method = Path(flags["recipe"]).stem if flags["recipe"] else flags["preset"] or "standard"
    _run_training(
        lambda **arguments: tailwise.train(data, **arguments), data, method, flags, as_json
    )


@app.command("distill")
@with_flags(DistillConfig, exclude=TRAIN_ONLY_OPTIONS)
def distill_model(
    model: options.Model, data: options.Data, flags: dict[str, Any], as_json: options.Json = False
) -> None:
    """Train a small, fast model to imitate MODEL, and write its directory."""
    _run_training(
        lambda **arguments: tailwise.distill(model, data, **arguments),
        data,
        "distill",
        flags,
        as_json,
    )


def _run_training(
    train: Callable[..., Any], data: str, method: str, flags: dict[str, Any], as_json: bool
) -> None:
    start_time = time.perf_counter()
    from tailwise.training.device import create_device_context
    from tailwise.workflows.run_directory import get_default_directory

    with open_terminal(as_json) as terminal:
        name = options.build_directory_name(data, method)
        distributed = create_device_context(flags["device"]).distributed
        directory = Path(
            flags["out"]
            or distributed.run_on_main_process(lambda: get_default_directory(name, flags["resume"]))
        )
        try:
            model = train(progress=terminal, start_time=start_time, **{**flags, "out": directory})
        except KeyboardInterrupt:
            terminal.note("Interrupted. Add --resume to the same command to continue.")
            raise
        seconds = time.perf_counter() - start_time
        result = {"model": str(directory), **model.training, "seconds": seconds}

        def print_summary() -> None:
            if result.get("metrics"):
                render.print_metrics(terminal, result["metrics"], result["verdict"])
            else:
                terminal.print("No score: no image was kept from training. Add a test split.")
            terminal.print(f"Saved to {directory} after {seconds:.0f} s.")
            if "report.html" in model.records:
                terminal.print(f"Report: {directory / 'report.html'}")

        terminal.print_result(result, print_summary)


@app.command("recipes")
def print_recipes(
    name: Annotated[
        str | None, Argument(help="Print this recipe as TOML, to copy and edit.")
    ] = None,
    protocol: options.Protocol = None,
    as_json: options.Json = False,
) -> None:
    """List the published recipes, or print one."""
    with open_terminal(as_json) as terminal:
        if name:
            recipe = find_recipe(name, protocol or "cifar")
            entries = [{"name": recipe.name, "summary": recipe.summary}]
            terminal.print_result(
                {"recipes": entries, "recipe": to_table(recipe)},
                lambda: terminal.print(to_toml(recipe)),
            )
            return
        summaries = list_recipes()
        lines = [f"{key:17} {summary}" for key, summary in summaries.items()]
        lines += ["", "Each takes these suffixes, in this order (only one from -dra to -git):"]
        lines += [f"-{key:16} {summary}" for key, summary in SUFFIXES.items()]
        entries = [{"name": key, "summary": summary} for key, summary in summaries.items()]
        terminal.print_result(
            {"recipes": entries, "suffixes": SUFFIXES}, lambda: terminal.print("\n".join(lines))
        )
