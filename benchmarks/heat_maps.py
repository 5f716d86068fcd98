"""How often the heat map's peak lies on a defect that was planted in a photo.

Usage: heat_maps.py DATA BACKBONE...

A BACKBONE is a timm model or a key of `OPTIONS`. Each is trained on 240 images of DATA's training
split, half of them with a spot or a scratch, and explains 100 others.
"""

import sys

import numpy as np
from PIL import Image, ImageDraw

import tailwise
from tailwise.data.readers.sources import read_data
from tailwise.data.resize import ResizeConfig

IMAGE_SIDE, DEFECT_SIDE, TOLERANCE = 160, 28, 6
TRAINING_LABELS = ["clean"] * 120 + ["spot", "scratch"] * 60
QUERY_LABELS = ["spot", "scratch"] * 50
OPTIONS = {
    "frozen": {"fine_tune": False},
    "max-pool": {
        "backbone": "vit_small_patch14_dinov2.lvd142m",
        "image_size": 112,
        "settings": {"depth": 8, "max_pool": True, "letterbox": 360},
    },
    "scratch": {"from_scratch": True, "epochs": 25},
}


def plant_defect(pixels, label, generator):
    """Return the image and the defect's centre."""
    image = Image.fromarray(pixels)
    draw = ImageDraw.Draw(image)
    left, top = generator.integers(IMAGE_SIDE - DEFECT_SIDE, size=2).tolist()
    if label == "spot":
        box = left, top, left + DEFECT_SIDE, top + DEFECT_SIDE
        draw.ellipse(box, fill=(110, 60, 20), outline=(230, 200, 120), width=3)
    elif label == "scratch":
        offsets = range(0, DEFECT_SIDE + 1, 4)
        points = [(left + x, top + int(generator.integers(DEFECT_SIDE))) for x in offsets]
        draw.line(points, fill="black", width=4)
        draw.line(points, fill="white", width=1)
    return np.asarray(image), (left + DEFECT_SIDE / 2, top + DEFECT_SIDE / 2)


def main(data, *backbones):
    photos, generator = read_data(data).splits["train"], np.random.default_rng(1)
    labels, training_count = TRAINING_LABELS + QUERY_LABELS, len(TRAINING_LABELS)
    indices = generator.choice(len(photos), len(labels), replace=False)
    planted = [
        plant_defect(photos.pixels(index, ResizeConfig(IMAGE_SIDE)), label, generator)
        for index, label in zip(indices, labels, strict=True)
    ]
    images, centres = map(np.array, zip(*planted, strict=True))
    for backbone in backbones:
        options = OPTIONS.get(backbone, {"backbone": backbone})
        training_data = images[:training_count], TRAINING_LABELS
        model = tailwise.train(training_data, preset="fast", report=False, **options)
        explanations = tailwise.explain(model, images[training_count:])
        peaks = IMAGE_SIDE * np.array([item.peak or (np.nan, np.nan) for item in explanations])
        distances = np.abs(peaks - centres[training_count:]).max(axis=1)
        is_correct = np.array([item.prediction.label for item in explanations]) == QUERY_LABELS
        hit_count = (distances[is_correct] <= DEFECT_SIDE / 2 + TOLERANCE).sum()
        print(f"{backbone}: on the defect in {hit_count} of {is_correct.sum()} correct predictions")


if __name__ == "__main__":
    main(*sys.argv[1:])
