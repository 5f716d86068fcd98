import numpy as np
import torch
from PIL import Image

import tailwise

TINY = {"widths": [24, 24], "image_size": 16}
TINY_FLAGS = ["--backbone", "fast", "--set", "widths=[24, 24]", "--image-size", "16"]
COLOURS = [(200, 60, 60), (60, 200, 60), (60, 60, 200), (200, 200, 60)]


def make_noisy_image(colour, generator, size=(24, 20)):
    noise = generator.normal(0, 30, (size[1], size[0], 3))
    return (np.array(colour) + noise).clip(0, 255).astype(np.uint8)


def make_photo(generator, size=(96, 72)):
    """A smooth random image, which survives resizing and JPEG compression as a photo does."""
    cells = Image.fromarray(generator.integers(256, size=(6, 8, 3), dtype=np.uint8))
    return cells.resize(size, Image.Resampling.BICUBIC)


def write_classes(directory, counts, seed=0):
    generator = np.random.default_rng(seed)
    for index, (name, count) in enumerate(counts.items()):
        (directory / name).mkdir(parents=True)
        for number in range(count):
            pixels = make_noisy_image(COLOURS[index % len(COLOURS)], generator)
            Image.fromarray(pixels).save(directory / name / f"{number}.png")
    return directory


def make_arrays(counts, seed=0):
    generator = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(counts)), counts)
    return np.stack(
        [make_noisy_image(COLOURS[label % 4], generator, (16, 16)) for label in labels]
    ), labels


def train_tiny_model(data, **options):
    """Trains a tiny network; from scratch with the fast preset unless a recipe is named."""
    defaults = {"epochs": 2, "report": False, "backbone": "fast"}
    if "recipe" not in options:
        defaults["preset"] = "fast"
    settings = {**TINY, **options.pop("settings", {})}
    return tailwise.train(data, **{**defaults, **options}, settings=settings)


def have_same_weights(first, second):
    a, b = first.network.state_dict(), second.network.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)
