"""Label files that lie beside the images, in the formats in which they are published."""

import gzip
import json

import pytest
from helpers import write_classes

import tailwise
from tailwise import DataError
from tailwise.data.readers.options import ReadOptions
from tailwise.data.readers.sources import read_data
from tailwise.inference.predictions import Prediction, Predictions

LABELS = {"oak0": "oak", "oak1": "oak", "x2": "elm", "x3": "oak", "x4": None}
CLASSES = ["elm", "oak"]
LABELLED = {name: label for name, label in LABELS.items() if label}


def write_images(directory, names):
    write_classes(directory, {"new": len(names)})
    for index, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / "new" / f"{index}.png").rename(directory / name)
    (directory / "new").rmdir()


def format_rows(header, format_row):
    return "\n".join([header, *(format_row(name, label or "") for name, label in LABELS.items())])


def make_label_studio_task(name, label):
    results = [{"from_name": "tree", "value": {"choices": [label]}}] if label else []
    cancelled = {"was_cancelled": True, "result": [{"value": {"choices": ["yew"]}}]}
    return {
        "data": {"image": f"/data/upload/1/0a1b2c3d-{name}.png"},
        "annotations": [{"result": results}, cancelled],
    }


EXPORTS = {
    "metadata.jsonl": format_rows(
        "", lambda name, label: json.dumps({"file_name": f"{name}.png", "label": label or None})
    ),
    "ids.csv": format_rows("lesion_id,image_id,dx,dx_type,age", "L{0},{0},{1},histo,50".format),
    "_classes.csv": format_rows(
        "filename, elm, oak, Unlabeled",
        lambda name, label: ", ".join(
            [f"{name}.png", *(str(int(label == c)) for c in (*CLASSES, ""))]
        ),
    ),
    "label-studio.csv": format_rows(
        "annotation_id,annotator,choice,id,image",
        lambda name, label: f"7,1,{label},9,/data/local-files/?d=trees%5C{name}.png".replace(
            "%5C", "/"
        ),
    ),
    "via.csv": format_rows(
        "filename,file_size,file_attributes,region_count,region_id,region_attributes",
        '{0}.png,1,"{{""tree"":""{1}""}}",0,0,"{{}}"'.format,
    ),
    "list.txt": "\n".join(f"{name}.png {label}" for name, label in LABELLED.items()),
    "annotations/coco.json": {
        "images": [
            {"id": i, "file_name": f"{name}.png", "width": 24} for i, name in enumerate(LABELS)
        ],
        "categories": [{"id": 5, "name": "elm"}, {"id": 6, "name": "oak"}],
        "annotations": [
            {"image_id": i, "category_id": 5 + CLASSES.index(label)}
            for i, label in enumerate(LABELLED.values())
        ]
        * 2,
    },
    "label-studio.json": [make_label_studio_task(name, label) for name, label in LABELS.items()],
    "fiftyone.json": {
        "classes": CLASSES,
        "labels": {name: label and CLASSES.index(label) for name, label in LABELS.items()},
    },
    "samples.json": {
        "samples": [
            {"filepath": f"{name}.png", "tags": [], "ground_truth": label and {"label": label}}
            for name, label in LABELS.items()
        ]
    },
    "via.json": {
        f"{name}.png1": {
            "filename": f"{name}.png",
            "regions": [],
            "file_attributes": {"tree": label},
        }
        for name, label in LABELS.items()
    },
    "datumaro.json": {
        "categories": {"label": {"labels": [{"name": name} for name in CLASSES]}},
        "items": [
            {"id": name, "annotations": [{"label_id": CLASSES.index(label)}]}
            for name, label in LABELLED.items()
        ],
    },
    "createml.json": [
        {"image": f"{name}.png", "annotations": [{"label": label, "coordinates": {}}]}
        for name, label in LABELLED.items()
    ],
    "mapping.json": {f"{name}.png": label for name, label in LABELS.items()},
    "by-class.json": {c: [f"{name}.png" for name in LABELS if LABELS[name] == c] for c in CLASSES},
    "cvat.xml": "<annotations><meta/>{}</annotations>".format(
        "".join(
            f'<image name="{name}.png" subset="default"><tag label="{label}"/></image>'
            for name, label in LABELLED.items()
        )
    ),
}


@pytest.mark.parametrize("file_name", EXPORTS)
def test_a_label_file_overrides_batch_directories(tmp_path, run_cli, file_name):
    write_images(tmp_path, [f"batch_{index % 2}/{name}.png" for index, name in enumerate(LABELS)])
    content, path = EXPORTS[file_name], tmp_path / file_name
    path.parent.mkdir(exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    assert run_cli("inspect", tmp_path)["splits"] == {"train": {"elm": 1, "oak": 3}}
    for data in (tmp_path, path):
        found = read_data(data)
        images = found.splits["train"]
        actual = {
            images.name(i).rpartition("/")[2]: images.classes[images.labels[i]]
            for i in range(len(images))
        }
        assert actual == {f"{name}.png": label for name, label in LABELLED.items()}
        assert file_name in found.notes[0]
    assert "1 image without a label" in read_data(tmp_path).problems[0].problem


def test_annotation_files_of_single_images(tmp_path):
    write_images(tmp_path, ["images/a.png", "images/b.png"])
    (tmp_path / "images" / "a.json").write_text(
        '{"imagePath": "a.png", "flags": {"elm": true, "oak": false}}'
    )
    (tmp_path / "b.xml").write_text(
        "<annotation><filename>b.png</filename><object><name>oak</name></object></annotation>"
    )
    assert tailwise.inspect(tmp_path).splits == {"train": {"elm": 1, "oak": 1}}


def test_each_split_has_its_own_label_file(tmp_path):
    write_classes(tmp_path, {"train/monday": 2, "train/tuesday": 1, "test/monday": 1})
    rows = "file_name,label\nmonday/0.png,oak\n"
    (tmp_path / "train" / "metadata.csv").write_text(rows + "monday/1.png,elm\ntuesday/0.png,elm\n")
    (tmp_path / "test" / "metadata.csv").write_text(rows)
    expected = {"train": {"elm": 2, "oak": 1}, "test": {"elm": 0, "oak": 1}}
    assert tailwise.inspect(tmp_path).splits == expected


def test_a_competition_download(tmp_path):
    write_classes(tmp_path, {"train_images": 3, "test_images": 2})
    (tmp_path / "train.csv").write_text("id,has_cactus\n0,1\n1,0\n2,1\n")
    (tmp_path / "test.csv").write_text("id\n0\n1\n")
    (tmp_path / "sample_submission.csv").write_text("id,has_cactus\n0,0\n1,0\n")
    expected = {"train": {"0": 1, "1": 2}}
    assert tailwise.inspect(tmp_path).splits == expected
    assert tailwise.inspect(tmp_path / "train.csv").splits == expected
    assert (
        tailwise.inspect(tmp_path / "train.csv", root=tmp_path / "train_images").splits == expected
    )


def test_labels_groups_and_splits_in_separate_files(tmp_path):
    write_images(tmp_path, [f"images/{name}.png" for name in "abcd"])
    (tmp_path / "truth.csv").write_text("image,MEL,NV,UNK\na,1,0,0\nb,0,1,0\nc,0,1,0\nd,1,0,0\n")
    (tmp_path / "details.csv").write_text("image,eye,lesion_id\nd,x,4\nc,x,3\nb,y,2\na,y,1\n")
    (tmp_path / "test.txt").write_text("d\n")
    found = read_data(tmp_path)
    assert (found.group_column, found.splits["train"].groups.tolist()) == ("lesion_id", list("123"))
    assert (found.splits["test"].classes, len(found.splits["test"])) == (("MEL",), 1)


@pytest.mark.parametrize(
    "content",
    [
        "epoch,loss\n0,2.3\n1,1.1\n",
        "id,label\n0,x\n1,y\n",
        "name,count\ncat,2\ndog,2\n",
        'note\n"unclosed\n',
        "path,width,photographer\ncat/0.png,24,A\ncat/1.png,24,B\ndog/0.png,30,A\n",
        "path,label\nelsewhere/7.png,x\n",
        "path,label\ncat/0.png,Cat\n",
        "path,label\ncat/0.png,0\ncat/1.png,0\ndog/0.png,1\ndog/1.png,1\n",
        "path,Tier,Wetter\ncat/0.png,cat,a\ncat/1.png,cat,b\ndog/0.png,dog,a\n",
    ],
)
def test_unrelated_and_agreeing_files_leave_class_directories_as_they_are(tmp_path, content):
    write_classes(tmp_path, {"cat": 2, "dog": 2})
    expected = tailwise.inspect(tmp_path).splits
    for path in (tmp_path / "extra.csv", tmp_path / "cat" / "extra.csv", tmp_path / "extra.json"):
        path.write_text(
            content.replace("id,label", "id,value") if path.parent.name == "cat" else content
        )
    assert tailwise.inspect(tmp_path).splits == expected


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ("path,breed\ncat/0.png,x\ncat/1.png,y\ndog/0.png,z\ndog/1.png,z\n", "breed"),
        ("path,mood,pose\ncat/0.png,x,s\ncat/1.png,y,s\ndog/0.png,z,s\ndog/1.png,z,s\n", "mood"),
        ("path,label\ncat/0.png,z\n", "label"),
    ],
)
def test_an_unclear_label_source_is_an_error(tmp_path, run_cli, content, column):
    write_classes(tmp_path, {"cat": 2, "dog": 2})
    (tmp_path / "extra.csv").write_text(content)
    with pytest.raises(DataError, match=rf"extra\.csv.*'{column}'.*'cat', 'dog'.*--label-column"):
        tailwise.inspect(tmp_path)
    assert "--exclude 'extra.csv'" in str(run_cli("inspect", tmp_path, fails=True)).replace(
        "\\", ""
    )
    assert read_data(tmp_path, ReadOptions(label_column=column)).splits["train"].classes[-1] == "z"
    assert read_data(tmp_path, ReadOptions(exclude=["extra.csv"])).splits["train"].classes == (
        "cat",
        "dog",
    )


def test_label_files_that_disagree_are_an_error(tmp_path):
    write_classes(tmp_path, {"images": 2})
    (tmp_path / "first.csv").write_text("path,label\n0.png,x\n1.png,y\n")
    (tmp_path / "second.csv").write_text("path,label\n0.png,y\n1.png,y\n")
    with pytest.raises(DataError, match=r"first\.csv labels .* as 'x'.*second\.csv as 'y'"):
        tailwise.inspect(tmp_path)


def test_a_malformed_label_file_is_not_ignored(tmp_path):
    write_classes(tmp_path, {"monday": 1, "tuesday": 1})
    (tmp_path / "metadata.jsonl").write_text('{"file_name": "monday/0.png", "label": \n')
    with pytest.raises(DataError, match=r"metadata\.jsonl, line 1"):
        tailwise.inspect(tmp_path)


def test_images_with_several_classes_are_counted_or_refused(tmp_path):
    write_classes(tmp_path, {"images": 3})
    path = tmp_path / "labels.json"
    path.write_text(json.dumps({"0.png": ["x"], "1.png": ["y"], "2.png": ["x", "y"]}))
    found = tailwise.inspect(tmp_path)
    assert found.splits == {"train": {"x": 1, "y": 1}}
    assert "1 image with several classes" in found.problems[0].problem
    path.write_text(json.dumps({"0.png": ["x"], "1.png": ["y", "z"], "2.png": ["x", "y"]}))
    with pytest.raises(DataError, match="most images several classes"):
        tailwise.inspect(tmp_path)


@pytest.mark.parametrize("name", ["test_errors.csv", "eval_predictions.csv"])
def test_a_report_beside_class_directories_defines_no_split(tmp_path, name):
    write_classes(tmp_path, {"cat": 2, "dog": 2})
    (tmp_path / name).write_text("path,label\ncat/0.png,cat\n")
    assert tailwise.inspect(tmp_path).splits == {"train": {"cat": 2, "dog": 2}}
    (tmp_path / "test_labels.csv").write_text("path,label\ncat/0.png,cat\n")
    assert tailwise.inspect(tmp_path).splits["test"] == {"cat": 1, "dog": 0}


@pytest.mark.parametrize("header", ["file,folder,finding,eye", "file,folder,age,score"])
def test_batch_directories_are_never_classes_beside_a_label_file(tmp_path, header):
    write_classes(tmp_path, {"batch_a": 1, "batch_b": 1})
    (tmp_path / "list.csv").write_text(f"{header}\n0.png,batch_a,1,3\n0.png,batch_b,2,4\n")
    with pytest.raises(DataError, match=r"list\.csv.*--label-column"):
        tailwise.inspect(tmp_path)


@pytest.mark.parametrize("directory", ["images", "trees"])
def test_a_directory_of_figures_is_no_rival_to_a_label_file(tmp_path, directory):
    write_classes(tmp_path, {directory: 6, "figures": 1})
    rows = "".join(f"{directory}/{index}.png,{'xy'[index % 2]}\n" for index in range(6))
    (tmp_path / "list.csv").write_text(f"path,species\n{rows}")
    (tmp_path / "pixels.csv").write_text("p0,p1,label\n" + "10,20,x\n" * 200_000)
    assert tailwise.inspect(tmp_path).splits == {"train": {"x": 3, "y": 3}}


def test_a_label_file_whose_images_are_missing_is_not_ignored(tmp_path):
    write_classes(tmp_path, {"batch_a": 1, "batch_b": 1})
    (tmp_path / "metadata.csv").write_text("file_name,label\n7.jpg,x\n")
    with pytest.raises(DataError, match=r"metadata\.csv lists do not exist: '7\.jpg'"):
        tailwise.inspect(tmp_path)
    write_classes(tmp_path, {"cat": 1}, seed=1)
    assert tailwise.inspect(tmp_path).problems[0].path.endswith("metadata.csv")


@pytest.mark.parametrize("header", ["file,lens", "file,lens,operator"])
def test_a_table_inside_the_largest_class_directory_describes_that_class(tmp_path, header):
    write_classes(tmp_path, {"good": 6, "cracked": 1})
    rows = [f"{index}.png" + f",{'xy'[index % 2]}" * header.count(",") for index in range(6)]
    (tmp_path / "good" / "shots.csv").write_text("\n".join([header, *rows]))
    assert tailwise.inspect(tmp_path).splits == {"train": {"cracked": 1, "good": 6}}


SITE_LABELS = {"north/0.png": "x", "north/1.png": "y", "south/0.png": "x"}
SITE_TABLE = "path,label\n" + "".join(f"{path},{label}\n" for path, label in SITE_LABELS.items())


@pytest.fixture
def sites(tmp_path):
    return write_classes(tmp_path, {"north": 2, "south": 1})


def list_classes(data, **options):
    return read_data(data, ReadOptions(**options)).splits["train"].classes


@pytest.mark.parametrize(
    "name", ["license_plates.csv", "yield_prediction_labels.csv", "labels.csv.gz", "0.csv"]
)
def test_a_label_file_is_used_whatever_its_name(sites, name):
    content = SITE_TABLE.encode()
    (sites / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert list_classes(sites) == list_classes(sites / name) == ("x", "y")


def test_a_truncated_compressed_table_is_an_error(sites):
    (sites / "labels.csv.gz").write_bytes(gzip.compress(SITE_TABLE.encode())[:-9])
    for data in (sites, sites / "labels.csv.gz"):
        with pytest.raises(DataError, match=r"labels\.csv\.gz is not valid gzip"):
            read_data(data)


def test_predictions_are_skipped_until_they_are_edited(sites):
    path = sites / "labels.csv"
    rows = [Prediction(name, label, 0.9) for name, label in SITE_LABELS.items()]
    Predictions(rows, {}).to_csv(path)
    assert list_classes(sites) == ("north", "south")
    assert read_data(sites).notes == [f"Not used: {path}, which is unedited output of `predict`."]
    path.write_text(path.read_text().replace(",y,", ",z,"))
    with pytest.raises(DataError, match=r"labels\.csv .* as DATA.*--exclude 'labels\.csv'"):
        read_data(sites)
    assert list_classes(path) == ("x", "z")
    assert list_classes(sites, exclude="labels.csv") == ("north", "south")


@pytest.mark.parametrize("name", ["predictions_corrected.csv", "labels.yaml", "labels.csv.xz"])
def test_a_possible_label_file_that_is_not_used_is_an_error(sites, name):
    (sites / name).write_text(SITE_TABLE)
    with pytest.raises(DataError, match=f"--exclude '{name}'"):
        read_data(sites)
    assert list_classes(sites, exclude=name) == ("north", "south")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("sampleSubmission.csv", SITE_TABLE),
        ("predictions.csv", "path,label\nnorth/0.png,north\n"),
        ("sizes.csv", "path,width\nnorth/0.png,24\n"),
        ("broken.csv", SITE_TABLE + 'north/1.png,"x\n'),
        ("index.yaml", SITE_TABLE),
        ("labels.npy", "0 1 0"),
        ("north/0.json", '{"imagePath": "0.png", "flags": {"x": true}}'),
    ],
)
def test_a_note_names_each_unused_file(sites, name, content):
    (sites / name).write_text(content)
    assert list_classes(sites) == ("north", "south")
    assert name in read_data(sites).notes[0]


def test_predictions_do_not_label_a_test_directory(tmp_path):
    write_classes(tmp_path, {"train/x": 1, "train/y": 1, "test": 1})
    (tmp_path / "preds.csv").write_text("path,label\ntest/0.png,x\n")
    assert list(read_data(tmp_path).splits) == ["train"]


def test_a_split_file_with_unknown_ids_is_an_error(sites):
    (sites / "train_test_split.txt").write_text("11 1\n12 0\n13 1\n")
    with pytest.raises(DataError, match=r"assign splits.*--exclude 'train_test_split\.txt'"):
        read_data(sites)
    assert list_classes(sites, split_column="none") == ("north", "south")


def test_the_pairs_of_a_split_list_are_no_labels(sites):
    path = sites / "partition.txt"
    path.write_text("north/0.png 0\nnorth/1.png 2\nsouth/0.png 0\n")
    with pytest.raises(DataError, match=r"'0', '2'.*--split-column"):
        read_data(sites)
    path.write_text("north/0.png train\nnorth/1.png test\nsouth/0.png train\n")
    assert tailwise.inspect(sites).splits["test"] == {"north": 1, "south": 0}


def test_space_separated_ids_with_several_numbers(tmp_path):
    directories = ("images", "annotations/trimaps")
    write_images(tmp_path, [f"{name}/pug_{i}.png" for name in directories for i in "012"])
    (tmp_path / "annotations/trainval.txt").write_text("# id breed species\npug_0 7 1\npug_1 8 2\n")
    (tmp_path / "annotations/test.txt").write_text("pug_2 8 2\n")
    with pytest.raises(DataError, match="--label-column"):
        read_data(tmp_path)
    expected = {"train": {"7": 1, "8": 1}, "test": {"7": 0, "8": 1}}
    assert tailwise.inspect(tmp_path, label_column="2").splits == expected
    images = read_data(tmp_path, ReadOptions(label_column="2")).splits["test"]
    assert images.name(0) == str(tmp_path / "images" / "pug_2.png")


def test_space_separated_numeric_ids_with_class_names(tmp_path):
    write_classes(tmp_path, {"images": 2})
    (tmp_path / "variants.txt").write_text("0 DC 8\n1 707-320\n")
    assert list_classes(tmp_path) == ("707-320", "DC 8")
