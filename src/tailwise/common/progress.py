"""How the library tells a caller what it is doing. It never prints."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Progress:
    """Observes a job and stays silent. Subclass it to show notes and bars."""

    def note(self, message: str) -> None:
        """Something that the user should read."""

    @contextmanager
    def task(self, title: str, total: float) -> Iterator[Callable[[float], None]]:
        """Long work of ``total`` units; yields a function that takes the units just done."""
        yield lambda done: None


SILENT = Progress()
