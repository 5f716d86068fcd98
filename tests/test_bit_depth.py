"""High-bit-depth images: the fitted intensity mapping, and images of another depth."""

import io
import json
from itertools import product

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import TINY_FLAGS, train_tiny_model
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tailwise
from tailwise import DataError
from tailwise.data import pixel_statistics
from tailwise.data.dataset import ImageSet
from tailwise.data.decoding import decode
from tailwise.data.pixel_format import DEFAULT_PIXEL_FORMAT, FORMAT_1_PIXEL_FORMAT
from tailwise.data.pixel_statistics import fit_pixel_format
from tailwise.data.resize import ResizeConfig
from tailwise.data.source import Source

SIDE = 16
NO_RESIZE = ResizeConfig(SIDE)
RAMP = np.arange(256).reshape(SIDE, SIDE)  # each 8-bit level once
COLOR_RAMP = np.dstack([RAMP, RAMP.T, 255 - RAMP])


def encode_tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def fit_images(images, labels=None):
    source = Source(images.__getitem__, "image {}".format)
    return fit_pixel_format(ImageSet.from_labels(source, labels or [0] * len(images)))


def count_levels(image, pixel_format, channel=0):
    return len(np.unique(decode(image, NO_RESIZE, pixel_format)[..., channel]))


def scale_ramp(low, high, dtype=np.uint16, ramp=RAMP):
    values = low + ramp * ((high - low) / 255)
    return (values if np.dtype(dtype).kind == "f" else np.rint(values)).astype(dtype)


ENCODERS = {
    "array": lambda values: values,
    "big-endian array": lambda values: values.astype(">u2"),
    "png": imagecodecs.png_encode,
    "pillow": lambda values: Image.open(io.BytesIO(imagecodecs.png_encode(values))),
    "tiff": encode_tiff,
    "big-endian lzw tiff": lambda values: encode_tiff(values, byteorder=">", compression="lzw"),
    "jpeg2000": lambda values: imagecodecs.jpeg2k_encode(values, reversible=True),
    "pnm": lambda values: b"P%d 16 16 65535\n" % (3 + values.ndim) + values.astype(">u2").tobytes(),
}


@pytest.mark.parametrize("encode", ENCODERS.values(), ids=ENCODERS)
@pytest.mark.parametrize("ramp", [RAMP, COLOR_RAMP], ids=["grey", "colour"])
def test_a_filled_bit_depth_gives_the_eight_bit_pixels(encode, ramp):
    for white in (255, 1023, 4095, 16383, 65535):
        image = encode(scale_ramp(0, white, ramp=ramp))
        assert (decode(image, NO_RESIZE, fit_images([image])) == np.atleast_3d(ramp)).all()


@pytest.mark.parametrize("opaque", [4095, 65535])
def test_twelve_bit_alpha_is_composited_on_white(opaque):
    alpha = np.where(RAMP < 128, opaque, 0).astype(np.uint16)
    image = imagecodecs.png_encode(np.dstack([scale_ramp(0, 4095, ramp=COLOR_RAMP), alpha]))
    pixels = decode(image, NO_RESIZE, fit_images([image]))
    assert (pixels[:8] == COLOR_RAMP[:8]).all()
    assert (pixels[8:] == 255).all()


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (29_000, 30_500, "u2"),
        (-1000, 3000, "i2"),
        (-128, 127, "i1"),
        (0, 255, "i4"),
        (4_000_000_000, 4_000_000_255, "u4"),
        (0, 255, "f4"),
        (-20, 85, "f2"),
        (0, 1e-7, "f4"),
        (-1e30, 1e30, "f8"),
    ],
)
@pytest.mark.parametrize("encode", [np.asarray, encode_tiff])
def test_any_range_keeps_its_contrast(low, high, dtype, encode):
    image = encode(scale_ramp(low, high, dtype))
    levels = decode(image, NO_RESIZE, fit_images([image]))[..., 0].ravel().astype(int)
    # The margins take at most an eighth of the range at each end: 255 / 1.25 = 204.
    assert levels[-1] - levels[0] >= 204
    assert set(np.diff(levels)) <= {0, 1}


@given(
    offset=st.integers(0, 60_000),
    widths=st.lists(st.integers(1, 5000), min_size=1, max_size=6),
    random=st.randoms(),
)
def test_the_fit_covers_every_image_in_any_order(offset, widths, random):
    images = [scale_ramp(offset, offset + width) for width in widths]
    pixel_format = fit_images(images)
    low, high = pixel_format.intensity_range
    assert low <= offset
    assert high >= offset + max(widths) * 0.9  # a standard depth may clip the outermost values
    for image in images:
        assert (
            np.diff(decode(image, NO_RESIZE, pixel_format)[..., 0].ravel().astype(int)) >= 0
        ).all()
    random.shuffle(images)
    assert fit_images(images) == pixel_format


def test_hot_pixels_dead_columns_and_nan_do_not_widen_the_range():
    clean = scale_ramp(29_000, 30_000, "f4").repeat(4, axis=0).repeat(4, axis=1)
    damaged = clean.copy()
    damaged[5, 5], damaged[20:22, 20:22], damaged[:, 40] = 65535, 65535, 0
    damaged[30, 30:33] = np.nan, np.inf, -np.inf
    pixel_format = fit_images([encode_tiff(damaged)])
    assert pixel_format == fit_images([encode_tiff(clean)])
    pixels = decode(encode_tiff(damaged), ResizeConfig(64), pixel_format)[..., 0]
    assert pixels[5, 5] == 255
    assert pixels[30, 30:33].tolist() == [0, 255, 0]


def test_a_distant_rare_class_and_the_bulk_both_keep_their_contrast(monkeypatch):
    monkeypatch.setattr(pixel_statistics, "SAMPLE_SIZE", 16)
    bulk, rare = scale_ramp(140, 395), scale_ramp(50_000, 50_255)
    pixel_format = fit_images([bulk] * 300 + [rare], [0] * 300 + [1])
    # A linear mapping would leave each class 255 * 255 / 50,115 = 1.3 levels.
    assert count_levels(bulk, pixel_format) > 80
    assert count_levels(rare, pixel_format) > 80


def test_small_spots_of_different_intensity_stay_distinct():
    background = scale_ramp(1000, 1255).repeat(8, axis=0).repeat(8, axis=1)
    warm, hot = background.copy(), background.copy()
    warm[60:63, 60:63], hot[60:63, 60:63] = 5000, 9000
    pixel_format = fit_images([background] * 8 + [warm, hot], [0] * 8 + [1, 2])
    warm_pixels, hot_pixels = (decode(x, ResizeConfig(128), pixel_format) for x in (warm, hot))
    assert warm_pixels[-1, -1, 0] + 10 < warm_pixels[61, 61, 0] < hot_pixels[61, 61, 0] - 10


def test_a_blank_frame_a_no_data_value_and_a_bright_channel_leave_the_contrast():
    thermal = scale_ramp(40_000, 40_255)
    assert count_levels(thermal, fit_images([thermal] * 9 + [thermal * 0])) > 128
    elevation = np.where(RAMP < 64, -9999, scale_ramp(20, 60, "f4")).astype("f4")
    assert count_levels(elevation, fit_images([elevation])) > 128
    stack = np.dstack([scale_ramp(0, 60_000), scale_ramp(100, 355), scale_ramp(0, 60_000)])
    assert count_levels(stack, fit_images([stack]), channel=1) > 48


def test_mixed_depths_give_the_same_pixels():
    images = [RAMP.astype("u1"), scale_ramp(0, 4095), encode_tiff(scale_ramp(0, 1, "f4"))]
    pixel_format = fit_images(images)
    assert all((decode(image, NO_RESIZE, pixel_format)[..., 0] == RAMP).all() for image in images)


def test_a_large_data_set_is_sampled_by_content(monkeypatch):
    monkeypatch.setattr(pixel_statistics, "SAMPLE_SIZE", 8)
    images = [scale_ramp(2**exponent, 2 ** (exponent + 1), "f4") for exponent in range(4, 60)]
    assert fit_images(images) == fit_images(images[::-1])


def test_eight_bit_data_is_sampled():
    rows_read = []
    source = Source(lambda row: rows_read.append(row) or np.zeros((4, 4), "u1"), str)
    images = ImageSet.from_labels(source, [0] * 20_000 + [1])
    assert fit_pixel_format(images) == DEFAULT_PIXEL_FORMAT
    assert len(rows_read) <= pixel_statistics.SAMPLE_SIZE
    assert 20_000 in rows_read


VARIANTS = {
    "8-bit": RAMP.astype("u1"),
    "12-bit": scale_ramp(0, 4095),
    "16-bit": scale_ramp(1, 65534),
    "thermal": scale_ramp(29_000, 30_500),
    "unit float": scale_ramp(0, 1, "f4"),
    "12-bit float": scale_ramp(0, 4095, "f4"),
    "normalised": scale_ramp(-2.1, 2.6, "f4"),
}
ACCEPTED_VARIANTS = {
    "8-bit": {"8-bit", "16-bit", "unit float"},
    "12-bit": {"8-bit", "12-bit", "unit float", "12-bit float"},
    "16-bit": {"8-bit", "16-bit", "unit float"},
    "thermal": {"thermal"},
    "unit float": {"8-bit", "16-bit", "unit float"},
    "12-bit float": {"8-bit", "12-bit", "12-bit float"},
}


# Thermal values lie on the scale of a 16-bit model, for which they are a low-contrast image.
VARIANT_PAIRS = sorted(set(product(ACCEPTED_VARIANTS, VARIANTS)) - {("16-bit", "thermal")})


@pytest.mark.parametrize(("trained_on", "variant"), VARIANT_PAIRS)
def test_another_depth_gives_the_same_pixels_or_an_error(trained_on, variant):
    pixel_format = fit_images([VARIANTS[trained_on]])
    if variant in ACCEPTED_VARIANTS[trained_on]:
        expected = decode(VARIANTS[trained_on], NO_RESIZE, pixel_format)
        assert (decode(VARIANTS[variant], NO_RESIZE, pixel_format) == expected).all()
    else:
        with pytest.raises(DataError, match=r"format of the training images|unnormalised"):
            decode(VARIANTS[variant], NO_RESIZE, pixel_format)


@pytest.mark.parametrize(("factor", "dtype"), [(257, "u2"), (1 / 255, "f4"), (1, "i8")])
def test_dark_upscaled_arrays_are_interchangeable_with_eight_bits(factor, dtype):
    dark = RAMP // 16
    upscaled = (dark * factor).astype(dtype)
    for pixel_format in (fit_images([upscaled]), DEFAULT_PIXEL_FORMAT):
        for image in (upscaled, dark.astype("u1")):
            assert (decode(image, NO_RESIZE, pixel_format)[..., 0] == dark).all()


def test_normalised_tensors_are_refused_in_training():
    images = np.random.default_rng(0).normal(size=(8, 3, SIDE, SIDE)).astype("f4")
    with pytest.raises(DataError, match="unnormalised"):
        train_tiny_model((images, [0, 1] * 4))


def test_format_1_keeps_the_full_range_of_the_type():
    twelve_bit = np.full((SIDE, SIDE, 3), 4095, np.uint16)
    # Grey is scaled, 4095 / 257 = 15.9. Colour keeps its high byte, 4095 >> 8 = 15.
    for values, expected in ((twelve_bit[..., 0].copy(), 16), (twelve_bit, 15)):
        content = imagecodecs.png_encode(values)
        assert (decode(content, NO_RESIZE, FORMAT_1_PIXEL_FORMAT) == expected).all()


def write_patterns(directory, convert_values):
    """Stripes and spots in 8-bit levels, saved as TIFFs of ``convert_values(levels)``."""
    generator = np.random.default_rng(0)
    y, x = np.mgrid[:SIDE, :SIDE]
    for split, count in (("train", 20), ("test", 8)):
        for name in ("spots", "stripes"):
            (directory / split / name).mkdir(parents=True)
            for index in range(count):
                phases = generator.uniform(0, 6, 2)
                wave = np.sin(x + phases[0]) * (np.sin(y + phases[1]) if name == "spots" else 1)
                levels = np.rint(128 + 90 * wave + generator.uniform(-37, 37, wave.shape))
                tifffile.imwrite(directory / split / name / f"{index}.tif", convert_values(levels))
    return directory


def test_twelve_bit_files_train_the_model_of_their_eight_bit_exports(tmp_path):
    eight_bit = write_patterns(tmp_path / "8", lambda levels: levels.astype("u1"))
    twelve_bit = write_patterns(tmp_path / "12", lambda levels: scale_ramp(0, 4095, ramp=levels))
    expected = train_tiny_model(eight_bit).probabilities(eight_bit / "test")
    actual = train_tiny_model(twelve_bit).probabilities(twelve_bit / "test")
    np.testing.assert_array_equal(actual, expected)


def test_thermal_files_work_through_the_commands(run_cli, tmp_path):
    data = write_patterns(tmp_path / "data", lambda levels: (levels + 29_000).astype("u2"))
    model_directory = tmp_path / "model"
    assert run_cli("inspect", data)["problems"] == []
    result = run_cli(
        "train", data, "--preset", "fast", *TINY_FLAGS, "--epochs", 15, "--out", model_directory
    )
    assert result["metrics"]["balanced_accuracy"] == 1
    stored = json.loads((model_directory / "model.json").read_text())["pixel_format"]
    low, high = stored["intensity_range"]
    assert 28_960 <= low < 29_010 < 29_245 < high <= 29_300
    Image.fromarray(RAMP.astype("u1")).save(tmp_path / "export.png")
    paths = [data / "test" / "spots" / "0.tif", tmp_path / "export.png"]
    thermal_row, eight_bit_row = tailwise.load(model_directory).predict(paths)
    assert (thermal_row.label, eight_bit_row.label) == ("spots", None)
    assert "is an 8-bit image" in eight_bit_row.error
