import io

import numpy as np
import pytest
import safetensors.numpy
from helpers import make_arrays
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from sklearn.datasets import load_digits

import tailwise
from tailwise.data.dataset import ImageSet
from tailwise.data.decoded_images import decode_dataset
from tailwise.data.duplicates import DuplicateIndex, find_duplicate_groups
from tailwise.data.duplicates.neighbours import InvertedIndex, Queries, normalize_rows
from tailwise.data.resize import ResizeConfig
from tailwise.data.source import Source


def make_photo(seed, size=(96, 72)):
    """Coloured noise with the same power in every octave, as in natural images."""
    generator = np.random.default_rng(seed)
    octaves = [
        Image.fromarray(generator.integers(0, 256, (side, side, 3), dtype=np.uint8))
        for side in (3, 6, 12, 24)
    ]
    pixels = np.mean([octave.resize(size, Image.Resampling.BICUBIC) for octave in octaves], axis=0)
    return Image.fromarray((2 * pixels - 128).clip(0, 255).astype(np.uint8))


def encode_jpeg(image, quality=40):
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=quality)
    return encoded.getvalue()


def crop_randomly(image, generator):
    left, top, right, bottom = generator.uniform(0, 0.1, 4) * np.tile(image.size, 2)
    return image.crop((left, top, image.width - right, image.height - bottom))


def compute_signatures(images, size=16, crop=None):
    image_set = ImageSet.from_labels(Source(images.__getitem__, str), [0] * len(images))
    return decode_dataset(image_set, ResizeConfig(size, crop))[0].signatures


def get_partition(group_ids):
    return {frozenset(np.flatnonzero(group_ids == group).tolist()) for group in set(group_ids)}


def count_grouped(group_ids):
    return int((np.bincount(group_ids)[group_ids] > 1).sum())


ALTERATIONS = {
    "identical": lambda image: np.asarray(image),
    "re-encoded": encode_jpeg,
    "resized": lambda image: image.resize((50, 50)),
    "cropped": lambda image: image.crop((14, 2, 92, 62)),
    "mirrored": ImageOps.mirror,
    "flipped": ImageOps.flip,
    "transposed": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "rotated": lambda image: image.rotate(7, Image.Resampling.BICUBIC),
    "darkened": lambda image: ImageEnhance.Brightness(image).enhance(0.4),
    "overexposed": lambda image: ImageEnhance.Brightness(image).enhance(1.4),
    "grey": ImageOps.grayscale,
    "combined": lambda image: encode_jpeg(
        ImageEnhance.Brightness(ImageOps.mirror(image).rotate(-5).crop((4, 8, 86, 70))).enhance(0.8)
    ),
}


@pytest.fixture(scope="module")
def photos():
    return [make_photo(seed) for seed in range(40)]


@pytest.fixture(scope="module")
def photo_signatures(photos):
    return compute_signatures(photos)


@pytest.mark.parametrize("alteration", ALTERATIONS)
def test_altered_copies_join_their_originals(photos, photo_signatures, alteration):
    copies = compute_signatures([ALTERATIONS[alteration](photo) for photo in photos[:10]])
    group_ids = find_duplicate_groups(np.concatenate([photo_signatures, copies]))
    assert get_partition(group_ids) == get_partition(np.r_[:40, :10])
    assert DuplicateIndex.build(photo_signatures).find_matches(copies).tolist() == [*range(10)]


def test_copies_are_found_among_hundreds_of_photos():
    photos = [make_photo(seed) for seed in range(400)]
    alterations = [*ALTERATIONS.values()] * 2
    signatures = compute_signatures(
        photos + [alter(photos[i]) for i, alter in enumerate(alterations)]
    )
    originals = [*range(len(alterations))]
    group_ids = find_duplicate_groups(signatures)
    assert get_partition(group_ids) == get_partition(np.r_[:400, originals])
    matches = DuplicateIndex.build(signatures[:380]).find_matches(signatures[380:])
    assert matches.tolist() == [-1] * 20 + originals


def test_copies_are_found_when_details_are_recomputed_on_demand(photos, monkeypatch):
    monkeypatch.setattr("tailwise.data.duplicates.search._MAX_RESIDENT_DETAIL_COUNT", 0)
    signatures = compute_signatures([*photos[:25], *map(ALTERATIONS["combined"], photos[:3])])
    assert get_partition(find_duplicate_groups(signatures)) == get_partition(np.r_[:25, :3])


def test_many_shots_of_each_object_are_grouped(photos):
    generator = np.random.default_rng(0)
    objects = np.repeat(np.arange(8), [25, 25, 12, 12, 6, 6, 2, 1])
    signatures = compute_signatures([crop_randomly(photos[index], generator) for index in objects])
    assert get_partition(find_duplicate_groups(signatures)) == get_partition(objects)


def test_a_class_of_one_photo_and_its_copies_is_one_group(photos):
    images = [*photos[:20], *(alter(photos[20]) for alter in ALTERATIONS.values())]
    labels = np.repeat([0, 1], [20, len(ALTERATIONS)])
    group_ids = find_duplicate_groups(compute_signatures(images), labels=labels)
    assert get_partition(group_ids) == get_partition(np.minimum(np.arange(len(images)), 20))


def make_shapes(generator):
    images = []
    for label in np.repeat([0, 1, 2], [30, 30, 8]):
        image = Image.new("RGB", (64, 64), tuple(generator.integers(200, 255, 3)))
        (x, y), fill = generator.integers(4, 20, 2), tuple(generator.integers(0, 60, 3))
        draw = ImageDraw.Draw(image)
        if label == 2:
            draw.polygon([(x, y), (x + 40, y + 20), (x, y + 40)], fill=fill)
        else:
            (draw.ellipse, draw.rectangle)[label]((x, y, x + 40, y + 40), fill=fill)
        images.append(image)
    return images


def make_patterns(generator):
    y, x = np.mgrid[:64, :64] / 3
    stripes = [np.sin(x + generator.uniform(0, 6)) for _ in range(30)]
    waves = stripes[:20] + [wave * np.sin(y + generator.uniform(0, 6)) for wave in stripes[20:]]
    return [(128 + 100 * w + generator.uniform(-20, 20, w.shape)).astype(np.uint8) for w in waves]


def make_parts_on_a_fixture(generator):
    """A fixed camera: every image shows the same scene, but for one small part."""
    images = [make_photo(0)] * 80
    for index, seed in enumerate(generator.integers(2**32, size=len(images))):
        images[index] = images[index].copy()
        images[index].paste(make_photo(seed, (24, 24)), (36, 24))
    return images


LOOK_ALIKES = {
    "noise": lambda generator: list(make_arrays([40, 20, 4])[0]),
    "plain colours": lambda generator: [np.full((8, 8), level, np.uint8) for level in range(30)],
    "shapes": make_shapes,
    "patterns": make_patterns,
    "fixed camera": make_parts_on_a_fixture,
}


@pytest.mark.parametrize("kind", LOOK_ALIKES)
def test_look_alikes_are_no_duplicates(kind):
    signatures = compute_signatures(LOOK_ALIKES[kind](np.random.default_rng(0)))
    assert count_grouped(find_duplicate_groups(signatures)) == 0
    assert (DuplicateIndex.build(signatures[::2]).find_matches(signatures[1::2]) == -1).all()


@pytest.mark.parametrize(("image_count", "max_share"), [(300, 0.05), (1797, 0.02)])
def test_handwritten_digits_are_rarely_duplicates(image_count, max_share):
    signatures = compute_signatures(list(load_digits().images[:image_count] / 16))
    assert count_grouped(find_duplicate_groups(signatures)) <= max_share * image_count


def test_a_chain_of_overlapping_crops_does_not_take_a_whole_class(photos):
    strip = Image.new("RGB", (96 * 5, 72))
    for index in range(5):
        strip.paste(photos[index], (96 * index, 0))
    frames = [strip.crop((left, 0, left + 96, 72)) for left in range(0, 320, 4)]
    signatures, labels = compute_signatures(frames + photos[5:]), np.repeat([0, 1], [80, 35])
    frame_groups = find_duplicate_groups(signatures, labels=labels)[:80]
    assert np.bincount(frame_groups).max() <= 40


def test_classes_of_one_glyph_each_are_not_groups(photos):
    generator = np.random.default_rng(0)
    labels = np.repeat(np.arange(6), 10)
    signatures = compute_signatures([crop_randomly(photos[label], generator) for label in labels])
    assert count_grouped(find_duplicate_groups(signatures, labels=labels)) == 0


def test_features_link_shots_whose_pixels_differ(photo_signatures):
    generator = np.random.default_rng(0)
    features = generator.normal(size=(40, 200))
    features[30:] = features[:10] + generator.normal(0, 0.2, (10, 200))
    group_ids = find_duplicate_groups(photo_signatures, features)
    assert get_partition(group_ids) == get_partition(np.r_[:30, :10])
    index = DuplicateIndex.build(photo_signatures[:30], features[:30])
    assert index.find_matches(photo_signatures[30:], features[30:]).tolist() == [*range(10)]
    assert index.find_matches(photo_signatures[30:]).tolist() == [-1] * 10


def test_features_do_not_merge_small_classes(photo_signatures):
    generator = np.random.default_rng(0)
    labels = np.arange(40) // 4
    features = generator.normal(size=(10, 200))[labels] + generator.normal(0, 0.2, (40, 200))
    assert count_grouped(find_duplicate_groups(photo_signatures, features, labels)) == 0


def test_a_stored_index_matches_copies_and_no_new_images(photos, photo_signatures):
    features = np.random.default_rng(0).normal(size=(43, 16))
    arrays = DuplicateIndex.build(photo_signatures[:30], features[:30]).to_arrays()
    index = DuplicateIndex.from_arrays(safetensors.numpy.load(safetensors.numpy.save(arrays)))
    queries = compute_signatures([*photos[30:], photos[3], encode_jpeg(photos[7]), photos[39]])
    assert index.find_matches(queries, features[30:]).tolist() == [-1] * 10 + [3, 7, -1]


@pytest.mark.parametrize("count", [0, 1, 2, 3])
def test_tiny_data_has_only_its_exact_copies(photo_signatures, count):
    index = DuplicateIndex.build(photo_signatures[:count], np.eye(4)[:count])
    assert len(set(index.group_ids)) == count
    expected = [*range(count), *[-1] * (4 - count)]
    assert index.find_matches(photo_signatures[:4], np.eye(4)).tolist() == expected
    assert index.find_matches(photo_signatures[:0]).shape == (0,)


def test_the_order_of_the_images_changes_no_group():
    signatures = compute_signatures(list(load_digits().images[:100] / 16))
    order = np.random.default_rng(0).permutation(100)
    index, reordered = DuplicateIndex.build(signatures), DuplicateIndex.build(signatures[order])
    assert (reordered.group_ids == index.group_ids[order]).all()
    assert (reordered.thresholds == index.thresholds).all()


def test_signatures_do_not_depend_on_the_network_input():
    large_jpeg = [encode_jpeg(make_photo(0, (1000, 800)))]
    expected = compute_signatures(large_jpeg)
    assert (compute_signatures(large_jpeg, size=384, crop=0.875) == expected).all()


def test_the_inverted_index_finds_close_vectors_in_a_part_of_its_cells():
    generator = np.random.default_rng(0)
    vectors = normalize_rows(generator.normal(size=(20_000, 32)).astype(np.float32))
    vectors[10_000:] = vectors[-1]
    index = InvertedIndex.build(vectors)
    queries = vectors[:200] + generator.normal(0, 0.05, (200, 32)).astype(np.float32)
    nearest = index.search(Queries(queries), 1, np.full(200, -1))
    assert (nearest[:, 0] == np.arange(200)).mean() > 0.95
    assert max(map(len, index.cells)) < 1000


def test_inspect_reports_each_kind_of_duplicate_and_no_group_id(tmp_path, photos):
    rows = [
        (photo, "ab"[index % 2], "train", f"person{index}") for index, photo in enumerate(photos)
    ]
    rows += [
        (ImageOps.mirror(photos[0]), "a", "train", ""),
        (ImageOps.mirror(photos[1]), "a", "train", ""),
        (ALTERATIONS["cropped"](photos[2]), "a", "test", ""),
        (make_photo(100), "b", "test", "person3"),
    ]
    lines = ["path,label,split,group"]
    for index, (image, *columns) in enumerate(rows):
        image.save(tmp_path / f"{index}.png")
        lines.append(",".join([f"{index}.png", *columns]))
    (tmp_path / "labels.csv").write_text("\n".join(lines))

    problems = tailwise.inspect(tmp_path / "labels.csv").problems

    expected = [
        ("duplicates, kept in one fold", "40.png", "0.png"),
        ("duplicates with conflicting labels", "41.png", "1.png"),
        ("images in two splits", "42.png", "2.png"),
        ("groups in two splits", "43.png", "3.png"),
    ]
    for problem, (kind, path, original) in zip(problems, expected, strict=True):
        assert (problem.kind, problem.path.endswith(path)) == (kind, True)
        assert original in problem.problem
        assert "person" not in problem.problem


def test_features_do_not_merge_a_rare_class_far_from_the_others():
    images, labels = make_arrays([100, 9])
    features = np.random.default_rng(0).normal(size=(109, 64)) + 20 * labels[:, None]
    assert count_grouped(find_duplicate_groups(compute_signatures(list(images)), features)) == 0
