from collections import Counter

import numpy as np
from helpers import make_arrays

from tailwise.common.memo import ContentMemo
from tailwise.data import source
from tailwise.data.dataset import ImageSet
from tailwise.data.decoded_images import decode_dataset
from tailwise.data.resize import ResizeConfig


def create_counted_images():
    arrays, labels = make_arrays([4, 4])
    read_counts = Counter()

    def read_image(row):
        read_counts[row] += 1
        return b"no image" if row == 2 else np.asarray(arrays[row])

    return ImageSet.from_labels(source.Source(read_image, str), labels), read_counts


def test_a_partly_filled_cache_reads_only_the_other_images_and_changes_no_result(monkeypatch):
    images, read_counts = create_counted_images()
    expected, expected_problems = decode_dataset(images, ResizeConfig(8))
    cached = images.with_decode_cache()
    decode_dataset(cached.take(np.array([5, 0])), ResizeConfig(8))
    read_counts.clear()
    monkeypatch.setattr(source, "_PIXEL_CACHE_BYTES", 2 * 8 * 8 * 3)
    for _ in range(2):
        decoded, problems = decode_dataset(cached, ResizeConfig(8))
        assert problems == expected_problems
        for name in ("resident", "digests", "signatures"):
            assert np.array_equal(getattr(decoded, name), getattr(expected, name))
    assert read_counts == dict.fromkeys([1, 2, 3, 4, 6, 7], 2)


def test_another_size_reuses_the_signatures(monkeypatch):
    images = create_counted_images()[0].with_decode_cache()
    expected = decode_dataset(images, ResizeConfig(8))[0].signatures
    monkeypatch.delattr(source, "compute_signature")
    decoded = decode_dataset(images, ResizeConfig(12))[0]
    assert decoded.resident.shape == (7, 12, 12, 3)
    assert np.array_equal(decoded.signatures, expected)


def test_a_memo_returns_copies_and_evicts_the_least_recently_used_result():
    memo, computed = ContentMemo(capacity=2), []

    def get_result(value):
        return memo.get_or_compute(lambda: computed.append(value) or [value], np.array([value]))

    get_result(1).clear()
    assert [get_result(value) for value in (2, 1, 3, 1, 2)] == [[2], [1], [3], [1], [2]]
    assert computed == [1, 2, 3, 2]
