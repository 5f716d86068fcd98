"""Directories as DATA: class directories, split directories and the files in them."""

import shutil

import numpy as np
import pytest
from helpers import TINY_FLAGS, train_tiny_model, write_classes
from PIL import Image

import tailwise
from tailwise import DataError
from tailwise.common.errors import ConfigError
from tailwise.data.dataset import ImageSet
from tailwise.data.readers.options import ReadOptions
from tailwise.data.readers.sources import read_data
from tailwise.data.readers.unlabelled import read_unlabelled
from tailwise.data.source import Source


def test_system_files_change_nothing(tmp_path):
    write_classes(tmp_path / "train", {"a": 2, "b": 3})
    before = tailwise.inspect(tmp_path)
    for parent in (tmp_path, tmp_path / "train", tmp_path / "train" / "a"):
        write_classes(parent, {".ipynb_checkpoints": 1, "__MACOSX": 1})
        for name in ("._0.jpg", ".DS_Store", "Thumbs.db", "notes.txt", "0.png:Zone.Identifier"):
            (parent / name).write_text("no image")
        (parent / "itself").symlink_to("itself")
        (parent / "here").symlink_to(".")
        (parent / "above").symlink_to("..")
    assert tailwise.inspect(tmp_path) == before
    assert before.splits == {"train": {"a": 2, "b": 3}}
    assert not before.problems


def test_numbered_directories_sort_as_numbers(tmp_path):
    write_classes(tmp_path, {str(number): 1 for number in range(12)})
    assert tailwise.inspect(tmp_path).classes == tuple(map(str, range(12)))


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("Train/a valid/a TEST/a", "train/a val/a test/a"),
        ("training_set/a test_set/a", "train/a test/a"),
        ("train/a eval/a", "train/a test/a"),
        ("train/a eval/a test/a", "train/a val/a test/a"),
        ("seg_train/seg_train/a seg_test/seg_test/a seg_pred/seg_pred", "train/a test/a"),
        ("archive/x/train/a archive/x/test/a", "train/a test/a"),
        ("PetImages/a PetImages/b", "train/a train/b"),
        ("a/train a/test b/train", "train/a train/b test/a"),
        ("train/a/images val/a test/images", "train/a val/a"),
        ("train/a train/b test", "train/a train/b"),
        ("bus train", "train/bus train/train"),
        ("train/bus train/train test/train", "train/bus train/train test/train"),
        ("bullet_train/day test_tube/day", "train/bullet_train train/test_tube"),
        ("bullet_train/day bus/day", "train/bullet_train train/bus"),
        ("cat/day cat/night", "train/cat"),
    ],
)
def test_layouts(tmp_path, run_cli, directories, expected):
    write_classes(tmp_path, dict.fromkeys(directories.split(), 1))
    splits = tailwise.inspect(tmp_path).splits
    actual = [
        f"{split}/{name}" for split in splits for name in splits[split] if splits[split][name]
    ]
    assert actual == expected.split()
    assert run_cli("inspect", tmp_path)["splits"] == splits


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ("bus train/steam", "split or a class"),
        ("train test", "no class directories"),
        ("train/a val/a valid/a", "name the same split"),
    ],
)
def test_unclear_layouts_are_errors(tmp_path, directories, message):
    write_classes(tmp_path, dict.fromkeys(directories.split(), 1))
    with pytest.raises(DataError, match=message):
        tailwise.inspect(tmp_path)


def test_tiny_imagenet_with_val_sorted_by_class(tmp_path):
    write_classes(
        tmp_path, {"train/n1/images": 2, "train/n2/images": 2, "val/n2": 1, "test/images": 1}
    )
    (tmp_path / "val" / "val_annotations.txt").write_text("0.png\tn2\t0\t0\t9\t9\n")
    found = tailwise.inspect(tmp_path)
    assert found.splits == {"train": {"n1": 2, "n2": 2}, "test": {"n1": 0, "n2": 1}}


def test_labels_are_matched_by_name(model, photos, tmp_path):
    shutil.copytree(photos / "test" / "red", tmp_path / "Red")
    scores = model.evaluate(tmp_path)
    assert scores.per_class["red"].recall == 1
    assert scores.unmeasured == ["blue", "green"]
    (tmp_path / "Red").rename(tmp_path / "redd")
    with pytest.raises(DataError, match=r"'redd'.*Did you mean 'red'"):
        model.evaluate(tmp_path)


def test_an_empty_directory_is_a_class_and_one_of_documents_is_not(tmp_path):
    write_classes(tmp_path, {"a": 2, "b": 2, "empty": 0, "docs": 0})
    (tmp_path / "docs" / "protocol.pdf").touch()
    assert tailwise.inspect(tmp_path).classes == ("a", "b", "empty")
    with pytest.raises(DataError, match="'empty' has no"):
        train_tiny_model(tmp_path)


def test_too_many_classes_are_refused():
    with pytest.raises(DataError, match="limit is 100,000"):
        ImageSet.from_labels(Source(bytes, str), range(100_001))


def test_images_are_found_under_any_name(tmp_path, model, run_cli):
    names = ["IMG 2024.05.01", "a.jpg_large", "b.jpg?w=640", "scraped", "view.php"]
    write_classes(tmp_path, {"a": len(names)})
    for index, name in enumerate(names):
        (tmp_path / "a" / f"{index}.png").rename(tmp_path / "a" / name)
    for name in ("LICENSE", "a.jpg_large.txt", "notes.rst"):
        (tmp_path / "a" / name).write_text("no image")
    assert run_cli("inspect", tmp_path)["splits"] == {"train": {"a": 5}}
    assert [row.path for row in model.predict(tmp_path)] == [str(tmp_path / "a" / n) for n in names]


@pytest.mark.parametrize(
    ("photo_name", "mask_name", "pattern"),
    [
        ("{}/{}.jpg", "{}/{}.png", "*.png"),
        ("{}/{}.tif", "{}/{}.png", "*.png"),
        ("{}/{}.png", "{}/{}_mask.png", "*_mask*"),
        ("{}/images/{}.png", "{}/masks/{}.png", "masks"),
    ],
)
def test_masks_beside_photos_are_an_error(tmp_path, run_cli, photo_name, mask_name, pattern):
    generator = np.random.default_rng(0)
    for label, index in [("a", 0), ("a", 1), ("b", 0)]:
        photo = generator.integers(256, size=(24, 24), dtype=np.uint8)
        for name, pixels in ((photo_name, photo), (mask_name, photo > 200)):
            path = tmp_path / name.format(label, index)
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
    with pytest.raises(DataError, match="3 pairs") as error:
        tailwise.inspect(tmp_path)
    assert f"--exclude '{pattern}'" in str(error.value)
    assert mask_name.format("a", 0) in str(run_cli("inspect", tmp_path, fails=True))
    assert read_data(tmp_path, ReadOptions(exclude=[pattern])).splits["train"].counts.tolist() == [
        2,
        1,
    ]


def test_photos_that_are_named_like_masks_are_photos(tmp_path):
    write_classes(tmp_path, {"mask": 2, "none": 2})
    Image.effect_noise((24, 20), 50).save(tmp_path / "none" / "0.jpg")
    assert tailwise.inspect(tmp_path).splits == {"train": {"mask": 2, "none": 3}}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("b", {"a": 4}),
        ("a/old/", {"a": 2, "b": 1}),
        ("**/old/**", {"a": 2, "b": 1}),
        ("1.*", {"a": 2, "b": 1}),
        ("*s", {"a": 4, "b": 1}),
        ("photos/b", {"a": 4}),
    ],
)
def test_exclude(tmp_path, monkeypatch, pattern, expected):
    write_classes(tmp_path / "photos", {"a": 2, "a/old": 2, "b": 1})
    monkeypatch.chdir(tmp_path)
    for data in ("photos", tmp_path / "photos"):
        images = read_data(data, ReadOptions(exclude=[pattern])).splits["train"]
        assert dict(zip(images.classes, images.counts, strict=True)) == expected
        assert len(read_unlabelled(data, ReadOptions(exclude=[pattern]))) == len(images)


def test_group_pattern(tmp_path):
    write_classes(tmp_path, {"a/case07": 2, "b/Case7": 1, "b/other": 1})
    found = read_data(tmp_path, ReadOptions(group_pattern=r"ase(\d+)/"))
    assert found.splits["train"].groups.tolist() == ["7", "7", "7", ""]
    assert found.base_directory == tmp_path
    with pytest.raises(DataError, match=r"matches none.*a/case07/0\.png"):
        read_data(tmp_path, ReadOptions(group_pattern="patient"))
    with pytest.raises(ConfigError, match="not a regular expression"):
        ReadOptions(group_pattern="(")


def test_own_output_is_not_data(tmp_path, monkeypatch):
    write_classes(tmp_path, {"a": 2, "b": 2, "runs": 0})
    monkeypatch.chdir(tmp_path)
    expected = tailwise.inspect(".")
    assert expected.classes == ("a", "b")
    for name in (
        "runs/model/model.json",
        "runs/model/model.safetensors",
        "runs/model/evaluations/new/report.html",
        "interrupted/.unfinished/run.json",
        "a/running/.lock",
        "comparison/.outputs/checksum",
        "comparison/table.csv",
        "comparison/shared/phase.safetensors",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    rows = "".join(f"{name}/{index}.png,z,0.9\n" for name in "ab" for index in range(2))
    (tmp_path / "runs/model/held_out.csv").write_text(f"path,label,z\n{rows}")
    assert tailwise.inspect(".") == expected
    assert len(read_unlabelled(".")) == 4


@pytest.mark.parametrize("marker", [".lock", ".outputs", ".unfinished", "model.safetensors"])
@pytest.mark.parametrize("directory", ["train", "test", "train/a"])
def test_output_beside_images_hides_none_of_them(tmp_path, directory, marker):
    write_classes(tmp_path, {"train/a": 2, "train/shared": 1, "train/runs": 1, "test/a": 1})
    expected = tailwise.inspect(tmp_path)
    (tmp_path / directory / marker).touch()
    assert tailwise.inspect(tmp_path) == expected
    assert expected.splits["train"] == {"a": 2, "runs": 1, "shared": 1}


def test_an_experiment_inside_a_split_directory_leaves_the_data_unchanged(tmp_path, run_cli):
    write_classes(tmp_path, {"train/a": 4, "train/b": 4, "test/a": 2, "test/b": 2})
    expected = tailwise.inspect(tmp_path)
    flags = ("--recipes", "ce,ce+crt", "--seeds", 1, "--epochs", 1, *TINY_FLAGS)
    run_cli("compare", tmp_path, "--out", tmp_path / "train", *flags)
    assert tailwise.inspect(tmp_path) == expected


def test_training_twice_inside_the_data_directory(tmp_path, monkeypatch, run_cli):
    write_classes(tmp_path, {"a": 4, "b": 4})
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        run_cli("train", ".", "--recipe", "ce", "--epochs", 1, "--no-report", *TINY_FLAGS)
    assert len(list(tmp_path.glob("runs/*/model.json"))) == 2
    assert tailwise.inspect(".").splits == {"train": {"a": 4, "b": 4}}
