"""Loads a user's weights into a timm model, and refuses those that do not fit it exactly.

timm converts other projects' tensor names and resizes position embeddings, but for a model
without a head it then ignores missing and unexpected tensors.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from tailwise.common.errors import ConfigError
from tailwise.models.weight_files import summarize_error

type StateDict = dict[str, Tensor]


def create_model_from_file(model_name: str, path: Path, options: Mapping[str, Any]) -> nn.Module:
    """Return a timm model in which every parameter comes from the file.

    Args:
        model_name: The timm model.
        path: A safetensors file or a PyTorch checkpoint.
        options: Keyword arguments of `timm.create_model`.

    Raises:
        ConfigError: If the file is unreadable, or its tensors do not fit the model.
    """
    with torch.device("meta"):
        template = timm.create_model(model_name, **options)
    expected = template.state_dict()
    tensors = _strip_prefix(_read_tensors(path), expected)
    # timm would resample these, and so accept a model of another patch size.
    resized_kernels = {
        name
        for name, tensor in tensors.items()
        if name.endswith(".weight") and tensor.ndim == 4 and name in expected
        if expected[name].ndim == 4 and tensor.shape != expected[name].shape
    }

    def create_error(reason: str) -> ConfigError:
        return ConfigError(
            f"--weights {path} does not hold weights of {model_name}: {reason}. "
            "Name the file's timm model with --backbone, or pass another file."
        )

    def check_tensors(converted: StateDict) -> None:
        if reason := _describe_mismatch(template, converted, resized_kernels):
            raise create_error(reason)

    overlay = {"state_dict": tensors, "custom_load": False}
    try:
        with _observe_loading(type(template), check_tensors):
            model: Any = timm.create_model(
                model_name, pretrained=True, pretrained_cfg_overlay=overlay, **options
            )
    except ConfigError:
        raise
    except Exception as error:  # a converter can fail in any way on another model's tensors
        reason = _describe_mismatch(template, tensors, resized_kernels) or summarize_error(error)
        raise create_error(reason) from None
    model.pretrained_cfg.pop("state_dict")  # a second copy of the weights
    return model


def _read_tensors(path: Path) -> StateDict:
    try:
        tensors = dict(_flatten_tensors(timm.models.load_state_dict(str(path), weights_only=True)))
    except Exception:  # the formats' errors share no base class, and advise unsafe unpickling
        tensors = {}
    if not tensors:
        raise ConfigError(
            f"--weights {path} cannot be read as tensors. It must be a complete .safetensors file, "
            "or a state_dict from torch.save; pickled Python objects are never loaded."
        )
    return tensors


def _flatten_tensors(
    checkpoint: Mapping[Any, Any], prefix: str = ""
) -> Iterator[tuple[str, Tensor]]:
    for key, value in checkpoint.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, Mapping):
            yield from _flatten_tensors(value, f"{prefix}{key}.")


def _strip_prefix(tensors: StateDict, expected: StateDict) -> StateDict:
    """Return the tensors under the prefix, if any, that has most of the ``expected`` names."""
    match_counts = Counter[str]()
    for name in tensors:
        starts = [0, *(index + 1 for index, character in enumerate(name) if character == ".")]
        match_counts.update(name[:start] for start in starts if name[start:] in expected)
    for prefix, match_count in match_counts.most_common(1):
        stripped = {
            name.removeprefix(prefix): tensor
            for name, tensor in tensors.items()
            if name.startswith(prefix)
        }
        # A few matches can be chance, in a format whose prefix timm's converters recognise.
        if 2 * match_count > min(len(expected), len(stripped)):
            return stripped
    return tensors


def _describe_mismatch(model: Any, tensors: StateDict, resized_names: set[str]) -> str:
    """Count the missing, mis-shaped and unexpected ``tensors``. Empty if there are none."""
    state = model.state_dict()
    # Old checkpoints lack these counters, which do not affect the output.
    required = [name for name in state if not name.endswith("num_batches_tracked")]
    missing = [name for name in required if name not in tensors]
    misshaped = [
        name
        for name in required
        if name in resized_names or (name in tensors and tensors[name].shape != state[name].shape)
    ]
    known = {*state, *dict(model.named_buffers())}
    unexpected = [
        name
        for name, tensor in tensors.items()
        if name not in known and tensor.is_floating_point() and _is_in_backbone(model, name)
    ]
    findings = {
        f"of the model's {len(required)} tensors missing": missing,
        "of the wrong shape": misshaped,
        "that the model does not have": unexpected,
    }
    return "; ".join(
        f"{len(names)} {finding} (first: {names[0]})"
        for finding, names in findings.items()
        if names
    )


def _is_in_backbone(model: Any, tensor_name: str) -> bool:
    """False for a classifier, an auxiliary head, or a module that a training script added."""
    classifiers = model.pretrained_cfg.get("classifier") or ()
    classifiers = [classifiers] if isinstance(classifiers, str) else classifiers
    attribute = tensor_name.partition(".")[0]
    is_head = attribute in {name.partition(".")[0] for name in classifiers}
    return hasattr(model, attribute) and not is_head and not attribute.lower().startswith("aux")


@contextmanager
def _observe_loading(
    model_class: type[nn.Module], observe: Callable[[StateDict], None]
) -> Iterator[None]:
    """Call ``observe`` before a ``model_class`` built by this thread loads a state dict.

    `timm.create_model` builds, converts and loads in one call, so only a hook that is attached
    during construction sees the converted tensors.
    """
    thread_id, hooked_models = threading.get_ident(), set[nn.Module]()

    def on_load(model: nn.Module, state_dict: StateDict, prefix: str, *_: object) -> None:
        if not prefix:
            observe(state_dict)

    def on_registration(parent: nn.Module, name: str, child: nn.Module) -> None:
        is_target = threading.get_ident() == thread_id and type(parent) is model_class
        if is_target and parent not in hooked_models:
            hooked_models.add(parent)
            hooks.enter_context(parent.register_load_state_dict_pre_hook(on_load))

    with ExitStack() as hooks, register_module_module_registration_hook(on_registration):
        yield
