"""The `explain` command."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import tailwise
from tailwise.cli import options
from tailwise.cli.flags import with_flags
from tailwise.cli.terminal import open_terminal
from tailwise.data.readers.options import ReadOptions

app = typer.Typer()


@app.command("explain")
@with_flags(
    ReadOptions,
    exclude=("label_column", "split_column", "group_column", "group_pattern", "labels"),
)
def explain_predictions(
    model: Annotated[Path, Argument(metavar="MODEL", help="A directory that `train` wrote.")],
    paths: Annotated[
        list[Path], Argument(metavar="PATH...", help="Image files, directories and manifests.")
    ],
    flags: dict[str, Any],
    out: Annotated[Path, Option(metavar="FILE.html", help="The page to write.")] = Path(
        "explanation.html"
    ),
    overwrite: options.Overwrite = False,
    class_name: Annotated[
        str | None,
        Option("--class", metavar="NAME", help="Show the evidence for this class in every image."),
    ] = None,
    prior: options.Prior = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Write a page with each image's heat map and its nearest training images."""
    with open_terminal(as_json) as terminal:
        explanations = tailwise.explain(
            tailwise.load(model, device=device),
            paths,
            out=out,
            overwrite=overwrite,
            class_name=class_name,
            prior=prior,
            progress=terminal,
            **flags,
        )
        terminal.print_result(
            {"page": str(out), "explanations": [item.to_dict() for item in explanations]},
            lambda: terminal.print(f"Wrote {out}."),
        )
        if failures := [item.prediction for item in explanations if item.prediction.error]:
            terminal.note(
                f"Error: {len(failures):,} of {len(explanations):,} files have no label. "
                f"The first, {failures[0].path}, {failures[0].error}."
            )
            raise typer.Exit(1)
