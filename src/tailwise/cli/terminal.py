"""Standard output for results, standard error for everything else."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import typer
from rich import progress as bars
from rich.console import Console

from tailwise.common.errors import TailwiseError
from tailwise.common.progress import Progress

_LOG_LINES_PER_TASK = 10
_MIN_LOG_INTERVAL_SECONDS = 20


def _create_console(*, stderr: bool) -> Console:
    is_worker = int(os.environ.get("WORLD_SIZE", 1)) > 1 and os.environ.get("RANK", "0") != "0"
    # No markup or emoji: class and file names may hold brackets and colons.
    return Console(stderr=stderr, quiet=is_worker, markup=False, emoji=False, highlight=False)


class Terminal(Progress):
    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.stdout, self.stderr = _create_console(stderr=False), _create_console(stderr=True)

    def note(self, message: str) -> None:
        self.stderr.print(message, soft_wrap=True)

    def print(self, message: str) -> None:
        self.stdout.print(message, soft_wrap=True)

    def print_result(self, content: dict[str, Any], render: Callable[[], None]) -> None:
        if not self.as_json:
            render()
        elif not self.stdout.quiet:
            print(json.dumps(content, allow_nan=False))

    @contextmanager
    def task(self, title: str, total: float) -> Iterator[Callable[[float], None]]:
        columns = (
            bars.TextColumn("{task.description}"),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TimeRemainingColumn(),
        )
        is_interactive = self.stderr.is_terminal
        with bars.Progress(
            *columns, console=self.stderr, transient=True, refresh_per_second=2,
            redirect_stdout=False, disable=not is_interactive,
        ) as bar:  # fmt: skip
            task_id = bar.add_task(title, total=total or None)
            task, last_logged = bar.tasks[0], [0.0, 0.0]

            def advance(done: float) -> None:
                bar.advance(task_id, done)
                # A log file gets periodic lines, as it cannot show a bar.
                percentage, elapsed = task.percentage, task.elapsed or 0
                is_due = (
                    percentage >= last_logged[0] + 100 / _LOG_LINES_PER_TASK
                    and elapsed >= last_logged[1] + _MIN_LOG_INTERVAL_SECONDS
                )
                if is_due and not is_interactive:
                    last_logged[:] = percentage, elapsed
                    self.note(f"{title}: {percentage:.0f}%, {task.time_remaining or 0:.0f} s left")

            yield advance


@contextmanager
def open_terminal(as_json: bool) -> Iterator[Terminal]:
    """A `TailwiseError` or an `OSError` becomes a message; any other keeps its traceback."""
    terminal = Terminal(as_json)
    try:
        yield terminal
    except BrokenPipeError:
        raise  # Typer ends quietly, as `| head` expects
    except (TailwiseError, OSError) as error:
        terminal.stderr.quiet = False  # this process may be the only one that fails
        terminal.note(f"Error: {error}")
        terminal.print_result({"error": str(error)}, lambda: None)
        raise typer.Exit(1) from None
