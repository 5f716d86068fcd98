"""Do held-out scores and prediction sets hold when near-duplicates are not declared?

    python benchmarks/near_duplicates.py groups DATA   # parquet files with a `group` column
    python benchmarks/near_duplicates.py copies DATA   # train/<class>/ and test/<class>/
    python benchmarks/near_duplicates.py plain DATA    # a training split, as it is

`groups` trains with and without the column. `copies` trains on the photos alone, and with two
altered copies of each, declared as groups or not. With --coverage, each model's prediction sets
are scored on the test split, which is used for nothing else.
"""

import argparse
import csv
import io
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from PIL import Image, ImageEnhance, ImageOps

import tailwise


def alter_image(image, generator):
    """A JPEG of ``image`` after each of five alterations, applied with probability 1/2."""
    mirror, rotate, crop, expose, resize = generator.random(5) < 0.5
    if mirror:
        image = ImageOps.mirror(image)
    if rotate:
        image = image.rotate(generator.uniform(-10, 10), Image.Resampling.BICUBIC)
    if crop:
        size = np.array(image.size) * generator.uniform(0.75, 0.95, 2)
        corner = (image.size - size) * generator.random(2)
        image = image.crop((*corner, *(corner + size)))
    if expose:
        image = ImageEnhance.Brightness(image).enhance(generator.uniform(0.7, 1.3))
    if resize:
        image = ImageOps.scale(image, generator.uniform(0.5, 0.9))
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=int(generator.integers(50, 95)))
    return encoded.getvalue()


def write_group_variants(data, directory):
    table = pq.read_table(sorted(data.glob("train*.parquet")))
    variants = {"declared groups": table, "no groups": table.drop_columns("group")}
    for name, variant in variants.items():
        (directory / name).mkdir()
        pq.write_table(variant, directory / name / "train.parquet")
    return {name: directory / name for name in variants}


def write_copy_variants(data, directory, per_class):
    generator = np.random.default_rng(0)
    originals, copies = [], []
    for class_directory in sorted((data / "train").resolve().iterdir()):
        for index, path in enumerate(sorted(class_directory.iterdir())):
            with Image.open(path) as image:
                # Every photo is altered, so that a copy does not depend on per_class.
                altered = [alter_image(image.convert("RGB"), generator) for _ in range(2)]
            if per_class is None or index < per_class:
                columns = (class_directory.name, f"photo{len(originals)}")
                originals.append((path, *columns))
                for content in altered:
                    copies.append((directory / f"{len(copies)}.jpg", *columns))
                    copies[-1][0].write_bytes(content)
    header = ("path", "label", "group")
    manifests = {
        "originals alone": [row[:2] for row in (header, *originals)],
        "copies, declared groups": [header, *originals, *copies],
        "copies, no groups": [row[:2] for row in (header, *originals, *copies)],
    }
    for name, rows in manifests.items():
        with (directory / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)
    return {name: directory / f"{name}.csv" for name in manifests}


def measure_variant(name, variant, arguments):
    scores, coverages = [], []
    for seed in range(arguments.seeds):
        model = tailwise.train(
            variant,
            preset="fast",
            from_scratch=arguments.from_scratch,
            image_size=arguments.image_size,
            seed=seed,
            report=False,
        )
        scores.append(model.training["held_out_balanced_accuracy"])
        if arguments.coverage:
            evaluation = model.evaluate(arguments.data, split="test", coverage=arguments.coverage)
            coverages.append(evaluation.sets["coverage"])
    line = f"{name}: held-out {format_percentages(scores)}"
    if coverages:
        line += f", coverage {format_percentages(coverages)}"
    problems = model.training["problems"]
    duplicate_count = sum("duplicate of" in problem["problem"] for problem in problems)
    print(f"{line}, {duplicate_count} duplicates reported", flush=True)


def format_percentages(values):
    return f"{100 * np.mean(values):.1f} ({', '.join(f'{100 * value:.1f}' for value in values)})"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("check", choices=["groups", "copies", "plain"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--coverage", type=float)
    parser.add_argument("--per-class", type=int, help="copies: use this many photos of each class")
    parser.add_argument("--image-size", type=int, help="keeps it equal across the variants")
    parser.add_argument("--from-scratch", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.check == "groups":
            variants = write_group_variants(arguments.data, Path(directory))
        elif arguments.check == "copies":
            variants = write_copy_variants(arguments.data, Path(directory), arguments.per_class)
        else:
            variants = {"as it is": arguments.data}
        for name, variant in variants.items():
            measure_variant(name, variant, arguments)


if __name__ == "__main__":
    main()
