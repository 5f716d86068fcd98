"""Output files, which replace nothing but tailwise's own unedited output of the same kind."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tailwise.common.cache import compute_digest, get_cache_directory
from tailwise.common.errors import ConfigError
from tailwise.common.files import atomic_write, compute_file_digest, write_file

CHECKSUM_DIRECTORY = ".outputs"


@dataclass(frozen=True)
class OutputFile:
    """A destination, with a record of the checksum of what tailwise last wrote there.

    Args:
        path: The file to write.
        kind: What it holds. One kind of output never replaces another.
        overwrite: Replace an existing file whatever it holds.
        in_own_directory: Keep the checksum beside the file, so that it moves with a directory
            that tailwise manages. Otherwise it is kept in the cache.
    """

    path: Path
    kind: str
    overwrite: bool = False
    in_own_directory: bool = False

    def check(self, inputs: Iterable[object] = ()) -> None:
        """Raise `ConfigError` if writing would lose a user's file or one of the ``inputs``."""
        if self.path.is_dir():
            raise ConfigError(f"{self.path} is a directory. Name a file for the {self.kind}.")
        if self.overwrite or not self.path.exists():
            return
        paths = (Path(item) for item in inputs if isinstance(item, str | Path))
        if any(path.is_file() and path.samefile(self.path) for path in paths):
            reason = "is also an input of this command"
        elif self._read_checksum() != compute_file_digest(self.path):
            reason = f"exists, and is not known to be an unedited {self.kind} from tailwise"
        else:
            return
        raise ConfigError(
            f"{self.path} {reason}. Choose another --out, or pass --overwrite "
            "(overwrite=True in Python) to replace it."
        )

    @contextmanager
    def open(self) -> Iterator[Path]:
        """Yield a temporary path, which replaces ``path`` once the block succeeds."""
        self.check()
        with atomic_write(self.path) as temporary_path:
            yield temporary_path
            self.check()  # the user may have saved the file in the meantime
        self.record()

    def write(self, content: bytes) -> None:
        with self.open() as temporary_path:
            temporary_path.write_bytes(content)

    def record(self) -> None:
        """Mark the file's present contents as tailwise's own output."""
        with suppress(OSError):  # without the record, the next write needs `overwrite`
            write_file(self._checksum_path, compute_file_digest(self.path).encode())

    @property
    def _checksum_path(self) -> Path:
        if self.in_own_directory:
            key = compute_digest(self.kind, bytes(Path(self.path.name)))
            return self.path.parent / CHECKSUM_DIRECTORY / key
        key = compute_digest(self.kind, bytes(self.path.resolve()))
        return get_cache_directory() / "outputs" / key

    def _read_checksum(self) -> str | None:
        with suppress(OSError, ValueError):
            return self._checksum_path.read_text()
        return None


def check_suffix(flag: str, path: Path | None, kind: str, example: str) -> None:
    """Raise `ConfigError` if ``path`` is given and lacks the suffix of the name ``example``."""
    if path and path.suffix.lower() != Path(example).suffix:
        raise ConfigError(f"{flag} names {kind} file, like {example}, not {path}.")
