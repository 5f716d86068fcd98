import csv
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import make_arrays, write_classes
from hypothesis import given
from hypothesis import strategies as st

import tailwise
from tailwise.common.row_cache import RowCache
from tailwise.models.pretrained import TimmBackbone

IMAGES, LABELS = make_arrays([12, 6, 4])


def create_keys(numbers):
    """Trailing zero bytes, which NumPy's byte strings drop, are the hard case."""
    return np.array([int(number).to_bytes(16, "little") for number in numbers], dtype="S16")


def create_rows(numbers):
    return np.outer(numbers, np.arange(1, 21)).astype(np.float32)


def write_rows(numbers, namespace="test"):
    RowCache(namespace, 20).write(create_keys(numbers), create_rows(numbers))


def read_hits(numbers, namespace="test"):
    """Return the numbers that are cached, after checking their rows."""
    numbers, rows = np.array(numbers, dtype=int), np.zeros((len(numbers), 20), np.float32)
    is_hit = RowCache(namespace, 20).read_into(create_keys(numbers), rows)
    assert np.array_equal(rows[is_hit], create_rows(numbers[is_hit]))
    return numbers[is_hit].tolist()


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("TAILWISE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "entries"


@pytest.fixture
def count_computed(monkeypatch):
    """Returns the number of images that the backbone processed since the last call."""
    counts, forward = [], TimmBackbone.forward

    def record_forward(backbone, images):
        # The shape check and the time estimate pass constant images.
        counts.append(int((images.flatten(2).std(dim=2).amax(dim=1) > 1e-3).sum()))
        return forward(backbone, images)

    def pop_count():
        total = sum(counts)
        counts.clear()
        return total

    monkeypatch.setattr(TimmBackbone, "forward", record_forward)
    return pop_count


@pytest.fixture
def train(pretrained_options):
    defaults = {"preset": "fast", "epochs": 2, "precision": "fp32", "report": False}
    return lambda data, **options: tailwise.train(data, **defaults | pretrained_options | options)


def test_only_new_images_are_computed(train, count_computed):
    train((IMAGES[1:], LABELS[1:]))
    assert count_computed() == 21
    train((IMAGES[:0:-1], LABELS[:0:-1]))
    assert count_computed() == 0
    train((IMAGES[[0, *range(22)]], LABELS[[0, *range(22)]]))
    assert count_computed() == 1


def test_each_image_gets_its_own_row_from_a_partly_filled_cache(train, entries):
    indices = np.random.default_rng(0).permutation([*range(22), 1, 1, 20])
    data = IMAGES[indices], LABELS[indices]
    expected = train(data).probabilities(IMAGES)
    assert np.array_equal(train(data).probabilities(IMAGES), expected)
    shutil.rmtree(entries)
    train((IMAGES[::2], LABELS[::2]))
    # Other batches round differently, by a unit of float16 at most.
    np.testing.assert_allclose(train(data).probabilities(IMAGES), expected, atol=1e-3)


def test_a_manifest_reuses_the_features_of_training_and_test_images(
    pretrained_options, count_computed, tmp_path, run_cli
):
    write_classes(tmp_path / "data" / "train", {"red": 10, "green": 5})
    write_classes(tmp_path / "data" / "test", {"red": 3, "green": 3}, seed=1)
    paths = sorted(tmp_path.glob("data/*/*/*.png"), reverse=True)
    with (tmp_path / "list.csv").open("w", newline="") as file:
        rows = [(path, path.parent.name, path.parent.parent.name) for path in paths]
        csv.writer(file).writerows([("path", "label", "split"), *rows])
    flags = ["--backbone", "test_vit", "--weights", pretrained_options["weights"], "--no-report"]
    flags += ["--image-size", 32, "--preset", "fast", "--epochs", 2, "--precision", "fp32"]

    cold = run_cli("train", tmp_path / "data", *flags, "--out", tmp_path / "cold")
    assert count_computed() == 21
    warm = run_cli("train", tmp_path / "data", *flags, "--out", tmp_path / "warm")
    run_cli("train", tmp_path / "list.csv", *flags, "--out", tmp_path / "listed")
    assert count_computed() == 0
    assert warm["metrics"] == cold["metrics"]


@pytest.mark.parametrize(
    "change",
    [
        {"image_size": 48},
        {"settings": {"mirror": True}},
        {"weights": None, "settings": {"pretrained": False}},
    ],
    ids=["size", "views", "weights"],
)
def test_other_settings_do_not_share_features(change, train, count_computed):
    train((IMAGES, LABELS))
    count_computed()
    train((IMAGES, LABELS), **change)
    assert count_computed() >= 22


def test_an_interrupted_run_keeps_its_finished_chunks(train, count_computed, monkeypatch):
    monkeypatch.setattr("tailwise.training.feature_cache._WRITE_INTERVAL", 8)
    write = RowCache.write

    def write_and_interrupt(*arguments):
        write(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RowCache, "write", write_and_interrupt)
        train((IMAGES, LABELS))
    assert count_computed() == 8
    train((IMAGES, LABELS))
    assert count_computed() == 22 - 8


def test_an_unusable_cache_costs_only_time(train, count_computed, tmp_path, monkeypatch):
    expected = train((IMAGES, LABELS)).probabilities(IMAGES)
    (tmp_path / "file").touch()
    monkeypatch.setenv("TAILWISE_CACHE", str(tmp_path / "file" / "cache"))
    count_computed()
    model = train((IMAGES, LABELS))
    assert count_computed() == 22
    assert np.array_equal(model.probabilities(IMAGES), expected)


numbers = st.lists(st.integers(0, 300), max_size=12)


@given(segments=st.lists(numbers, max_size=4), requested=numbers, namespace=st.uuids())
def test_exactly_the_written_keys_are_read(segments, requested, namespace):
    for segment in filter(None, segments):
        write_rows(segment, namespace.hex)
    written = {number for segment in segments for number in segment}
    requested += sorted(written)[::-2]
    assert read_hits(requested, namespace.hex) == [n for n in requested if n in written]
    shutil.rmtree(os.environ["TAILWISE_CACHE"], ignore_errors=True)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[:150],
        lambda content: content[:-1] + b"\x00",
        lambda content: content[16:32] + content[:16] + content[32:],
    ],
    ids=["empty", "truncated", "changed value", "swapped keys"],
)
def test_a_corrupt_segment_is_a_miss_and_can_be_replaced(corrupt, entries):
    write_rows([1, 2])
    (path,) = entries.iterdir()
    write_rows([3])
    path.write_bytes(corrupt(path.read_bytes()))
    assert read_hits([1, 2, 3]) == [3]
    write_rows([1, 2])
    assert read_hits([1, 2, 3]) == [1, 2, 3]


def test_a_cache_reads_the_rows_that_it_wrote():
    write_rows([7])
    cache, rows = RowCache("test", 20), np.zeros((4, 20), np.float32)
    assert not cache.contains(create_keys([0, 256])).any()
    cache.write(create_keys([256, 0]), create_rows([256, 0]))
    assert cache.read_into(create_keys([0, 5, 7, 256]), rows).tolist() == [True, False, True, True]
    assert np.array_equal(rows, create_rows([0, 0, 7, 256]))


def test_the_least_recently_used_segment_is_evicted(entries, monkeypatch):
    # A row takes 16 + 4 + 80 bytes, so three fit.
    monkeypatch.setenv("TAILWISE_CACHE_GB", "350e-9")
    for number in (1, 2, 3):
        write_rows([number], f"namespace{number}")
        os.utime(next(entries.glob(f"namespace{number}*")), (number, number))
    assert read_hits([1], "namespace1") == [1]
    write_rows([4], "namespace4")
    assert [read_hits([n], f"namespace{n}") for n in (1, 2, 3, 4)] == [[1], [], [3], [4]]


def test_concurrent_writers_and_evictions_never_give_a_wrong_row(entries, monkeypatch):
    monkeypatch.setenv("TAILWISE_CACHE_GB", "2e-6")

    def write_and_read(start):
        write_rows(range(start, start + 3))
        return len(read_hits(range(50)))

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(write_and_read, range(40))) > 0
    assert sum(path.stat().st_size for path in entries.iterdir()) <= 2000
