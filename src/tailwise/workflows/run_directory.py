"""The output directory during a run: its lock, its checkpoints and the run's identity."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tailwise.common.errors import ConfigError, ModelError, TailwiseError
from tailwise.common.files import encode_json, write_file
from tailwise.storage.model_format import (
    check_model_destination,
    contains_model,
    read_metadata,
)
from tailwise.training.checkpoint import Checkpoint
from tailwise.training.distributed import DistributedContext

UNFINISHED_DIRECTORY = ".unfinished"
_IDENTITY_FILE = "run.json"
# They are recorded with the identity, and count only through the recipe that results.
_PLANNING_KEYS = ("plan.", "candidates.")


class RunChangedError(ConfigError):
    """Its arguments are the run's directory and a description of what has changed."""

    def __str__(self) -> str:
        return (
            f"Cannot resume {self.args[0]}, as the run has changed: {self.args[1]}. "
            "Undo that, or start again with another --out or with --overwrite in place of --resume."
        )


def get_default_directory(name: str, resume: bool) -> Path:
    """A new ``runs/NAME-N``, or with ``resume`` the latest one, preferably unfinished."""
    suffixes = (path.name.removeprefix(f"{name}-") for path in Path("runs").glob(f"{name}-*"))
    numbers = sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())
    existing = [Path("runs") / f"{name}-{number}" for number in numbers]
    unfinished = [
        path
        for path in existing
        if (path / UNFINISHED_DIRECTORY).exists() or not contains_model(path)
    ]
    if unfinished and resume:
        return unfinished[-1]
    if existing and resume:
        return existing[-1]
    return Path("runs") / f"{name}-{max(numbers, default=0) + 1}"


@dataclass(frozen=True)
class RunDirectory:
    """Without a ``directory``, nothing is written. Only the main process accesses the disk."""

    directory: Path | None
    resume: bool
    overwrite: bool
    distributed: DistributedContext

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold the directory's lock, after checking that no model or checkpoint is at risk."""
        with ExitStack() as exit_stack:
            if directory := self.directory:
                self.distributed.run_on_main_process(lambda: self._lock(directory, exit_stack))
            yield

    def begin(self, identity: dict[str, Any]) -> bool:
        """Record or check the run's identity. Returns False if it has finished already."""
        directory = self.directory
        return directory is None or self.distributed.run_on_main_process(
            lambda: self._begin(directory, identity)
        )

    def read_plan(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The table of the `Plan` of the run that is resumed, and its candidates; or empty ones."""
        directory = self.directory
        if not (directory and self.resume):
            return {}, []
        if (path := directory / UNFINISHED_DIRECTORY / _IDENTITY_FILE).exists():
            identity = json.loads(path.read_bytes())
        else:
            identity = read_metadata(directory)[0].run if contains_model(directory) else {}
        return identity.get("plan") or {}, identity.get("candidates", [])

    def checkpoint(self, name: str) -> Checkpoint | None:
        return (
            Checkpoint(self.directory / UNFINISHED_DIRECTORY / f"{name}.safetensors")
            if self.directory
            else None
        )

    def finish(self) -> None:
        if self.directory and self.distributed.is_main_process:
            shutil.rmtree(self.directory / UNFINISHED_DIRECTORY)

    def _lock(self, directory: Path, exit_stack: ExitStack) -> None:
        check_model_destination(directory, self.overwrite or self.resume)
        created = not directory.exists()
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory / ".lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise ModelError(
                f"Another run is writing to {directory}. Choose another --out."
            ) from None

        @exit_stack.push
        def release(_: object, error: BaseException | None, __: object) -> None:
            lock.release()
            Path(lock.lock_file).unlink(missing_ok=True)
            # After an interruption the directory stays, even if empty, for --resume to find.
            if isinstance(error, TailwiseError) and created and not any(directory.iterdir()):
                directory.rmdir()

        if any((directory / UNFINISHED_DIRECTORY).glob("*.safetensors")) and not (
            self.resume or self.overwrite
        ):
            raise ModelError(
                f"{directory} holds an unfinished run. "
                "Continue with --resume, or discard it with --overwrite."
            )

    def _begin(self, directory: Path, identity: dict[str, Any]) -> bool:
        identity_path = directory / UNFINISHED_DIRECTORY / _IDENTITY_FILE
        if self.resume and identity_path.exists():
            _check_unchanged(directory, json.loads(identity_path.read_bytes()), identity)
            return True
        if self.resume and contains_model(directory):
            metadata, _ = read_metadata(directory)
            finished = {"recipe": metadata.recipe, **metadata.run}
            if not (self.overwrite and _find_changes(finished, identity)):
                _check_unchanged(directory, finished, identity)
                return False
        shutil.rmtree(identity_path.parent, ignore_errors=True)
        write_file(identity_path, encode_json(identity))
        return True


def _find_changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each setting that differs, by dotted key."""
    old, new = _flatten_table(old), _flatten_table(new)
    pairs = {
        key: (old.get(key), new.get(key)) for key in old | new if not key.startswith(_PLANNING_KEYS)
    }
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _check_unchanged(directory: Path, old: dict[str, Any], new: dict[str, Any]) -> None:
    changes = _find_changes(old, new)
    # The same files have other pixels when they are decoded at another size.
    if {"recipe.network.image_size", "recipe.network.crop"} & changes.keys():
        changes = {key: pair for key, pair in changes.items() if not key.endswith(".pixels")}
    if not changes:
        return

    def describe_change(key: str) -> str:
        name, (old_value, new_value) = key.removeprefix("recipe."), changes[key]
        if key.startswith("data.") and isinstance(old_value or new_value, str):
            return f"{name} differ"
        return f"{name} was {old_value} and is now {new_value}"

    keys = sorted(changes, key=lambda key: (not key.startswith("data."), key.count(".")))
    raise RunChangedError(directory, "; ".join(map(describe_change, keys[:4])))


def _flatten_table(value: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(value, dict | list):
        return {prefix.removesuffix("."): value}
    items = value.items() if isinstance(value, dict) else enumerate(value, start=1)
    return {k: v for key, item in items for k, v in _flatten_table(item, f"{prefix}{key}.").items()}
