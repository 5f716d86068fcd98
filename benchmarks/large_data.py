"""Many files, many classes and large photos, all generated.

Usage: large_data.py WORK_DIRECTORY [NUMBER_OF_IMAGES...]
"""

import io
import sys
from pathlib import Path

import numpy as np
from common import command, seconds
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from tailwise.data.decoded_images import decode_dataset, get_usable_core_count
from tailwise.data.readers.sources import read_data
from tailwise.data.resize import ResizeConfig

CLASSES = 8142
# A narrow network and one epoch: what is measured is the work around the network.
FLAGS = "--from-scratch", "--preset", "fast", "--epochs", 1, "--set", "widths=[24, 24, 24]"


def write_small_images(directory, count):
    """Distinct 16-pixel files in long-tailed class directories."""
    if directory.exists():
        return directory
    generator = np.random.default_rng(0)
    shares = np.geomspace(100, 1, CLASSES)
    sizes = 2 + generator.multinomial(count - 2 * CLASSES, shares / shares.sum())
    header = b"P6 16 16 255 "
    for label, size in enumerate(sizes):
        (directory / str(label)).mkdir(parents=True)
        for number in range(size):
            (directory / str(label) / f"{number}.ppm").write_bytes(header + generator.bytes(768))
    return directory


def write_large_photos(directory, count=128):
    """12 megapixels with detail at every scale, so that the files are as large as a phone's."""
    generator = np.random.default_rng(0)
    layers = [
        np.asarray(
            Image.fromarray(generator.integers(256, size=(3 * n, 4 * n, 3), dtype=np.uint8)).resize(
                (4000, 3000)
            )
        )
        * weight
        for n, weight in ((4, 0.5), (30, 0.25), (200, 0.15), (1000, 0.1))
    ]
    file = io.BytesIO()
    Image.fromarray(sum(layers).astype(np.uint8)).save(file, "jpeg", quality=90)
    (directory / "a").mkdir(parents=True, exist_ok=True)
    for number in range(count):
        (directory / "a" / f"{number}.jpg").write_bytes(file.getvalue())
    print(f"{count} photos of {file.tell() / 1e6:.1f} MB")
    return directory


def main(work_directory, counts):
    photos = write_large_photos(work_directory / "photos")
    resize = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor()])
    loader = DataLoader(
        datasets.ImageFolder(photos, resize), 8, num_workers=get_usable_core_count()
    )
    baseline_seconds = seconds(lambda: list(loader))
    tailwise_seconds = seconds(
        lambda: decode_dataset(read_data(photos).splits["train"], ResizeConfig(224))
    )
    print(
        f"ImageFolder {baseline_seconds:.2f} s, tailwise {tailwise_seconds:.2f} s, "
        f"{baseline_seconds / tailwise_seconds:.1f}x",
        flush=True,
    )
    for count in counts:
        directory = write_small_images(work_directory / str(count), count)
        listing = seconds(lambda directory=directory: read_data(directory))
        run = command("train", directory, *FLAGS, "--out", work_directory / "model", "--overwrite")
        print(
            f"{count:,} images: listed in {listing:.1f} s; "
            f"trained in {run.seconds:.0f} s and {run.gigabytes:.1f} GB",
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), map(int, sys.argv[2:]))
