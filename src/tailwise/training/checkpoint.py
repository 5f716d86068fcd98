"""Checkpoints without pickle: tensors in safetensors, and the rest as JSON in its header."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from tailwise.common.errors import ModelError
from tailwise.common.files import write_safetensors

type Snapshot = tuple[dict[str, Tensor], dict[str, Any]]


def add_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def strip_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    start = f"{prefix}."
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}


@dataclass(frozen=True)
class Checkpoint:
    """The file of one `Snapshot`."""

    path: Path

    def save(self, tensors: Mapping[str, Tensor], state: dict[str, Any]) -> None:
        """Atomically write ``tensors`` and the JSON-serialisable ``state``."""
        arrays = {
            # NumPy has no bfloat16; float32 holds it exactly, and restoring casts it back.
            name: (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
            for name, value in tensors.items()
        }
        write_safetensors(self.path, arrays, {"state": json.dumps(state)})

    def load(self) -> Snapshot | None:
        """Return the saved tensors and state, or None if the file does not exist."""
        if not self.path.exists():
            return None
        try:
            with safetensors.safe_open(self.path, "pt") as file:
                names = file.keys()
                tensors = {name: file.get_tensor(name).clone() for name in names}
                return tensors, json.loads(file.metadata()["state"])
        except safetensors.SafetensorError as error:
            raise ModelError(
                f"The checkpoint {self.path} is damaged ({error}). Start again with --overwrite."
            ) from None
