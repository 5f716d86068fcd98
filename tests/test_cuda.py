"""What only a GPU can show. The other tests also use one where there is one."""

import numpy as np
import pytest
import torch
from helpers import make_arrays, train_tiny_model

import tailwise
from tailwise.config import list_recipes

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

DATA = {"train": make_arrays([44, 16, 8]), "test": make_arrays([6, 6, 6], seed=1)}
SETTINGS = {"batch_size": 16}


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_learns(precision):
    model = train_tiny_model(DATA, epochs=10, precision=precision)
    assert model.training["metrics"]["balanced_accuracy"] == 1


@pytest.mark.parametrize("recipe", [*sorted(set(list_recipes()) - {"lift"}), "ce-m2m", "ce-git"])
def test_every_recipe_learns_the_colours(recipe):
    # The classes are separable, and a constant prediction scores a third.
    model = train_tiny_model(DATA, recipe=recipe, protocol="short", epochs=20, settings=SETTINGS)
    assert model.training["metrics"]["balanced_accuracy"] > 0.6


@pytest.mark.parametrize("recipe", ["ce", "la-dra-sam"])
def test_a_seed_repeats_its_run(recipe):
    first, second = (
        train_tiny_model(DATA, recipe=recipe, epochs=10, settings=SETTINGS) for _ in range(2)
    )
    images = DATA["test"][0]
    np.testing.assert_array_equal(first.probabilities(images), second.probabilities(images))


def test_a_model_from_the_gpu_predicts_the_same_on_the_cpu(tmp_path, pretrained_options):
    images = DATA["test"][0]
    for name, options in {
        "own": {"from_scratch": True, "epochs": 3},
        "frozen": pretrained_options,
    }.items():
        model = tailwise.train(DATA, out=tmp_path / name, **options)
        expected = tailwise.load(tmp_path / name, device="cpu").probabilities(images)
        np.testing.assert_allclose(model.probabilities(images), expected, atol=1e-5)


def test_a_run_leaves_the_generator_and_cudnn_unchanged(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    state = torch.cuda.get_rng_state()
    train_tiny_model(DATA)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert not torch.backends.cudnn.deterministic
