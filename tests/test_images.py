"""Decoding: formats, orientation, pages and size limits."""

import io
import shutil
import struct
import subprocess
import sys
import threading
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from helpers import train_tiny_model, write_classes
from PIL import Image, ImageFile, ImageOps

import tailwise
from tailwise import DataError
from tailwise.data.decoding import decode
from tailwise.data.formats import opening
from tailwise.data.formats.memory import MemoryBudget
from tailwise.data.pixel_format import FORMAT_1_PIXEL_FORMAT
from tailwise.data.resize import ResizeConfig

FORMATS = [
    ("a.jpg", "RGB"), ("a.JPEG", "CMYK"), ("a.Png", "RGBA"), ("a.png", "P"), ("a.png", "LA"),
    ("a.webp", "RGB"), ("a.heic", "RGB"), ("a.avif", "RGB"), ("a.tif", "L"), ("a.bmp", "RGB"),
    ("a.gif", "L"),
]  # fmt: skip


@pytest.mark.parametrize(("name", "mode"), FORMATS)
def test_formats_and_modes_load_as_rgb(tmp_path, name, mode):
    (tmp_path / "grey").mkdir()
    Image.new("RGB", (32, 24), (102, 102, 102)).convert(mode).save(tmp_path / "grey" / name)
    assert tailwise.inspect(tmp_path).splits == {"train": {"grey": 1}}
    pixels = decode(tmp_path / "grey" / name, ResizeConfig(8))
    assert pixels.shape == (8, 8, 3)
    assert np.abs(pixels.astype(int) - 102).max() <= 3


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_sixteen_bits_are_scaled(tmp_path, name):
    Image.fromarray(np.full((8, 8), 32768, np.uint16)).save(tmp_path / name)
    assert (decode(tmp_path / name, ResizeConfig(8)) == 128).all()


def test_transparency_is_white():
    assert (decode(Image.new("RGBA", (8, 8), (0, 0, 0, 0)), ResizeConfig(8)) == 255).all()


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif", "a.heic", "a.avif"])
def test_photos_load_upright(tmp_path, name):
    # Orientation 6 rotates the image clockwise, so its white left half ends up on top.
    stored = np.zeros((32, 64), np.uint8)
    stored[:, :32] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(stored).convert("RGB").save(tmp_path / name, exif=exif.tobytes())
    pixels = decode(tmp_path / name, ResizeConfig(8))
    assert pixels[:3].min() > 200
    assert pixels[5:].max() < 50


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_agrees_with_pillow(orientation):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = orientation
    Image.effect_noise((8, 8), 50).convert("RGB").save(file, "png", exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    assert (decode(file.getvalue(), ResizeConfig(8)) == expected).all()


def test_unreadable_files_are_named_before_training(tmp_path):
    write_classes(tmp_path, {"a": 4, "b": 4})
    encoded = io.BytesIO()
    Image.effect_noise((200, 200), 50).save(encoded, "jpeg")
    (tmp_path / "a" / "half.jpg").write_bytes(encoded.getvalue()[: encoded.tell() // 2])
    (tmp_path / "a" / "empty.png").touch()
    (tmp_path / "b" / "raw.cr2").write_text("camera raw")
    assert tailwise.inspect(tmp_path).unreadable == {"train": {"a": 2, "b": 1}}
    events = []

    class Listener(tailwise.Progress):
        def note(self, message):
            events.append(message)

        def task(self, title, total):
            events.append(title)
            return super().task(title, total)

    assert train_tiny_model(tmp_path, progress=Listener()).metadata.counts == (4, 4)
    notes = "".join(events[: events.index("Training")])
    assert all(word in notes for word in ("half.jpg", "empty.png", "raw.cr2", "skipped: 3"))


def test_too_many_pixels_are_refused_from_the_header():
    file = io.BytesIO()
    Image.new("L", (1, 1)).save(file, "png")
    content = bytearray(file.getvalue())
    content[16:24] = struct.pack(">II", 30_000, 30_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(DataError, match="256,000,000 pixels"):
        decode(bytes(content), ResizeConfig(8))


MALFORMED_EXIF = [
    b"Exif\0\0not a TIFF header",
    b"Exif\0\0II*\0",
    b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x12\x01",
]


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("suffix", ["png", "webp", "jpg"])
def test_malformed_exif_is_ignored(run_cli, tmp_path, suffix):
    stored = np.zeros((32, 32, 3), np.uint8)
    stored[:, :16] = 255
    (tmp_path / "a").mkdir()
    for index, exif in enumerate(MALFORMED_EXIF):
        path = tmp_path / "a" / f"{index}.{suffix}"
        Image.fromarray(stored).save(path, exif=exif)
        pixels = decode(path, ResizeConfig(8))
        assert pixels[:, :3].min() > 200
        assert pixels[:, 5:].max() < 50
    assert run_cli("inspect", tmp_path)["splits"] == {"train": {"a": 3}}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("channel_count", [3, 4])
@pytest.mark.parametrize("exif_offset", [3, 2**31])
def test_a_tiff_with_a_malformed_exif_pointer_is_read(channel_count, exif_offset):
    file = io.BytesIO()
    tags = [(65000, "I", 1, exif_offset), (274, "H", 1, 3)]
    tifffile.imwrite(file, np.full((8, 8, channel_count), 255, np.uint8), extratags=tags)
    content = file.getvalue().replace(struct.pack("<H", 65000), struct.pack("<H", 34665))
    assert (decode(content, ResizeConfig(8)) == 255).all()


def test_heic_without_the_extra_names_the_extra(tmp_path, monkeypatch):
    Image.new("RGB", (32, 32)).save(tmp_path / "a.heic")
    monkeypatch.setattr(opening, "_PILLOW_FORMATS", ["JPEG", "AVIF"])
    with pytest.raises(DataError, match="extra `heic`"):
        decode(tmp_path / "a.heic", ResizeConfig(8))


def encode_pages(*pages, **options):
    """A TIFF of ``pages``: arrays, or pairs of an array and its own options."""
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        for page in pages:
            values, page_options = page if isinstance(page, tuple) else (page, {})
            writer.write(values, metadata=None, **options, **page_options)
    return file.getvalue()


def fill_page(value, shape=(16, 16)):
    return np.full(shape, value, np.uint8)


THUMBNAIL = fill_page(99, (4, 4, 3))
PAGE_LAYOUTS = {
    "three": ([fill_page(10), fill_page(20), fill_page(30)], (10, 20, 30)),
    "two": ([fill_page(10), fill_page(20)], (10, 20, 0)),
    "thumbnail last": ([fill_page(10), THUMBNAIL], (10, 10, 10)),
    "thumbnail first": ([THUMBNAIL, fill_page((1, 2, 3), (16, 16, 3))], (1, 2, 3)),
    "thumbnail before RGBA": ([THUMBNAIL, fill_page((1, 2, 3, 255), (16, 16, 4))], (1, 2, 3)),
    "flagged preview": ([fill_page(10), (fill_page(99), {"subfiletype": 1})], (10, 10, 10)),
    "three and a thumbnail": ([*map(fill_page, (1, 2, 3)), THUMBNAIL], (1, 2, 3)),
    "pure colours": (
        [fill_page((0, 0, 7), (16, 16, 3)), fill_page((9, 9, 9), (16, 16, 3))],
        (7, 9, 0),
    ),
    "planar samples": (
        [(np.stack([fill_page(5), fill_page(6)]), {"planarconfig": "separate"})],
        (5, 6, 0),
    ),
    "white is zero": ([(fill_page(55), {"photometric": "miniswhite"})], (200, 200, 200)),
}


@pytest.mark.parametrize(("pages", "expected"), PAGE_LAYOUTS.values(), ids=PAGE_LAYOUTS)
def test_full_size_pages_are_channels(pages, expected):
    content = encode_pages(*pages, compression="lzw")
    assert (decode(content, ResizeConfig(8)) == expected).all()
    assert (decode(Image.open(io.BytesIO(content)), ResizeConfig(8)) == expected).all()


@pytest.mark.parametrize(
    ("pages", "message"),
    [
        ([fill_page(1)] * 4, "has 4 pages, and at most 3"),
        ([fill_page(1)] * 100, "has 100 pages, and at most 3"),
        ([fill_page((1, 2, 3), (16, 16, 3))] * 2, "2 pages in colour"),
        ([fill_page(1), fill_page(1, (16, 15))], "differ in size"),
        ([(fill_page(1, (16, 16, 5)), {"planarconfig": "contig"})], "has 5 channels"),
    ],
)
def test_pages_that_are_not_channels_are_refused(run_cli, tmp_path, pages, message):
    write_classes(tmp_path, {"a": 2, "b": 2})
    (tmp_path / "a" / "stack.tif").write_bytes(encode_pages(*pages))
    assert message in str(run_cli("inspect", tmp_path)["problems"])
    assert tailwise.inspect(tmp_path).unreadable == {"train": {"a": 1}}


def test_format_1_reads_the_first_page_only():
    content = encode_pages(*map(fill_page, (10, 20, 30, 40)))
    assert (decode(content, ResizeConfig(8), FORMAT_1_PIXEL_FORMAT) == 10).all()


@pytest.mark.parametrize("image_format", ["gif", "png", "webp", "mpo"])
def test_animations_and_mpo_photos_give_their_first_frame(image_format):
    file = io.BytesIO()
    first, *others = (Image.new("RGB", (16, 16), (level,) * 3) for level in (51, 102, 153, 204))
    first.save(file, image_format, save_all=True, append_images=others)
    assert np.abs(decode(file.getvalue(), ResizeConfig(8)).astype(int) - 51).max() <= 3


def test_a_class_that_shows_on_the_second_page_is_learned(run_cli, tmp_path):
    generator = np.random.default_rng(0)
    for split, count in (("train", 16), ("test", 8)):
        for name, level in (("control", 0), ("treated", 150)):
            (tmp_path / "data" / split / name).mkdir(parents=True)
            for index in range(count):
                stack = generator.integers(0, 90, (3, 16, 16), dtype=np.uint8)
                stack[1] += level
                path = tmp_path / "data" / split / name / f"{index}.tif"
                path.write_bytes(encode_pages(*stack))
    train_tiny_model(tmp_path / "data", epochs=10, out=tmp_path / "model")
    result = run_cli("evaluate", tmp_path / "model", tmp_path / "data", "--no-report")
    assert result["balanced_accuracy"] == 1


def write_large_png(path, side):
    """RGBA, with an opaque black upper half and a transparent lower half."""

    def encode_chunk(kind, data):
        checksum = struct.pack(">I", zlib.crc32(kind + data))
        return struct.pack(">I", len(data)) + kind + data + checksum

    compressor = zlib.compressobj(1)
    rows = (b"\0" + b"\0\0\0\xff" * side, bytes(1 + 4 * side))
    data = b"".join(compressor.compress(rows[2 * row >= side]) for row in range(side))
    header = struct.pack(">IIBBBBB", side, side, 8, 6, 0, 0, 0)
    chunks = [(b"IHDR", header), (b"IDAT", data + compressor.flush()), (b"IEND", b"")]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encode_chunk(*chunk) for chunk in chunks))


MEMORY_PROBE = """
import re, sys
from pathlib import Path
from tailwise.data.decoding import decode
from tailwise.data.resize import ResizeConfig

def read_peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

baseline = read_peak_bytes()
pixels = decode(sys.argv[1], ResizeConfig(16))
print(read_peak_bytes() - baseline, pixels[:6].max(), pixels[10:].min())
"""


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
def test_a_large_image_is_converted_without_a_full_size_copy(tmp_path):
    write_large_png(tmp_path / "large.png", 6000)
    command = [sys.executable, "-c", MEMORY_PROBE, tmp_path / "large.png"]
    peak_bytes, upper_level, lower_level = map(int, subprocess.check_output(command).split())
    assert peak_bytes < 2 * 4 * 6000**2
    assert (upper_level, lower_level) == (0, 255)


def test_strips_give_the_pixels_of_a_whole_conversion():
    noise = np.random.default_rng(0).integers(256, size=(50, 50), dtype=np.uint8)
    image = Image.fromarray(noise).resize((2100, 2300), Image.Resampling.NEAREST)
    expected = np.asarray(image.resize((64, 64), Image.Resampling.BICUBIC))
    assert (decode(image, ResizeConfig(64)) == expected[..., None]).all()


def test_running_out_of_memory_has_a_reason(model, photos, tmp_path, monkeypatch):
    def raise_memory_error(image):
        raise MemoryError

    path = shutil.copy(photos / "test" / "red" / "0.png", tmp_path)
    monkeypatch.setattr(ImageFile.ImageFile, "load", raise_memory_error)
    assert "24 x 20 pixels, and the process is out of memory" in model.predict(path)[0].error


def test_a_reservation_above_the_budget_runs_alone():
    budget, events = MemoryBudget(100), []

    def reserve_large_block():
        with budget.reserve(500):
            events.append("large")

    thread = threading.Thread(target=reserve_large_block)
    with budget.reserve(40), budget.reserve(60):
        thread.start()
        thread.join(timeout=0.05)
        events.append("small")
    thread.join()
    assert events == ["small", "large"]
