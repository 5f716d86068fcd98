"""Recipe lookup: a published name with its suffixes, or a TOML file."""

import math
import re
import tomllib
from dataclasses import replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from tailwise.common.errors import ConfigError, suggest_name
from tailwise.config.overrides import with_settings
from tailwise.config.recipe import ComponentConfig, Phase, Recipe
from tailwise.config.serialization import parse_config_value

SUFFIXES = {
    "mixup": "Mixup, until a perturbation starts.",
    "dra": "Distributionally robust augmentation after the switch.",
    "wrm": "Wasserstein robust training after the switch.",
    "m2m": "Common images turned into rare ones after the switch; trains a teacher.",
    "git": "Rare images in generated styles after the switch; trains a generator.",
    "sam": "Sharpness-aware steps, with a wider radius after the switch.",
}
_NAME_PATTERN = re.compile(
    r"(?P<base>.*?)(?P<mixup>-mixup)?(?:-(?P<perturb>dra|wrm|m2m|git))?(?P<sam>-sam)?"
)
_PERTURBATIONS = {
    "dra": ComponentConfig("dra", {"movement": 0.01, "beta": 0.5}),
    "wrm": ComponentConfig("wrm", {"movement": 0.01}),
    "m2m": ComponentConfig("m2m"),
    "git": ComponentConfig("git"),
}
# A short run does not memorise its rare classes, so it needs less perturbation.
_SHORT_RUN_MAX_EPOCHS, _SHORT_RUN_MOVEMENT = 54, 0.005
# DDC's radii for CIFAR-10-LT, before and after the switch.
_SAM_RADII = (0.1, 0.2)


@cache
def _load_tables(file: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath(file).read_text(encoding="utf-8"))


def list_recipes() -> dict[str, str]:
    """The published recipes' names and summaries. Each also takes the `SUFFIXES`."""
    return {name: table["summary"] for name, table in _load_tables("published.toml").items()}


def find_recipe(
    name: str | Path, protocol: str = "cifar", *, class_count: int = 10, epochs: int | None = None
) -> Recipe:
    """Build the recipe ``name`` under ``protocol``.

    Args:
        name: A published name with optional suffixes, ``X+Y``, or the path of a TOML file.
        protocol: Supplies every setting that the recipe omits.
        class_count: The number of classes. It selects among a published recipe's defaults.
        epochs: The length of the run, if the caller overrides the recipe's. It selects among
            the defaults too, and does not change the result's ``epochs``.
    """
    protocols = _load_tables("protocols.toml")
    if protocol not in protocols:
        raise ConfigError(f"--protocol must be one of {', '.join(protocols)}, not {protocol!r}.")
    if isinstance(name, Path) or name.lower().endswith(".toml"):
        return _load_recipe_file(Path(name), protocols[protocol])
    if "+" in name:
        features, head = (
            find_recipe(operand, protocol, class_count=class_count, epochs=epochs)
            for operand in name.split("+", 1)
        )
        return _combine_recipes(name, features, head)
    match = _NAME_PATTERN.fullmatch(name.lower())
    published = _load_tables("published.toml")
    if match is None or match["base"] not in published:
        raise ConfigError(
            f"There is no recipe {name!r}.{suggest_name(name, published)} `tailwise recipes` lists "
            "them; the suffixes are -mixup, then one of -dra, -wrm, -m2m and -git, then -sam."
        )
    table = {**published[match["base"]], "name": name.lower()}
    variants = table.pop("variants", [])
    if protocols[protocol].get("binding"):
        table = _strip_training_settings(table)
    recipe = _apply_protocol(table, protocols[protocol])
    run_epochs = epochs or recipe.epochs
    for variant in variants:
        has_enough_classes = class_count >= variant.get("min_classes", 0)
        if has_enough_classes and run_epochs <= variant.get("max_epochs", math.inf):
            recipe = with_settings(recipe, variant["settings"])
    recipe = _apply_suffixes(recipe, match, protocols[protocol]["switch"])
    if match["perturb"] in ("dra", "wrm") and run_epochs <= _SHORT_RUN_MAX_EPOCHS:
        return with_settings(recipe, {"perturb.movement": _SHORT_RUN_MOVEMENT})
    return recipe


def _strip_training_settings(table: dict[str, Any]) -> dict[str, Any]:
    """Remove the paper's backbone and training settings, unless the backbone is pretrained."""
    network = table.get("network", {})
    if network.get("pretrained"):
        return table
    settings = ("epochs", "batch_size", "optimizer", "schedule")
    return {
        **{key: value for key, value in table.items() if key not in settings},
        "network": {key: value for key, value in network.items() if key != "backbone"},
    }


def _combine_recipes(name: str, features: Recipe, head: Recipe) -> Recipe:
    """``X+Y`` is the features of X with the further stages of Y, as in ``ce-drw+crt``."""
    stages = tuple(phase for phase in head.phases if phase.until > 1)
    if not (stages or head.finish):
        raise ConfigError(f"{head.name} has no second stage to add. Use crt, lws, tau-norm or ncm.")
    return replace(
        features, name=name.lower(),
        summary=f"The features of {features.name} with the head of {head.name}.",
        phases=(*(phase for phase in features.phases if phase.until <= 1), *stages),
        finish=head.finish, assumes=head.assumes, posthoc_tau=0.0,
    )  # fmt: skip


def _load_recipe_file(path: Path, protocol: dict[str, Any]) -> Recipe:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return _apply_protocol({"name": path.stem, **table}, protocol)
    except (OSError, ValueError, ConfigError) as error:
        raise ConfigError(f"Cannot use the recipe {path}: {error}") from None


def _apply_protocol(table: dict[str, Any], protocol: dict[str, Any]) -> Recipe:
    merged = {"phases": [{}], **protocol, **table}
    switch, augment = merged.pop("switch"), merged.pop("augment")
    merged.pop("binding", None)
    network, phases = merged["network"], merged["phases"]
    if isinstance(network, dict):
        # A network with a backbone and an image_size inherits no protocol augmentation.
        if "network" in table and {"backbone", "image_size"} <= network.keys():
            augment = table.get("augment")
        else:
            merged["network"] = {**protocol["network"], **network}
    if isinstance(phases, list) and all(isinstance(phase, dict) for phase in phases):
        merged["phases"] = [
            {
                "augment": augment,
                **phase,
                **({"until": switch} if phase.get("until") == "switch" else {}),
            }
            for phase in phases
        ]
    return parse_config_value(Recipe, merged, "recipe")


def _apply_suffixes(recipe: Recipe, match: re.Match[str], switch: float) -> Recipe:
    phases = recipe.phases
    if len(phases) == 1 and (match["perturb"] or match["sam"]):
        phases = (replace(phases[0], until=switch), phases[0])

    def apply_to_phase(phase: Phase) -> Phase:
        is_late = phase.until > (1 if phases[-1].until > 1 else switch)
        if match["perturb"] and is_late:
            phase = replace(phase, mix=None, perturb=_PERTURBATIONS[match["perturb"]])
        elif match["mixup"] and phase.until <= 1:
            phase = replace(phase, mix=ComponentConfig("mixup", {"alpha": 1.0}))
        if match["sam"]:
            phase = replace(phase, step=ComponentConfig("sam", {"radius": _SAM_RADII[is_late]}))
        return phase

    suffixes = [suffix.lstrip("-") for suffix in match.groups()[1:] if suffix]
    summary = " ".join([recipe.summary, *(SUFFIXES[suffix] for suffix in suffixes)])
    return replace(recipe, summary=summary, phases=tuple(map(apply_to_phase, phases)))
