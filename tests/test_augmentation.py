import numpy as np
import pytest
import torch
from helpers import TINY, TINY_FLAGS, make_arrays, train_tiny_model
from PIL import Image, ImageDraw, ImageFilter
from sklearn.datasets import load_digits

import tailwise
from tailwise.config import find_recipe
from tailwise.config.serialization import to_toml
from tailwise.config.train_config import RecipeOptions
from tailwise.data.imbalance import draw_imbalanced
from tailwise.data.readers.sources import read_data
from tailwise.methods import Mixup
from tailwise.methods.transforms import Distort
from tailwise.workflows.recipe_selection import select_recipe

SIDE = 32
ANGLES = np.linspace(0, 2 * np.pi, 40)
CIRCLE = np.c_[np.cos(ANGLES), np.sin(ANGLES)]
SQUARE = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
RIGHT_ARROW = np.array([(-1, -1), (1, 0), (-1, 1)])


def draw_polygon(rng, vertices, jitter=0.05):
    """A dark shape on a light background. Vertices are fractions of the side, from the centre."""
    image = Image.new("RGB", (4 * SIDE, 4 * SIDE), tuple(rng.integers(200, 255, 3)))
    points = (vertices + 0.5 + rng.uniform(-jitter, jitter, 2)) * 4 * SIDE
    ImageDraw.Draw(image).polygon(points.ravel().tolist(), fill=tuple(rng.integers(0, 60, 3)))
    return np.asarray(image.reduce(4)) + rng.normal(0, 4, (SIDE, SIDE, 3))


def draw_texture(rng, mean=128, deviation=20, color=(0, 0, 0), exposure_deviation=10):
    gray = rng.normal(rng.normal(mean, exposure_deviation), deviation, (SIDE, SIDE, 1))
    return gray + color


def draw_tinted(rng, label):
    return draw_texture(rng, color=(2 * label - 1) * np.array([4, 0, -4]))


def draw_blurred(rng, label):
    image = Image.fromarray(draw_texture(rng, deviation=30).clip(0, 255).astype(np.uint8))
    return np.asarray(image.filter(ImageFilter.GaussianBlur((0.45, 0.6)[label])))


def draw_bar(rng, label):
    angle = rng.normal(0.08 * label, 0.01)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return draw_polygon(rng, SQUARE * (0.35, 0.08) @ rotation)


def draw_defect(rng, label):
    pixels, (top, left) = draw_texture(rng, deviation=8), rng.integers(4, SIDE - 7, 2)
    pixels[top : top + 3, left : left + 3] -= 70 * label
    return pixels


def draw_shape(rng, label):
    """0 is a left arrow, 1 a right arrow, and each other label a shape with mirror symmetry."""
    if label < 2:
        return draw_polygon(rng, 0.3 * RIGHT_ARROW * (2 * label - 1, 1))
    angles, radii = np.linspace(0, np.pi, 7), np.random.default_rng(label).uniform(0.12, 0.4, 7)
    half = np.c_[np.sin(angles) * radii, np.cos(angles) * radii]
    return draw_polygon(rng, np.r_[half, half[::-1] * (-1, 1)])


def draw_scene(rng, label):
    """Smooth random content, unrelated to the label."""
    coarse = Image.fromarray(rng.integers(0, 256, (4, 4, 3), dtype=np.uint8))
    return np.asarray(coarse.resize((SIDE, SIDE), Image.Resampling.BICUBIC))


def make_dataset(draw, counts, seed=0):
    rng, labels = np.random.default_rng(seed), np.repeat(np.arange(len(counts)), counts)
    return np.stack([draw(rng, label) for label in labels]).clip(0, 255).astype(np.uint8), labels


class NoteRecorder(tailwise.Progress):
    def __init__(self):
        self.notes = []

    def note(self, message):
        self.notes.append(message)


def select_scratch_recipe(data, progress=None, **options):
    images = read_data(data).splits["train"]
    options = RecipeOptions(from_scratch=True, **options)
    return select_recipe(options, images, progress or NoteRecorder())


def get_exemptions(phase):
    exemptions = dict(phase.augment.options.get("exempt_classes", {}))
    if "exempt_classes" in phase.mix.options:
        exemptions["cutmix"] = phase.mix.options["exempt_classes"]
    return exemptions


# Each pair of classes differs by less than the range of the operation, and in nothing else.
CONFUSABLE_PAIRS = {
    "tint": draw_tinted,
    "brightness": lambda rng, label: draw_texture(rng, 120 + 18 * label, exposure_deviation=3),
    "contrast": lambda rng, label: draw_texture(rng, deviation=20 + 5 * label),
    "saturation": lambda rng, label: draw_texture(
        rng, color=rng.permutation([1, 0, -1]) * (40 + 10 * label), exposure_deviation=5
    ),
    "sharpen": draw_blurred,
    "zoom": lambda rng, label: draw_polygon(rng, CIRCLE * rng.normal(0.25 + 0.04 * label, 0.005)),
    "shift": lambda rng, label: draw_polygon(rng, CIRCLE * 0.1 + (0, 0.1 * label), jitter=0.02),
    "turn": draw_bar,
    "cutmix": draw_defect,
}


@pytest.mark.parametrize("operation", CONFUSABLE_PAIRS)
def test_both_classes_skip_the_operation_that_confuses_them(operation):
    recipe = select_scratch_recipe(make_dataset(CONFUSABLE_PAIRS[operation], [40, 8]))
    assert [get_exemptions(phase)[operation] for phase in recipe.phases] == [[0, 1]] * 3
    if operation == "shift":
        assert not recipe.network.nudge
    if operation in ("zoom", "sharpen"):
        assert recipe.phases[0].augment.options["scale"] == 1


@pytest.mark.parametrize(
    "counts", [[8, 8, 45, 45], [2, 2, 45, 45], [3, 5, 45, 45], [2, 2, *[4] * 198]], ids=str
)
def test_only_the_rare_arrows_skip_the_flip(counts):
    recipe = select_scratch_recipe(make_dataset(draw_shape, counts))
    assert get_exemptions(recipe.phases[-1])["flip"] == [0, 1]
    assert not recipe.network.mirror


def test_a_tint_restricts_nothing_else():
    def draw(rng, label):
        return draw_tinted(rng, label) if label < 2 else draw_polygon(rng, 0.3 * SQUARE)

    progress = NoteRecorder()
    recipe = select_scratch_recipe(make_dataset(draw, [30, 4, 30]), progress)
    assert get_exemptions(recipe.phases[0]) == {"tint": [0, 1]}
    assert (recipe.network.mirror, recipe.network.nudge) == (True, True)
    assert recipe.phases[0].augment.options["scale"] == 0.75
    assert [note.splitlines()[1:] for note in progress.notes] == [["  tint for '0', '1'"]]


@pytest.mark.parametrize(("draw", "operation"), [(draw_shape, "flip"), (draw_tinted, "tint")])
def test_mislabelled_images_do_not_hide_a_confusion(draw, operation):
    pixels, labels = make_dataset(draw, [24, 12])
    labels[[0, 1, -1]] = [1, 1, 0]
    assert get_exemptions(select_scratch_recipe((pixels, labels)).phases[0])[operation] == [0, 1]


def test_digits_are_not_mirrored_at_test_time():
    digits = load_digits()
    recipe = select_scratch_recipe((digits.images / 16, digits.target))
    assert {2, 5} <= set(get_exemptions(recipe.phases[0])["flip"])
    assert not recipe.network.mirror


@pytest.mark.parametrize("copy_count", [0, 1, 3])
def test_unrelated_images_and_their_copies_restrict_nothing(copy_count):
    pixels, labels = make_dataset(draw_scene, [2, 3, 4, 6, 12] * 4)
    copies = [pixels * 0.95, pixels[:, :, ::-1], pixels[:, :, ::-1] * 0.9][:copy_count]
    data = np.concatenate([pixels, *copies]).astype(np.uint8), np.tile(labels, 1 + copy_count)
    progress = NoteRecorder()
    recipe = select_scratch_recipe(data, progress)
    assert (get_exemptions(recipe.phases[0]), progress.notes) == ({}, [])
    assert (recipe.network.mirror, recipe.network.nudge) == (True, True)


def test_copies_do_not_hide_mirrored_classes():
    pixels, labels = make_dataset(draw_shape, [3, 3, 20])
    data = np.concatenate([pixels, pixels, pixels * 0.9]).astype(np.uint8), np.tile(labels, 3)
    assert get_exemptions(select_scratch_recipe(data).phases[0])["flip"] == [0, 1]


def test_cifar_10_lt_keeps_every_augmentation(cifar10):
    images = draw_imbalanced(read_data(cifar10).splits["train"], "lt:100")
    images = images.take(np.r_[: len(images) - 1000 : 20, len(images) - 1000 : len(images)])
    recipe = select_recipe(RecipeOptions(from_scratch=True), images)
    assert get_exemptions(recipe.phases[0]) == {}


def test_the_decision_ignores_the_order_of_the_images_and_the_seed():
    # Only 64 images per class are sampled, and a fifth of these are unlike the rest.
    def draw(rng, label):
        return draw_scene(rng, label) if rng.random() < 0.2 else draw_tinted(rng, label)

    pixels, labels = make_dataset(draw, [200, 200])
    by_roughness = np.argsort(np.abs(np.diff(pixels.astype(int), axis=1)).mean(axis=(1, 2, 3)))
    recipes = []
    for seed, order in enumerate([by_roughness, by_roughness[::-1]]):
        torch.manual_seed(seed)
        recipes.append(select_scratch_recipe((pixels[order], labels[order])))
    assert recipes[0] == recipes[1]
    assert get_exemptions(recipes[0].phases[0])["tint"] == [0, 1]


@pytest.mark.parametrize(
    ("draw", "settings", "operation"),
    [
        (draw_shape, {"flip": True}, "flip"),
        (draw_tinted, {"tint": 0.25}, "tint"),
        (CONFUSABLE_PAIRS["contrast"], {"augment.jitter": 0.1}, "contrast"),
        (draw_defect, {"cutmix": 1.0}, "cutmix"),
    ],
)
def test_an_explicit_setting_applies_to_every_class(draw, settings, operation):
    progress = NoteRecorder()
    recipe = select_scratch_recipe(make_dataset(draw, [12, 8]), progress, settings=settings)
    assert not any(operation in get_exemptions(phase) for phase in recipe.phases)
    assert operation not in "".join(progress.notes)


def test_explicit_views_and_single_phases_win():
    settings = {"mirror": True, "nudge": False, "phases.3.augment.flip": True}
    progress = NoteRecorder()
    recipe = select_scratch_recipe(make_dataset(draw_shape, [4, 4]), progress, settings=settings)
    assert ["flip" in get_exemptions(phase) for phase in recipe.phases] == [True, True, False]
    assert (recipe.network.mirror, recipe.network.nudge) == (True, False)
    assert "test-time" not in progress.notes[0]


def test_published_recipes_keep_their_augmentation():
    recipe = select_scratch_recipe(make_dataset(draw_shape, [4, 4]), recipe="ce")
    assert recipe == find_recipe("ce")


def test_exemptions_survive_toml(tmp_path):
    recipe = select_scratch_recipe(make_dataset(draw_shape, [4, 4]))
    assert get_exemptions(recipe.phases[0])["flip"] == [0, 1]
    (tmp_path / "recipe.toml").write_text(to_toml(recipe))
    assert find_recipe(tmp_path / "recipe.toml") == recipe


@pytest.mark.parametrize(
    ("exempt_classes", "message"),
    [
        ({"hue": [0]}, "names 'hue'"),
        ({"flip": [2]}, "from 0 to 1"),
        ({"flip": 1}, "exempt_classes.flip must be a list"),
    ],
)
def test_invalid_exemptions_are_named(exempt_classes, message):
    with pytest.raises(tailwise.ConfigError, match=message):
        train_tiny_model(make_arrays([4, 4]), settings={"augment.exempt_classes": exempt_classes})


@pytest.mark.parametrize(
    ("option", "operations"),
    [
        *((name, [name]) for name in ("flip", "shift", "zoom", "turn", "sharpen", "tint")),
        ("jitter", ["saturation", "contrast", "brightness"]),
    ],
)
def test_distort_leaves_exactly_the_exempt_classes_unchanged(option, operations):
    options = {"shift": 0, "zoom": 0, "turn": 0, "jitter": 0, "flip": False, option: 0.5}
    distort = Distort(16, [1, 1], **options, exempt_classes=dict.fromkeys(operations, (1,)))
    pixels, labels = torch.rand(40, 3, 16, 16), torch.arange(40) % 2
    is_changed = (distort(pixels, labels) - pixels).abs().amax(dim=(1, 2, 3)) > 1e-5
    assert is_changed[labels == 0].any()
    assert not is_changed[labels == 1].any()


def test_cutmix_neither_pastes_into_nor_copies_from_exempt_classes():
    labels = torch.arange(60) % 3
    pixels = labels.float().view(-1, 1, 1, 1).expand(-1, 3, 16, 16)
    mixed, _ = Mixup(alpha=50, cutmix=1, exempt_classes=(2,))(pixels, labels)
    assert (mixed[labels == 2] == 2).all()
    assert mixed[labels == 0].unique().tolist() == [0, 1]


def test_a_slight_tint_is_learned():
    data = {"train": make_dataset(draw_tinted, [60, 60])}
    model = tailwise.train(data, from_scratch=True, epochs=10, settings=TINY, report=False)
    assert model.evaluate(make_dataset(draw_tinted, [50, 50], seed=1)).balanced_accuracy >= 0.95


def test_rare_arrows_are_told_apart(run_cli, tmp_path):
    for seed, (split, counts) in enumerate({"train": [8, 8, 45, 45], "test": [10] * 4}.items()):
        pixels, labels = make_dataset(draw_shape, counts, seed)
        for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
            directory = tmp_path / "data" / split / str(label)
            directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(directory / f"{index}.png")
    flags = [*TINY_FLAGS, "--epochs", 30, "--no-report", "--out", tmp_path / "model"]
    # Mirroring would halve the recall of both arrows, for 75% in all.
    assert run_cli("train", tmp_path / "data", *flags)["metrics"]["balanced_accuracy"] >= 0.95
