import itertools
import subprocess
import sys

import pytest
import torch
from helpers import make_arrays, train_tiny_model

from tailwise import ConfigError
from tailwise.config import ComponentConfig, NetworkSpec, find_recipe, list_recipes
from tailwise.config.overrides import with_settings
from tailwise.config.presets import (
    PRESETS,
    DataShape,
    build_pretrained_recipe,
    build_scratch_recipe,
)
from tailwise.config.serialization import to_toml
from tailwise.models.factory import create_network
from tailwise.training.registry import build_component
from tailwise.training.step_schedule import StepSchedule


@pytest.mark.parametrize(("class_count", "parameter_count"), [(10, 464_154), (100, 470_004)])
def test_resnet_32_has_the_published_size(class_count, parameter_count):
    spec = NetworkSpec(backbone="resnet32", image_size=32)
    network = create_network(spec, class_count, load_pretrained=False)
    assert sum(weight.numel() for weight in network.parameters()) == parameter_count


@pytest.mark.parametrize(
    "name",
    [
        *list_recipes(),
        "vs-tla-adrw-mixup-dra-sam",
        "ldam-drs-wrm",
        "ce-sam",
        "crt-dra",
        "ce-drw+lws",
        "ce-drs-m2m",
    ],
)
def test_every_recipe_trains(name):
    options = {"backbone": "test_vit", "from_scratch": True} if name == "lift" else {}
    model = train_tiny_model(make_arrays([12, 5, 2]), recipe=name, epochs=5, **options)
    history = model.records["history.csv"].decode().splitlines()[1:]
    assert {row.split(",")[1] for row in history} == {
        str(n + 1) for n in range(len(find_recipe(name).phases))
    }


def test_every_combination_round_trips_through_toml(tmp_path):
    for name_parts in itertools.product(
        list_recipes(), ("", "-mixup"), ("", "-dra", "-git"), ("", "-sam")
    ):
        recipe = find_recipe("".join(name_parts))
        (tmp_path / "copy.toml").write_text(to_toml(recipe))
        assert find_recipe(tmp_path / "copy.toml", "imagenet") == recipe


def test_suffixes_compose():
    early, late = find_recipe("vs-tla-adrw-mixup-dra-sam").phases
    assert (early.until, early.mix.name, early.perturb, early.weights) == (0.8, "mixup", None, None)
    assert (late.mix, late.perturb.name, late.weights.name) == (None, "dra", "power")
    assert early.loss.options["gamma"] > 0
    assert "gamma" not in late.loss.options
    assert (early.step.options["radius"], late.step.options["radius"]) == (0.1, 0.2)
    assert find_recipe("la-dra", "tiny-imagenet").phases[0].until == 0.9


def test_the_cifar_protocol_epoch_by_epoch():
    recipe = find_recipe("ce-drw")
    step_schedule, schedule = (
        StepSchedule(recipe, 12_406),
        build_component("schedule", recipe.schedule),
    )
    epochs = {
        s.epoch + 1: (
            s.phase,
            {round(schedule(*step_schedule.get_position(s.phase, n)), 9) for n in s.steps},
        )
        for s in step_schedule.segments
    }
    assert len(step_schedule.batches) == 97
    assert [epochs[e] for e in (1, 5, 160, 161, 180, 181, 200)] == [
        (0, {0.2}), (0, {1}), (0, {1}), (1, {0.01}), (1, {0.01}), (1, {1e-4}), (1, {1e-4}),
    ]  # fmt: skip


def test_a_short_run_still_warms_up():
    schedule = build_component("schedule", find_recipe("ce").schedule)
    assert [schedule(done, 10) for done in (0, 0.125, 0.25)] == pytest.approx([0.05, 0.55, 1])


def test_settings_reach_the_right_phase():
    settings = {
        "gamma": 0.3,
        "loss.tau": 2,
        "lr": 0.5,
        "phases.2.sampler": "balanced",
        "head": "cosine",
    }
    recipe = with_settings(find_recipe("vs-tla-adrw"), settings)
    assert [phase.loss for phase in recipe.phases] == [
        ComponentConfig("vs", {"gamma": 0.3, "tau": 2}),
        ComponentConfig("la", {"tau": 2}),
    ]
    assert [phase.sampler.name for phase in recipe.phases] == ["shuffle", "balanced"]
    assert (recipe.optimizer.options["lr"], recipe.network.head) == (0.5, "cosine")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"loss.margin": 3}, "no setting 'margin'"),
        ({"lr": "high"}, "must be a number"),
        ({"lr": -1}, "learning rate"),
        ({"perturb.keep_from": 10}, "keep_from"),
        ({"sampler": "random"}, "shuffle, balanced"),
        ({"head": "linear"}, "needs cosines"),
        ({"phases.1.until": 1}, "must increase"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        train_tiny_model(make_arrays([4, 4]), recipe="ldam-dra", settings=settings)


def test_the_short_protocol_holds_every_method_to_its_settings():
    def get_settings(name):
        recipe = find_recipe(name, "short")
        return recipe.epochs, recipe.network.backbone, recipe.optimizer, recipe.schedule

    assert [name for name in list_recipes() if get_settings(name) != get_settings("ce")] == ["lift"]
    assert find_recipe("ldam", "short").network.head == "cosine"
    assert find_recipe("mfw", "cifar").epochs == 300


def test_test_time_views():
    spec = NetworkSpec(backbone="fast", image_size=8, widths=(24,), mirror=True, nudge=True)
    network = create_network(spec, 2, load_pretrained=False)
    ramp = torch.arange(4.0) + 10 * torch.arange(4.0)[:, None]
    rows = [view[0, 0, 1].tolist() for view in network.create_views(ramp[None, None])]
    assert rows[:3] == [[10, 11, 12, 13], [1, 0, 1, 2], [21, 22, 23, 22]]
    assert rows[3:] == [row[::-1] for row in rows[:3]]


def test_presets_follow_the_data():
    small, large = (
        DataShape(image_count=n, class_count=10, median_side=500) for n in (500, 500_000)
    )
    for preset in PRESETS:
        assert (
            build_scratch_recipe(preset, small).epochs > build_scratch_recipe(preset, large).epochs
        )
        assert (
            build_pretrained_recipe(preset, small).network.image_size
            > build_pretrained_recipe(preset, large).network.image_size
        )


@pytest.mark.parametrize("arguments", [["--help"], ["recipes", "la-dra"]])
def test_light_commands_do_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "tailwise", *arguments]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "typer" in imported
    assert "torch" not in imported


@pytest.mark.parametrize(
    ("class_count", "expected"),
    [(10, (0.3, 0, 0.5, False)), (100, (0.4, 0.1, 0.2, True)), (1000, (0.3, 0, 0.05, True))],
)
@pytest.mark.parametrize("name", ["mislas", "ce+mislas"])
def test_mislas_uses_the_published_values_for_the_class_count(name, class_count, expected):
    phase = find_recipe(name, class_count=class_count).phases[-1]
    smoothing, head_rate = phase.loss.options, phase.objective.options["head_rate"]
    assert (smoothing["head"], smoothing["tail"], head_rate, phase.statistics) == expected


@pytest.mark.parametrize(("class_count", "expected"), [(10, 1), (100, 4)])
def test_glmc_uses_the_published_consistency_weight(class_count, expected):
    (phase,) = find_recipe("glmc", class_count=class_count).phases
    assert phase.objective.options["consistency"] == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (0.15, 1.25, 1.25, 0.75, 0.01)),
        ({"class_count": 100}, (0.05, 1, 0.75, 0.25, 0.01)),
        ({"protocol": "short"}, (0.05, 1, 1, 0.15, 0.005)),
        ({"epochs": 20, "class_count": 100}, (0.05, 1, 1, 0.15, 0.005)),
        ({"protocol": "short", "epochs": 200}, (0.15, 1.25, 1.25, 0.75, 0.01)),
    ],
)
def test_defaults_depend_on_the_run_length_and_the_class_count(options, expected):
    early, late = find_recipe("vs-tla-adrw-dra", **options).phases
    assert (
        early.loss.options["gamma"], early.loss.options["tau"], late.loss.options["tau"],
        late.weights.options["nu"], late.perturb.options["movement"],
    ) == expected  # fmt: skip


def test_training_selects_defaults_from_its_data_and_epochs():
    model = train_tiny_model(make_arrays([2] * 32), recipe="vs-tla-adrw", epochs=2)
    assert model.metadata.recipe["phases"][1]["weights"]["nu"] == 0.15
    model = train_tiny_model(make_arrays([2] * 32), recipe="glmc", epochs=1)
    assert model.metadata.recipe["phases"][0]["objective"]["consistency"] == 4
