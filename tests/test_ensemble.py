import numpy as np
import pytest
import torch
from helpers import make_arrays, train_tiny_model
from torch import nn

import tailwise
from tailwise import ConfigError
from tailwise.config.presets import DataShape, build_scratch_recipe
from tailwise.models.ensemble import Ensemble


def create_multiplying_ensemble(*factors):
    members = [nn.Conv2d(1, 1, 1, bias=False) for _ in factors]
    for member, factor in zip(members, factors, strict=True):
        nn.init.constant_(member.weight, factor)
    return Ensemble(members)


def test_members_train_on_their_own_shards_and_predict_jointly():
    ensemble, images = create_multiplying_ensemble(1, 10), torch.arange(1.0, 6).view(5, 1, 1, 1)
    features = ensemble(images).flatten(1)
    assert features.tolist() == [[1, 0], [2, 0], [3, 0], [0, 40], [0, 50]]
    features.sum().backward()
    assert [member.weight.grad.item() for member in ensemble] == [1 + 2 + 3, 4 + 5]
    assert ensemble.eval()(images[:2]).flatten(1).tolist() == [[0.5, 5], [1, 10]]


@pytest.mark.parametrize(
    ("images", "options", "members"),
    [
        (500, {}, 4),
        (25_000, {}, 2),
        (500_000, {}, 1),
        (500, {"epochs": 130}, 2),
        (500, {"backbone": "resnet32"}, 1),
    ],
)
def test_best_has_as_many_members_as_can_converge(images, options, members):
    shape = DataShape(image_count=images, class_count=10, median_side=32)
    recipe = build_scratch_recipe("best", shape, **options)
    assert recipe.network.members == members
    assert recipe.batch_size == members * build_scratch_recipe("standard", shape).batch_size


def test_best_trains_an_ensemble_that_is_saved_and_exported_whole(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    train_tiny_model(make_arrays([20, 9, 6]), preset="best", epochs=120, out=tmp_path / "model")
    model, (images, labels) = tailwise.load(tmp_path / "model"), make_arrays([5, 5, 5], seed=1)
    assert model.metadata.network.members == 2
    assert np.array_equal(model.probabilities(images).argmax(axis=1), labels)
    model.export(tmp_path / "model.onnx")
    # Blends of two classes have unsaturated probabilities, which a missing member would change.
    blends = images[:5] // 2 + images[5:10] // 2
    pixels = blends.transpose(0, 3, 1, 2).astype(np.float32) / 255
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (exported,) = session.run(["probabilities"], {"pixels": pixels})
    np.testing.assert_allclose(exported, model.probabilities(blends), rtol=1e-2)


def test_a_batch_too_small_to_shard_trains_every_member():
    ensemble, images = create_multiplying_ensemble(1, 10), torch.arange(1.0, 4).view(3, 1, 1, 1)
    features = ensemble(images).flatten(1)
    assert features.tolist() == [[0.5, 5], [1, 10], [1.5, 15]]
    features.sum().backward()
    assert [member.weight.grad.item() for member in ensemble] == [(1 + 2 + 3) / 2] * 2


def test_an_ensemble_learns_with_a_last_batch_of_one_image_per_member():
    # Three stages leave one value per channel, for which batch norm has no variance.
    settings = {"members": 3, "batch_size": 8, "widths": [24, 24, 24]}
    model = train_tiny_model(make_arrays([12, 7]), settings=settings, epochs=8, calibrate=False)
    images, labels = make_arrays([4, 4], seed=1)
    assert np.array_equal(model.probabilities(images).argmax(axis=1), labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"members": 0}}, "members must be from 1 to 64"),
        ({"settings": {"members": 2}, "backbone": "resnet32"}, "Only the fast network"),
        ({"settings": {"members": 2}, "recipe": "mfw"}, "members = 1"),
        ({"settings": {"epochs": "many"}}, "epochs must be a whole number"),
    ],
)
def test_invalid_settings_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        train_tiny_model(make_arrays([6, 4]), **options)
