"""Sends the rows of the history to TensorBoard and the other trackers that Accelerate knows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tailwise.common.errors import ConfigError
from tailwise.training.device import DeviceContext
from tailwise.training.state import HistoryRow


@contextmanager
def open_trackers(
    names: Sequence[str], directory: Path | None, device_context: DeviceContext
) -> Iterator[Callable[[HistoryRow], None]]:
    """Yield a function that logs the numbers in a row, at its ``epoch``."""
    if not names:
        yield lambda row: None
        return
    from accelerate import Accelerator
    from accelerate.tracking import get_available_trackers

    available = [tracker.value for tracker in get_available_trackers()]
    if missing := [name for name in names if name not in available]:
        raise ConfigError(
            f"--log-with {missing[0]}: that tracker is unknown or not installed. Install its "
            f"package (`tensorboard` is an extra). Installed: {', '.join(available) or 'none'}."
        )
    logs = str((directory or Path()) / "logs")
    accelerator = Accelerator(
        cpu=device_context.device.type == "cpu", log_with=list(names), project_dir=logs
    )
    accelerator.init_trackers("tailwise")

    def log(row: HistoryRow) -> None:
        numbers = {key: value for key, value in row.items() if isinstance(value, int | float)}
        accelerator.log(numbers, step=row["epoch"])

    try:
        yield log
    finally:
        # Not `end_training`, which would also disconnect the processes.
        for tracker in accelerator.trackers:
            tracker.finish()
