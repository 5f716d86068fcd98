"""Finds the file that holds a timm model's weights: under ``--weights``, or on the hub."""

import shlex
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tailwise.common.cache import compute_digest
from tailwise.common.errors import ConfigError, suggest_name
from tailwise.common.files import compute_file_digest
from tailwise.config import NetworkSpec

if TYPE_CHECKING:
    from timm.models import PretrainedCfg

_HUB_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")
# Behind a mirror, HF_HUB_ETAG_TIMEOUT may be decades, which overflows when the client connects.
_MAX_HUB_TIMEOUT_SECONDS = 86_400


class DownloadError(ConfigError):
    """Published weights could not be downloaded."""


def get_pretrained_config(model_name: str) -> PretrainedCfg:
    """Return timm's preprocessing and weight source for ``model_name``, with or without a tag."""
    import timm  # takes over a second, and the built-in backbones do not need it

    # A name with a source, like hf-hub:x, could not be rebuilt offline from a saved model.
    if ":" in model_name or not timm.is_model(model_name):
        suggestion = suggest_name(model_name, timm.list_models())
        raise ConfigError(
            f"The backbone {model_name!r} is unknown.{suggestion} "
            "Use resnet32, fast, or the name of a timm model."
        )
    current_name = timm.models.get_deprecated_models().get(model_name) or model_name
    try:
        return timm.get_pretrained_cfg(current_name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        raise ConfigError(f"{error} Check the part of --backbone after the dot.") from None


def get_weights_file_name(model_name: str) -> str:
    """Return the model's file name in a weights directory. It includes the default tag."""
    architecture, tag = model_name.partition(".")[0], get_pretrained_config(model_name).tag
    return f"{architecture}.{tag}.safetensors" if tag else f"{architecture}.safetensors"


def format_download_advice(backbone_name: str, directory: str | Path = "weights") -> str:
    """Return a sentence that says how to get a weights directory for ``backbone_name``."""
    command = shlex.join(["tailwise", "download", "--backbone", backbone_name, "--out"])
    quoted = shlex.quote(str(directory))
    return (
        f"Run `{command} {quoted}` on a machine with a connection, copy that directory here, "
        f"and pass `--weights {quoted}` (weights= in Python)."
    )


def find_weights_files(backbone_name: str, weights: str | Path) -> list[Path]:
    """Return one file for each model of a backbone.

    Args:
        backbone_name: A timm model's name, or several joined by ``+``.
        weights: A weights directory. For a single model, also a file or a copy of its hub
            repository.
    """
    path, model_names = Path(weights), backbone_name.split("+")
    if not path.exists():
        raise ConfigError(f"--weights {path} does not exist.")
    if not path.is_dir():
        if len(model_names) > 1:
            raise ConfigError(
                f"--weights {path} is a file, which fits one model, but the backbone is "
                f"{backbone_name}. Name the file's model with --backbone, or use a directory. "
                + format_download_advice(backbone_name)
            )
        return [path]
    files = [path / get_weights_file_name(name) for name in model_names]
    if len(files) == 1:
        candidates = [*files, *(path / name for name in _HUB_FILE_NAMES)]
        files = [next(filter(Path.is_file, candidates), files[0])]
    if missing_names := [file.name for file in files if not file.is_file()]:
        raise ConfigError(
            f"--weights {path} lacks {' and '.join(missing_names)}. "
            + format_download_advice(backbone_name, path)
        )
    return files


def compute_weights_digest(spec: NetworkSpec) -> str | None:
    """Return a digest of the files under ``spec.weights`` that the backbone reads, if any."""
    if not spec.weights:
        return None
    files = find_weights_files(spec.backbone, spec.weights)
    return compute_digest(*map(compute_file_digest, files))


def fetch_published_weights(model_name: str) -> Path:
    """Return the cached file of a model's published weights, downloading it if necessary.

    Raises:
        DownloadError: If the file is neither cached nor reachable.
    """
    from timm.models._hub import download_cached_file

    config = get_pretrained_config(model_name)
    if not (config.hf_hub_id or config.url):
        raise ConfigError(
            f"timm has no pretrained weights for {model_name}. Pass a file with --weights, "
            "or train with --from-scratch (from_scratch=True in Python)."
        )
    try:
        if config.hf_hub_id:
            return _fetch_hub_file(config.hf_hub_id)
        return Path(download_cached_file(config.url or "", check_hash=False))
    except Exception as error:  # the HTTP clients' errors share no base class
        raise DownloadError(
            f"Could not download the pretrained weights of {model_name} ({summarize_error(error)})."
        ) from None


def summarize_error(error: Exception) -> str:
    """Return the first sentence of a library's error message, to quote in one of ours."""
    first_line = str(error).strip().partition("\n")[0]
    first_sentence = first_line.partition(". ")[0].rstrip(".")
    return textwrap.shorten(first_sentence, 300) or type(error).__name__


def _fetch_hub_file(repository: str) -> Path:
    import huggingface_hub as hub

    for file_name in _HUB_FILE_NAMES:
        if isinstance(cached_path := hub.try_to_load_from_cache(repository, file_name), str):
            return Path(cached_path)
    timeout = min(hub.constants.HF_HUB_ETAG_TIMEOUT, _MAX_HUB_TIMEOUT_SECONDS)
    hub.constants.HF_HUB_ETAG_TIMEOUT = timeout  # it overrides the argument of `hf_hub_download`
    for file_name in _HUB_FILE_NAMES:
        with suppress(hub.errors.RemoteEntryNotFoundError):
            # Without a connection this fails at once, where `hf_hub_download` keeps retrying.
            hub.get_hf_file_metadata(hub.hf_hub_url(repository, file_name), timeout=timeout)
            return Path(hub.hf_hub_download(repository, file_name))
    raise FileNotFoundError(f"{repository} has none of {', '.join(_HUB_FILE_NAMES)}")
