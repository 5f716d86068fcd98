"""The command that prepares pretrained weights for a machine without a connection."""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from tailwise.cli import options
from tailwise.cli.terminal import open_terminal

app = typer.Typer()


@app.command("download")
def download_weights(
    out: Annotated[Path, Option(metavar="DIR", help="The weights directory to write.")],
    preset: Annotated[
        str, Option(help="fast, standard or best: every model that it can select.")
    ] = "standard",
    backbone: Annotated[
        str | None, Option(help="A timm model, or several as a+b, instead of the preset's.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace files that differ from the published weights.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Save pretrained weights to a directory, for --weights on a machine without a connection."""
    from tailwise.workflows.download import download

    with open_terminal(as_json) as terminal:
        files = download(
            out, preset=preset, backbone=backbone, overwrite=overwrite, progress=terminal
        )
        megabytes = sum(file.stat().st_size for file in files) / 1e6
        terminal.print_result(
            {"directory": str(out), "files": [file.name for file in files]},
            lambda: terminal.print(
                f"Saved {megabytes:.0f} MB of weights. Copy {out} to the other machine, and "
                f"train there with --weights {shlex.quote(str(out))}."
            ),
        )
