"""The `tailwise` command: parsing and rendering only.

Each command imports what it needs, so that --help starts without torch.
"""

import io
import sys

import typer

from tailwise.cli import download, experiments, explain, inference, search, training
from tailwise.cli.process import run_and_exit

app = typer.Typer(
    help="Train image classifiers that are good at the rare classes too.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (training, inference, search, explain, experiments, download):
    app.add_typer(module.app)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # names may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    run_and_exit(lambda: app(prog_name="tailwise"))
