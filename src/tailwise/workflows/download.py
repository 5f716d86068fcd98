"""Copies pretrained weights into a directory, for training on a machine without a connection."""

from pathlib import Path

import safetensors.torch
import torch

from tailwise.common.errors import ConfigError
from tailwise.common.files import write_file
from tailwise.common.progress import SILENT, Progress
from tailwise.config.presets import OWN_BACKBONES, check_preset, list_preset_backbones
from tailwise.models.pretrained import TimmBackbone, get_native_size
from tailwise.models.weight_files import DownloadError, get_weights_file_name


def download(
    out: str | Path,
    *,
    preset: str = "standard",
    backbone: str | None = None,
    overwrite: bool = False,
    progress: Progress = SILENT,
) -> list[Path]:
    """Write a weights directory, which `tailwise.train` takes as ``weights``.

    Args:
        out: The directory. Files of other models in it are kept.
        preset: Every model that this preset can select, on any data, is written.
        backbone: A timm model's name, or several joined by ``+``, instead of the preset's.
        overwrite: Whether to replace a file that has a model's name but other contents.
        progress: Receives a note for each model.

    Returns:
        One safetensors file for each model.
    """
    check_preset(preset)
    output_directory = Path(out)
    if output_directory.exists() and not output_directory.is_dir():
        raise ConfigError(f"--out {output_directory} is a file. Name a directory.")
    if backbone in OWN_BACKBONES:
        raise ConfigError(
            f"--backbone {backbone} has no pretrained weights, and needs no download."
        )
    model_names = {
        output_directory / get_weights_file_name(model_name): model_name
        for backbone_name in ([backbone] if backbone else list_preset_backbones(preset))
        for model_name in backbone_name.split("+")
    }
    for path, model_name in model_names.items():
        progress.note(f"Getting {model_name}.")
        content = _serialize_published_weights(model_name)
        if overwrite or not path.exists():
            write_file(path, content)
        elif path.read_bytes() != content:
            raise ConfigError(
                f"{path} exists, and differs from the published weights. Choose another --out, "
                "or pass --overwrite (overwrite=True in Python) to replace it."
            )
    return list(model_names)


def _serialize_published_weights(model_name: str) -> bytes:
    """Return safetensors with timm's tensor names and no head, whatever the published format."""
    try:
        with torch.random.fork_rng([]):
            backbone = TimmBackbone(model_name, get_native_size(model_name), pretrained=True)
    except DownloadError as error:
        raise DownloadError(f"{error} Run this command on a machine with a connection.") from None
    # safetensors refuses the shared storage of tied weights.
    tensors = {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in backbone.model.state_dict().items()
    }
    return safetensors.torch.save(tensors)
