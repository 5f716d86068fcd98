import io
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import make_arrays, write_classes
from PIL import Image

import tailwise
from tailwise import ConfigError, DataError
from tailwise.data.readers.options import ReadOptions
from tailwise.data.readers.sources import read_data


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "data/train", {"red": 4, "green": 2})
    write_classes(tmp_path / "data/test", {"red": 2, "green": 2}, seed=1)
    write_classes(tmp_path, {"pool": 4}, seed=2)


@pytest.fixture
def write_manifest(tmp_path):
    def write_rows(*rows, name="labels.csv", header="path,label"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("\n".join([header, *rows]), encoding="utf-8")
        return name

    return write_rows


def test_a_manifest_adds_images_and_classes_and_corrects_labels(write_manifest, run_cli, tmp_path):
    manifest = write_manifest(
        f"{tmp_path}/pool/0.png,Green",  # absolute, with another spelling of the class
        "../pool/1.png,'=blue",  # relative to the manifest, with an escaped formula
        "pool/2.png,",  # skipped
        "train/red/0.png,green",  # relative to DATA
        "data/test/green/1.png,red",  # relative to the working directory
        name="downloads/labels.csv",
    )
    files = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert run_cli("inspect", "data", "--labels", manifest)["splits"] == {
        "train": {"green": 4, "red": 3, "=blue": 1},
        "test": {"green": 1, "red": 3, "=blue": 0},
    }
    assert files == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


def test_a_later_manifest_takes_precedence_and_an_emptied_class_is_dropped(write_manifest):
    first = write_manifest("pool/0.png,blue", "train/green/0.png,red", name="first.csv")
    second = write_manifest("pool/0.png,yellow", "train/green/1.png,red", name="second.csv")
    train = read_data("data", ReadOptions(labels=[first, second])).splits["train"]
    assert (train.classes, train.counts.tolist()) == (("red", "yellow"), [6, 1])
    assert train.is_added.tolist() == [False] * 6 + [True]


def test_spellings_of_a_new_class_are_one_class(write_manifest):
    manifest = write_manifest("pool/0.png,cafe\u0301", "pool/1.png,Caf\u00e9")
    assert tailwise.inspect("data", labels=manifest).splits["train"]["caf\u00e9"] == 2


def test_a_manifest_inside_data_is_applied_once(write_manifest):
    manifest = write_manifest("train/red/0.png,green", name="data/labels.csv")
    assert tailwise.inspect("data", labels=manifest).splits["train"] == {"green": 3, "red": 3}


def test_images_in_memory_and_in_parquet_are_named_by_index(write_manifest):
    images, labels = make_arrays([2, 2])
    files = [io.BytesIO() for _ in images]
    for pixels, file in zip(images, files, strict=True):
        Image.fromarray(pixels).save(file, "png")
    pq.write_table(pa.table({"image": [file.getvalue() for file in files]}), "pool.parquet")
    options = ReadOptions(labels=write_manifest("image 0,1", "pool.parquet#3,0"))
    train = read_data((images, labels), options).splits["train"]
    assert train.labels.tolist() == [1, 0, 1, 1, 0]
    assert train.read(4) == files[3].getvalue()
    with pytest.raises(DataError, match="only 4 rows"):
        read_data("data", ReadOptions(labels=write_manifest("pool.parquet#4,red")))


def test_added_images_join_the_groups_of_data(write_manifest):
    rows = [f"data/train/red/{n}.png,{'ab'[n % 2]},{n // 2}" for n in range(4)]
    data = write_manifest(*rows, name="data.csv", header="path,label,patient_id")
    manifest = write_manifest("pool/0.png,a,01", "pool/1.png,a,7", header="path,label,PatientID")
    train = read_data(data, ReadOptions(labels=manifest)).splits["train"]
    assert train.groups[4] == train.groups[2] == train.groups[3]
    assert len(set(train.groups)) == 3
    options = ReadOptions(labels=manifest, group_pattern=r"^[^/]+/(\d)")
    assert read_data("data/train", options).splits["train"].groups[-2:].tolist() == ["0", "1"]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (["pool/0.png,red", "pool/9.png,red"], "line 3, lists 'pool/9.png', which is neither"),
        (["pool/0.png,red", "./pool/0.png,green"], "but an earlier row labels it 'red'"),
        (["pool/0.png,"], "has no label in the column 'label'"),
        ([], "lists no images"),
    ],
)
def test_a_faulty_manifest_is_an_error(write_manifest, rows, expected):
    with pytest.raises(DataError, match=re.escape(expected)):
        tailwise.inspect("data", labels=write_manifest(*rows))


def test_a_path_in_both_data_and_val_is_an_error(write_manifest):
    with pytest.raises(DataError, match="matches both"):
        tailwise.inspect("data/train", val="data/test", labels=write_manifest("red/0.png,green"))


def test_labels_takes_only_paths():
    with pytest.raises(ConfigError, match=r"data=\(images, labels\)"):
        tailwise.inspect("data", labels=np.arange(3))
    with pytest.raises(DataError, match=r"absent\.csv is not a file"):
        tailwise.inspect("data", labels="absent.csv")
