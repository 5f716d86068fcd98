"""The standard layouts, and data that is already in Python."""

import hashlib
import io
import json
import os
import pickle
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torchvision
from helpers import make_arrays, write_classes
from PIL import Image

import tailwise
from tailwise import DataError
from tailwise.common.errors import CacheError
from tailwise.data.decoded_images import decode_dataset
from tailwise.data.decoding import decode
from tailwise.data.readers import cifar, parquet_spool
from tailwise.data.readers.options import ReadOptions
from tailwise.data.readers.sources import read_data
from tailwise.data.readers.unlabelled import read_unlabelled
from tailwise.data.resize import ResizeConfig

PIXELS = np.random.default_rng(0).integers(256, size=(2, 3072), dtype=np.uint8)
BATCHES = [f"data_batch_{n}" for n in range(1, 6)] + ["test_batch"]


def encode_records(*prefix):
    return b"".join(bytes([*prefix, 1 - row]) + PIXELS[row].tobytes() for row in range(2))


def encode_pickle(**content):
    return pickle.dumps(content, protocol=2)


CIFAR_LAYOUTS = {
    "cifar-10-batches-bin": {
        "batches.meta.txt": b"z\na\n\n",
        **{f"{n}.bin": encode_records() for n in BATCHES},
    },
    "cifar-100-binary": {
        "fine_label_names.txt": b"z\na\n",
        "train.bin": encode_records(7),
        "test.bin": encode_records(7),
    },
    "cifar-10-batches-py": {
        "batches.meta": encode_pickle(label_names=["z", "a"]),
        **dict.fromkeys(BATCHES, encode_pickle(data=PIXELS, labels=[1, 0])),
    },
    "cifar-100-python": {
        "meta": encode_pickle(fine_label_names=["z", "a"]),
        **dict.fromkeys(("train", "test"), encode_pickle(data=PIXELS, fine_labels=[1, 0])),
    },
}


def write_cifar(directory, layout, **changes):
    (directory / layout).mkdir(parents=True)
    for name, content in {**CIFAR_LAYOUTS[layout], **changes}.items():
        (directory / layout / name).write_bytes(content)
    with tarfile.open(directory / "archive.tar.gz", "w:gz") as archive:
        archive.add(directory / layout, layout)
    return directory / "archive.tar.gz"


@pytest.mark.parametrize("layout", CIFAR_LAYOUTS)
def test_cifar_archives_and_their_directories(tmp_path, layout):
    for path in (write_cifar(tmp_path, layout), tmp_path / layout, tmp_path):
        test = read_data(path).splits["test"]
        assert (test.classes, test.labels.tolist()) == (("z", "a"), [1, 0])
        # Row 0, column 1 of the red, green and blue planes.
        assert (
            decode(test.read(1), ResizeConfig(32))[0, 1].tolist()
            == PIXELS[1, [1, 1025, 2049]].tolist()
        )


def test_a_cifar_pickle_cannot_call_anything(tmp_path):
    archive = write_cifar(
        tmp_path, "cifar-100-python", meta=encode_pickle(fine_label_names=os.getcwd)
    )
    with pytest.raises(DataError, match="getcwd"):
        read_data(archive)


def test_cifar_by_name_is_checked_and_downloaded_once(tmp_path, monkeypatch):
    archive = write_cifar(tmp_path / "site", "cifar-10-batches-bin")
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=archive.parent)
    )
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("TAILWISE_CIFAR_URL", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("TAILWISE_CACHE", str(tmp_path / "cache"))
    with server:
        with pytest.raises(DataError, match="Could not download"):
            read_data("cifar10")
        monkeypatch.setitem(cifar.ARCHIVES, "cifar10", (archive.name, "0" * 32))
        with pytest.raises(DataError, match="checksum"):
            read_data("cifar10")
        assert not (tmp_path / "cache" / archive.name).exists()
        md5 = hashlib.md5(archive.read_bytes()).hexdigest()
        monkeypatch.setitem(cifar.ARCHIVES, "cifar10", (archive.name, md5))
        assert len(read_data("cifar10").splits["train"]) == 10
        server.shutdown()
    assert len(read_data("cifar10").splits["train"]) == 10


def encode_png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "png")
    return file.getvalue()


def test_hugging_face_parquet(tmp_path):
    images, _ = make_arrays([4])
    names = {"info": {"features": {"label": {"names": ["zebra", "ant"]}}}}
    (tmp_path / "data").mkdir()
    shards = {
        "train-00000": [0, 0],
        "train-00001": [1, 0],
        "validation-00000": [1, 1],
        "test-0": [-1, -1],
    }
    for name, labels in shards.items():
        table = pa.table(
            {"img": [{"bytes": encode_png(x), "path": None} for x in images[:2]], "label": labels}
        )
        table = table.replace_schema_metadata({"huggingface": json.dumps(names)})
        pq.write_table(table, tmp_path / "data" / f"{name}.parquet")
    found = tailwise.inspect(tmp_path)
    assert found.classes == ("zebra", "ant")
    assert found.splits == {"train": {"zebra": 3, "ant": 1}, "val": {"zebra": 0, "ant": 2}}
    (tmp_path / "data" / "train-00001.parquet").write_text("truncated")
    with pytest.raises(DataError, match="not valid parquet"):
        read_data(tmp_path)


def test_tiny_imagenet_protocol(tmp_path, run_cli):
    for seed, wnid in enumerate(("n02", "n01")):
        write_classes(tmp_path / "train" / wnid, {"images": 3}, seed)
        (tmp_path / "train" / wnid / f"{wnid}_boxes.txt").write_text("boxes")
    write_classes(tmp_path / "val", {"images": 2}, seed=2)
    write_classes(tmp_path / "test", {"images": 1}, seed=3)
    (tmp_path / "val" / "val_annotations.txt").write_text(
        "0.png\tn02\t0\t0\t9\t9\n1.png\tn02\t0\t0\t9\t9\n"
    )
    found = run_cli(
        "train", tmp_path, "--recipe", "ce-drs", "--protocol", "tiny-imagenet", "--epochs", 1,
        "--out", tmp_path / ".model", "--no-report",
    )  # fmt: skip
    assert {name: s["support"] for name, s in found["metrics"]["per_class"].items()} == {
        "n01": 0,
        "n02": 2,
    }


def test_imagenet_protocol_on_lists(tmp_path, run_cli):
    write_classes(tmp_path / "images" / "train", {"n 1": 2, "n2": 2})
    lines = "train/n 1/0.png 10\ntrain/n 1/1.png 10\n\ntrain/n2/0.png 2\ntrain/n2/1.png 2\n"
    for split in ("train", "val", "test"):
        (tmp_path / f"ImageNet_LT_{split}.txt").write_text(lines)
    found = run_cli(
        "train", tmp_path / "ImageNet_LT_train.txt", "--root", tmp_path / "images",
        "--recipe", "la", "--protocol", "imagenet", "--epochs", 1,
        "--out", tmp_path / "model", "--no-report",
    )  # fmt: skip
    assert (found["split"], list(found["metrics"]["per_class"])) == ("test", ["2", "10"])


def test_arrays_and_datasets_give_the_same_pixels():
    images, labels = make_arrays([2, 1])
    floats = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
    for data in (
        (images, labels),
        (floats, torch.from_numpy(labels)),
        ([Image.fromarray(image) for image in images], ["0", "0", "1"]),
        torch.utils.data.TensorDataset(floats, torch.from_numpy(labels)),
    ):
        pixels, _ = decode_dataset(read_data(data).splits["train"], ResizeConfig(16))
        assert (pixels.resident == images).all()
        assert (pixels.images.classes, pixels.images.labels.tolist()) == (("0", "1"), [0, 0, 1])


def test_an_image_folder_keeps_its_names(photos):
    dataset = torchvision.datasets.ImageFolder(photos / "test")
    assert tailwise.inspect(dataset).classes == ("blue", "green", "red")
    subset = torch.utils.data.Subset(dataset, [0, 17])
    assert tailwise.inspect(subset).splits == {"train": {"blue": 1, "red": 1}}


def test_normalised_tensors_are_refused(model):
    with pytest.raises(DataError, match="unnormalised"):
        model.evaluate((torch.randn(2, 3, 8, 8), ["red", "blue"]))


def test_a_hugging_face_dataset():
    datasets = pytest.importorskip("datasets")
    images, labels = make_arrays([2, 1])
    features = datasets.Features(
        image=datasets.Image(), label=datasets.ClassLabel(names=["z", "a"])
    )
    split = datasets.Dataset.from_dict(
        {"image": [encode_png(x) for x in images], "label": labels}, features
    )
    found = tailwise.inspect(datasets.DatasetDict(train=split, validation=split.select([2])))
    assert found.splits == {"train": {"z": 2, "a": 1}, "val": {"z": 0, "a": 1}}


def test_parquet_columns_and_stray_files_keep_test_rows_out_of_training(tmp_path):
    table = pa.table(
        {"image": [encode_png(x) for x in make_arrays([3])[0]], "label": ["a", "b", "a"]}
    )
    for name in ("train-0", "extra-0"):
        pq.write_table(table, tmp_path / f"{name}.parquet")
    found = tailwise.inspect(tmp_path)
    assert found.splits == {"train": {"a": 2, "b": 1}}
    assert found.problems[0].path.endswith("extra-0.parquet")
    table = table.append_column("split", [["train", "Train", "test"]]).append_column(
        "group", [[7, 7, 8]]
    )
    pq.write_table(table, tmp_path / "all.parquet")
    splits = read_data(tmp_path / "all.parquet").splits
    assert (splits["train"].groups.tolist(), len(splits["test"])) == (["7", "7"], 1)


def test_a_datasets_items_count_for_more_than_its_targets(photos):
    class Merged(torchvision.datasets.ImageFolder):
        def __getitem__(self, row):
            image, label = super().__getitem__(row)
            return image, min(label, 1)

    assert tailwise.inspect(Merged(photos / "test")).splits == {"train": {"0": 6, "1": 12}}


def write_parquet(path, labels, seed=0, **columns):
    images = make_arrays([len(labels)], seed)[0]
    cells = [{"bytes": encode_png(x), "path": f"p{i // 2}_{i}.png"} for i, x in enumerate(images)]
    path.parent.mkdir(parents=True, exist_ok=True)
    label_column = {"label": labels} if any(labels) else {}
    pq.write_table(pa.table({**columns, "image": cells, **label_column}), path)
    return images


@pytest.mark.parametrize(
    ("training_name", "test_name"),
    [
        ("default/partial-train/0000", "default/partial-test/0000"),
        ("train-0", "eval-0"),
        ("split=train/part-0", "split=test/part-0"),
        ("train/part_1/0", "test/part_1/0"),
    ],
)
def test_parquet_splits_from_names(tmp_path, run_cli, training_name, test_name):
    write_parquet(tmp_path / f"{training_name}.parquet", ["a", "b", "a"])
    write_parquet(tmp_path / f"{test_name}.parquet", ["b"], seed=1)
    Image.new("RGB", (8, 8)).save(tmp_path / "preview.png")
    expected = {"train": {"a": 2, "b": 1}, "test": {"a": 0, "b": 1}}
    assert run_cli("inspect", tmp_path)["splits"] == tailwise.inspect(tmp_path).splits == expected


def test_parquet_with_a_mask_column_and_a_subset_column(tmp_path):
    masks = [{"bytes": encode_png(np.zeros((16, 16), np.uint8)), "path": None}] * 3
    path = tmp_path / "all.parquet"
    images = write_parquet(path, ["a", "b", "a"], mask=masks, subset=["train", "train", "test"])
    test = read_data(path).splits["test"]
    assert (test.pixels(0, ResizeConfig(16)) == images[2]).all()
    assert (
        not read_data(path, ReadOptions(path_column="mask"))
        .splits["test"]
        .pixels(0, ResizeConfig(16))
        .any()
    )


@pytest.mark.parametrize(
    "names", [("small/train-0", "large/train-0"), ("small-train", "large-train")]
)
def test_two_parquet_configurations_are_an_error(tmp_path, run_cli, names):
    write_parquet(tmp_path / f"{names[0]}.parquet", ["a", "b"])
    write_parquet(tmp_path / f"{names[1]}.parquet", ["a", "b", "b"])
    with pytest.raises(DataError, match=r"'large.*'small.*--exclude"):
        tailwise.inspect(tmp_path)
    assert "configurations" in str(run_cli("inspect", tmp_path, fails=True))
    assert len(read_data(tmp_path, ReadOptions(exclude=["large*"])).splits["train"]) == 2


def test_a_test_parquet_without_labels_is_counted(tmp_path):
    write_parquet(tmp_path / "train.parquet", ["a", "b"])
    write_parquet(tmp_path / "test.parquet", [None] * 3, seed=1)
    found = tailwise.inspect(tmp_path)
    assert found.splits == {"train": {"a": 1, "b": 1}}
    assert "3 images without a label" in found.problems[0].problem
    assert len(read_unlabelled(tmp_path / "test.parquet")) == 3


def test_path_options_apply_to_the_names_stored_in_parquet(tmp_path):
    write_parquet(tmp_path / "train.parquet", ["a", "b", "a", "b"])
    options = ReadOptions(group_pattern=r"p(\d)_", exclude=["*_0.png"])
    assert read_data(tmp_path, options).splits["train"].groups.tolist() == ["0", "1", "1"]


def test_the_parquet_spool_is_capped(tmp_path, monkeypatch):
    write_parquet(tmp_path / "train.parquet", ["a", "b"])
    monkeypatch.setattr(parquet_spool, "MAX_FREE_SPACE_SHARE", 1e-15)
    with pytest.raises(CacheError, match=r"free space.*TAILWISE_CACHE"):
        tailwise.inspect(tmp_path)


@pytest.mark.parametrize(
    "convert",
    [lambda frame: frame, lambda frame: frame.set_index("image"), pl.from_pandas, pa.table],
)
def test_data_frames_keep_their_row_order(photos, model, convert):
    labels = ["blue", "red", None, "green"]
    paths = [str(photos / "test" / (label or "red") / f"{i}.png") for i, label in enumerate(labels)]
    frame = pd.DataFrame({"image": paths, "label": labels}).iloc[[3, 0, 2, 1]]
    assert tailwise.inspect(convert(frame)).splits == {"train": {"blue": 1, "green": 1, "red": 1}}
    predictions = model.predict(convert(frame))
    assert [row.path for row in predictions] == frame["image"].tolist()
    assert [row.label for row in predictions] == ["green", "blue", "red", "red"]


def test_frames_by_split_and_with_embedded_images():
    cells = list(map(encode_png, make_arrays([3])[0]))
    frame = pl.DataFrame({"photo": cells, "dx": ["a", "b", "a"], "group": [1, 2, 3]})
    found = read_data({"train": frame[:2], "eval": frame[2:].lazy()})
    assert found.splits["train"].classes == ("a", "b")
    assert (found.splits["test"].read(0), found.splits["test"].groups.tolist()) == (cells[2], ["3"])


def test_a_file_object_is_one_image(photos, model):
    path = photos / "test" / "green" / "0.png"
    (expected,) = model.predict(path)
    written = io.BytesIO()
    written.write(path.read_bytes())
    with path.open("rb") as file:
        for image in (path.read_bytes(), bytearray(path.read_bytes()), written, file, [file]):
            (actual,) = model.predict(image)
            assert (actual.label, actual.probability) == (expected.label, expected.probability)
        assert (actual.path, file.tell()) == (str(path), 0)


def test_a_label_file_object_is_data(photos):
    text = "path,label\nred/0.png,x\nblue/1.png,y\n"
    for file in (io.StringIO(text), io.BytesIO(text.encode("utf-16"))):
        assert tailwise.inspect(file, root=photos / "test").splits == {"train": {"x": 1, "y": 1}}


def test_predict_takes_a_manifest(photos, model_directory, tmp_path, run_cli):
    paths = [str(photos / "test" / name / "0.png") for name in ("red", "blue", "red")]
    (tmp_path / "list.csv").write_text("\n".join(["filename", *paths]))
    rows = run_cli("predict", model_directory, tmp_path / "list.csv")["predictions"]
    assert [row["path"] for row in rows] == paths
    images = read_unlabelled([tmp_path / "list.csv", b""], ReadOptions(exclude=["blue"]))
    assert (images.labels, images.classes) == (None, ())
    assert [images.name(index) for index in range(len(images))] == [paths[0], paths[2], "image 3"]


def test_a_label_file_whose_name_is_a_split_is_still_the_training_data(photos, tmp_path):
    (tmp_path / "test.csv").write_text("path,label\nred/0.png,x\n")
    assert tailwise.inspect(tmp_path / "test.csv", root=photos / "test").splits == {
        "train": {"x": 1}
    }
