import csv
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import COLOURS, make_arrays, make_noisy_image, make_photo, write_classes
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import tailwise
from tailwise.evaluation.pool_ranking import PoolSummary, rank_pool, select_candidates
from tailwise.evaluation.unknown_clusters import find_unknown_clusters
from tailwise.models.network import Network


def build_pool(probabilities, counts, embeddings=None, is_unknown=None):
    """By default, no image resembles another, and none is unknown."""
    size = len(probabilities)
    return PoolSummary.from_probabilities(
        np.array(probabilities),
        np.array(counts),
        (np.eye(size) if embeddings is None else np.array(embeddings)).astype(np.int8),
        np.zeros(size, bool) if is_unknown is None else np.array(is_unknown),
    )


def test_scores_follow_the_posterior_the_uncertainty_and_the_class_sizes():
    # With 16 and 4 images, (0.2, 0.8) has the posterior (0.5, 0.5), and so the score
    # 0.5 * (sqrt(0.8 + 1/16) / 16 + sqrt(0.2 + 1/4) / 4) = 0.1129 at first. A certain member of
    # class 1 scores sqrt(1/4) / 4 and makes the sizes 16 and 5; image 1 then makes them 16.5, 5.5.
    pool = build_pool([[1, 0], [0.2, 0.8], [0, 1]], [16, 4])
    indices, scores = rank_pool(pool, np.array([16, 4]), np.arange(3), 3)
    assert indices.tolist() == [2, 1, 0]
    assert scores == pytest.approx([1 / 8, 0.9287 / 32 + 0.6708 / 10, 0.25 / 16.5], rel=1e-4)


def test_an_image_that_resembles_a_selected_one_is_discounted():
    pool = build_pool([[0.3, 0.7], [0.3, 0.7], [0.4, 0.6]], [9, 3], [[1, 0], [1, 0], [0, 1]])
    assert rank_pool(pool, np.array([9, 3]), np.arange(3), 2)[0].tolist() == [0, 2]


def test_foreign_images_are_clustered_and_never_candidates():
    # Images 0 to 11 are one kind of junk, of which the novelty score misses image 0. Image 12 is a
    # known image that it flags.
    embeddings = [[1, 0]] * 12 + [[0, 1]] * 20
    is_unknown = np.isin(np.arange(32), range(1, 13))
    pool = build_pool([[0.1, 0.9]] * 12 + [[0.9, 0.1]] * 20, [9, 3], embeddings, is_unknown)
    indices, _ = select_candidates(pool, partial(rank_pool, pool, np.array([9, 3])), 32)
    assert sorted(indices) == list(range(13, 32))
    assert [sorted(cluster) for cluster in find_unknown_clusters(pool)] == [list(range(1, 12))]


def test_a_small_class_beside_junk_is_not_foreign():
    # Nine of each rare image's ten neighbours are junk, at a cosine of 0.7.
    embeddings, is_unknown = [[1, 1]] * 2 + [[1, 0]] * 20, np.arange(22) >= 2
    pool = build_pool([[0.1, 0.9]] * 22, [9, 3], embeddings, is_unknown)
    indices, _ = select_candidates(pool, partial(rank_pool, pool, np.array([9, 3])), 5)
    assert indices.tolist() == [0, 1]


@given(st.integers(1, 500), st.integers(1, 40), st.integers(1, 50))
def test_selection_replaces_duplicates_until_the_pool_is_exhausted(size, count, stride):
    generator, counts = np.random.default_rng(size), np.array([30, 10, 2])
    embeddings = generator.integers(-50, 50, (size, 8))
    pool = build_pool(generator.dirichlet(np.ones(3), size), counts, embeddings)
    rank = partial(rank_pool, pool, counts)
    indices, scores = select_candidates(pool, rank, count, lambda ranked: ranked % stride > 0)
    assert len(set(indices)) == len(indices) == min(count, len(range(0, size, stride)))
    assert not (indices % stride).any()
    assert (np.diff(scores) <= 0).all()


@pytest.fixture
def pool(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_classes(tmp_path / "pool", {"red": 30, "green": 12, "blue": 6}, seed=5)


def test_a_class_is_found_without_duplicates_or_junk(model_directory, photos, pool, run_cli):
    for path in (photos / "train" / "blue").iterdir():
        shutil.copy(path, pool / f"training-{path.name}")
    ImageOps.mirror(Image.open(pool / "blue" / "0.png")).save(pool / "blue" / "0-mirrored.png")
    generator = np.random.default_rng(0)
    for number in range(12):
        make_photo(generator).save(pool / f"junk-{number}.png")
    (pool / "broken.png").write_bytes(b"not an image")

    result = run_cli("search", model_directory, "pool", "--class", "Blue", "--count", 60)
    paths = [candidate["path"].replace("-mirrored", "") for candidate in result["candidates"]]
    blue_paths = [path for path in paths if "blue" in path]
    assert len(blue_paths) >= 5 and paths[: len(blue_paths)] == blue_paths
    assert len(set(paths)) == len(paths)
    assert not [path for path in paths if "junk" in path or "training" in path]
    assert {candidate["label"] for candidate in result["candidates"]} == {"blue"}
    assert (result["image_count"], len(result["problems"])) == (48 + 8 + 1 + 12, 1)


def test_a_new_class_is_a_cluster(model, pool):
    generator = np.random.default_rng(7)
    for number in range(15):
        Image.fromarray(make_noisy_image(COLOURS[3], generator)).save(pool / f"new-{number}.png")
    result = tailwise.search(model, pool, count=10)
    assert [cluster.size for cluster in result.clusters] == [15]
    assert all("new-" in path for path in result.clusters[0].paths)
    assert len(result.candidates) == 10
    assert not any("new-" in candidate.path for candidate in result.candidates)


def test_searches_compute_each_feature_once(model_directory, pool, run_cli, monkeypatch, tmp_path):
    arguments = ("search", model_directory, pool, "--count", 5, "--out", "found.csv")
    batch_sizes, embed = [], Network.embed

    def record_embed(network, pixels):
        batch_sizes.append(len(pixels))
        return embed(network, pixels)

    monkeypatch.setenv("TAILWISE_CACHE", str(tmp_path / "empty-cache"))
    monkeypatch.setattr(Network, "embed", record_embed)
    first = run_cli(*arguments)
    assert 0 < sum(batch_sizes) <= first["image_count"]
    monkeypatch.delattr(Network, "embed")
    assert run_cli(*arguments) == first
    with (pool.parent / "found.csv").open() as file:
        rows = [{**row, "score": float(row["score"])} for row in csv.DictReader(file)]
    assert (rows, len(rows), first["page"]) == (first["candidates"], 5, "found.html")
    error = run_cli("inspect", pool, "--labels", "found.csv", fails=True)["error"]
    assert "unedited output of `search`" in error


def test_a_model_without_records_searches_too(model, pool):
    model.save("shared", records=False)
    result = tailwise.search("shared", pool, count=3, class_name="blue")
    result.write_page("page.html")
    assert [Path(item.path).parent.name for item in result.candidates] == ["blue"] * 3
    assert "Nearest training" not in Path("page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--class", "bleu"], "Did you mean 'blue'?"),
        (["--count", 0], "--count must lie between 1 and"),
        (["--out", "found.txt"], "--out names a CSV file"),
        (["--page", "notes.html"], "notes.html exists"),
        (["--exclude", "*.png"], "holds no images"),
    ],
)
def test_bad_flags_are_errors(model_directory, pool, run_cli, flags, expected):
    (pool.parent / "notes.html").write_text("mine")
    assert expected in run_cli("search", model_directory, pool, *flags, fails=True)["error"]


def test_a_page_needs_files(model, tmp_path):
    result = tailwise.search(model, list(make_arrays([3, 3], seed=9)[0]), count=2, unknown_rate=0)
    with pytest.raises(tailwise.DataError, match="is no file"):
        result.write_page(tmp_path / "page.html")
