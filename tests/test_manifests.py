import csv
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from helpers import write_classes
from hypothesis import given
from hypothesis import strategies as st

import tailwise
from tailwise import DataError
from tailwise.data.readers.class_shares import read_class_shares
from tailwise.data.readers.options import ReadOptions
from tailwise.data.readers.sources import read_data, read_original_data

ROWS = [("a/0.png", "café, crème", "train"), ("a/1.png", "NA", "train"), ("b/0.png", "NA", "test")]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("listed"), {"a": 2, "b": 2})


def list_rows(path, **options):
    return [
        (images.name(i), images.classes[images.labels[i]], split)
        for split, images in read_data(path, ReadOptions(**options)).splits.items()
        for i in range(len(images))
    ]


@given(
    separator=st.sampled_from(",;\t|"),
    order=st.permutations(range(4)),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    title=st.sampled_from([[], [["My photos, by path and label"], []], [["sep=;"]]]),
    gap=st.sampled_from([[], [[]], [["", "", "", ""]]]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    padding=st.sampled_from(["", " "]),
    prefix=st.sampled_from(["", "./", ".\\", "C:\\Users\\me\\photos\\", "/home/me/gone/"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"]),
)
def test_any_spelling_reads_like_a_clean_manifest(
    directory, separator, order, case, title, gap, line_end, quoting, padding, prefix, encoding
):
    table = [[case(word) for word in ("path", "label", "split", "note")]]
    for path, label, split in ROWS:
        written = prefix + case(path.replace("/", "\\") if "\\" in prefix else path)
        table.append([written, label, case(split), "x"])
    text = io.StringIO(newline="")
    writer = csv.writer(text, delimiter=separator, lineterminator=line_end, quoting=quoting)
    writer.writerows(title)
    for row in table:
        writer.writerows([[padding + row[column] + padding for column in order], *gap])
    (directory / "list.csv").write_bytes(text.getvalue().encode(encoding))
    assert list_rows(directory / "list.csv") == [(str(directory / p), *rest) for p, *rest in ROWS]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "lists no images"),
        (b"path,label\na/0.png,cat\n,dog\n", "line 3, has no path"),
        (b"path,label", "lists no images"),
        (b"path,label\na/0.png,\n", "no labelled images"),
        (b"path,label\n\na/0.png,cat,tabby\n", "line 3, has more cells"),
        (b'path,label\na/0.png,"cat\na/1.png,dog\n', "open quote"),
        (b"path,label,Label\na/0.png,cat,dog\n", "more than one 'label'"),
        (b"path,label,split\na/0.png,cat,tran\n", "line 2, has the split 'tran'"),
        (b"path,label\nnowhere.png,cat\n", "--root"),
        (b"path,label\na/0.png,caf\x81\n", "not UTF-8"),
        (b"path,colour,shape\na/0.png,red,disc\n", "'colour', 'shape'.*--label-column"),
        (b"path,dx,target\na/0.png,x,1\na/1.png,y,1\n", "'dx', 'target'.*--label-column"),
        (b"left,right,label\na/0.png,b/0.png,x\n", "'left', 'right'.*--path-column"),
        (b"id,label\n0,x\n", "matches both .*0.png and .*0.png.*--root"),
        (b"path,label,set,usage\na/0.png,x,train,test\na/1.png,x,test,train", "--split-column"),
        (b"path,label,set\na/0.png,x,train\na/1.png,x,\n", "line 3, has the split ''"),
    ],
)
def test_an_unclear_manifest_names_the_cause(directory, content, message):
    (directory / "bad.csv").write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_data(directory / "bad.csv")


def test_a_missing_file_is_a_problem_and_a_group_in_two_splits_too(directory):
    (directory / "g.tsv").write_text(
        "path\tlabel\tsplit\tgroup\na/0.png\tx\ttrain\tP1\na/1.png\ty\ttrain\t\n"
        "gone.png\ty\ttrain\t\nb/0.png\tx\ttest\tp1\n"
    )
    problems = tailwise.inspect(directory / "g.tsv").problems
    assert [problem.path for problem in problems] == [
        str(directory / name) for name in ("gone.png", "b/0.png")
    ]


def test_numbered_groups_match_in_any_spelling(directory):
    (directory / "n.csv").write_text(
        "path,label,group\na/0.png,x,7\na/1.png,x,7.0\nb/0.png,y,007\n"
    )
    assert read_data(directory / "n.csv").splits["train"].groups.tolist() == ["7"] * 3


def test_parquet_manifest_with_a_root(directory, tmp_path):
    pq.write_table(
        pa.table({"Path": ["a/0.png", "b/1.png"], "label": [10.0, 9.0]}), tmp_path / "m.parquet"
    )
    found = tailwise.inspect(tmp_path / "m.parquet", root=directory)
    assert found.classes == ("9", "10")
    assert not found.problems


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("label", ["É", "niño", "Größe", "maçã", "it\u2019s €", "10µm", "Ã"])
def test_short_accented_files_keep_their_text(directory, label, encoding):
    (directory / "short.csv").write_text(f"path,label\na/0.png,{label}\n", encoding=encoding)
    assert read_data(directory / "short.csv").splits["train"].classes == (label,)


def test_a_workbook_reads_like_a_manifest(directory, run_cli):
    with xlsxwriter.Workbook(directory / "book.xlsx") as workbook:
        workbook.add_worksheet("About").write_row(0, 0, ["Survey", "2024"])
        sheet = workbook.add_worksheet("Photos")
        sheet.write(0, 0, "Field survey")
        rows = [("File name", "Grade", "Set"), ("a/0.png", 1, "train"), ("b/0.png", 10, "test")]
        for index, row in enumerate(rows):
            sheet.write_row(index + 2, 1, row)
    assert run_cli("inspect", directory / "book.xlsx")["splits"] == {
        "train": {"1": 1},
        "test": {"1": 0, "10": 1},
    }
    (directory / "book.xlsx").write_text("truncated")
    assert "not a readable workbook" in str(run_cli("inspect", directory / "book.xlsx", fails=True))


@pytest.mark.parametrize(
    ("heading", "values", "expected"),
    [
        ("set", ("train", "test"), ("train", "test")),
        ("Data Set", ("Training", "Test set"), ("train", "test")),
        ("partition", ("train", "dev"), ("train", "val")),
        ("usage", ("Training", "PrivateTest"), ("train", "test")),
        ("Teil", ("TRAIN", "eval"), ("train", "test")),
        ("split", ("eval", "test"), ("val", "test")),
        ("is_valid", ("False", "True"), ("train", "val")),
        ("test", ("no", "yes"), ("train", "test")),
        ("is_train", ("1", "0"), ("train", "test")),
        ("is_train", ("1.0", "0.0"), ("train", "test")),
        ("is_test", ("N", "Y"), ("train", "test")),
        ("in_test_set", ("F", "T"), ("train", "test")),
        ("holdout", ("0", "1"), ("train", "test")),
        ("set", ("TR", "TE"), ("train", "test")),
        ("fold", ("0", "1"), ("train", "train")),
        ("cv_split", ("0", "1"), ("train", "train")),
        ("valid", ("0", "1"), ("train", "train")),
        ("phase", ("1", "2"), ("train", "train")),
        ("subset", ("indoor", "outdoor"), ("train", "train")),
    ],
)
def test_a_split_column_is_recognised_by_its_values(directory, heading, values, expected):
    path = directory / "splits.csv"
    path.write_text(f"path,label,{heading}\na/0.png,x,{values[0]}\na/1.png,x,{values[1]}\n")
    assert tuple(split for *_, split in list_rows(path)) == expected
    assert list(read_data(path, ReadOptions(split_column="none")).splits) == ["train"]


@pytest.mark.parametrize(
    ("heading", "first", "second"),
    [
        ("partition", "0", "2"),
        ("train_test", "0", "1"),
        ("Train/Val/Test", "1", "3"),
        ("data_split", "fit", "query"),
        ("set", "A", "B"),
        ("is_test", "ja", "nein"),
    ],
)
def test_unknown_codes_in_a_split_column_are_an_error(directory, heading, first, second):
    path = directory / "codes.csv"
    path.write_text(f"path,label,{heading}\na/0.png,x,{first}\na/1.png,x,{second}\n")
    with pytest.raises(DataError, match=f"'{heading}'.*'{first}', '{second}'.*--split-column"):
        read_data(path)
    assert list(read_data(path, ReadOptions(split_column="none")).splits) == ["train"]


def test_a_column_of_split_names_takes_precedence_over_codes(directory):
    path = directory / "codes.csv"
    path.write_text("path,label,partition,set\na/0.png,x,0,train\na/1.png,x,1,test\n")
    assert [split for *_, split in list_rows(path)] == ["train", "test"]


def test_split_directories_in_paths_are_the_split(tmp_path):
    write_classes(tmp_path, {"train_images": 2, "test_images": 1})
    (tmp_path / "m.csv").write_text("path,label\ntrain_images/1.png,x\ntest_images/0.png,x\n")
    assert [split for *_, split in list_rows(tmp_path / "m.csv")] == ["train", "test"]


@pytest.mark.parametrize(
    "content",
    [
        "a/0.png,cat\nb/1.png,dog\n",
        "```csv\npath,label\na/0.png,cat\0\nb/1.png,dog\n```\n",
        "path,label,check\na/0.png,cat,valid\nb/1.png,dog,valid\nTotal,2,\n",
        "Bild;Klasse\na/0.png;cat\nb/1.png;dog\n",
        ",image,width,species\n0,a/0.png,24,cat\n1,b/1.png,24,dog\n",
        "mask,photo,class_id,breed\na/1.png,a/0.png,0,cat\nb/0.png,b/1.png,1,dog\n",
        "image_id,cat,dog,is_blurred\na/0,1.0,0.0,1\nb/1,0.0,1.0,1\n",
        "folder,file,label\na,0.png,cat\nb,1.png,dog\n",
        "file,class,xmin\na/0.png,cat,1\na/0.png,cat,5\nb/1.png,dog,2\n",
        "path,label\nphotos/a/0.png,cat\nphotos/b/1.png,dog\n",
        "url,label\nhttps://example.org/a/0.png?w=1,cat\nhttps://example.org/b/1.png,dog\n",
    ],
)
def test_columns_are_found_by_their_content(directory, content):
    (directory / "found.csv").write_text(content)
    assert list_rows(directory / "found.csv") == [
        (str(directory / "a/0.png"), "cat", "train"),
        (str(directory / "b/1.png"), "dog", "train"),
    ]


def test_column_options_settle_ambiguous_tables(directory, run_cli):
    path = directory / "options.csv"
    path.write_text(
        "left,right,colour,shape,set,usage,tray\n"
        "a/0.png,b/0.png,red,disc,train,test,7\na/1.png,b/1.png,blue,star,test,train,8\n"
    )
    options = {"path_column": "right", "label_column": "Shape", "split_column": "usage"}
    assert list_rows(path, **options) == [
        (str(directory / "b/1.png"), "star", "train"),
        (str(directory / "b/0.png"), "disc", "test"),
    ]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    splits = run_cli("inspect", path, *flags, "--exclude", "b/0.*", "--group-pattern", "b")[
        "splits"
    ]
    assert (
        splits
        == tailwise.inspect(path, **options, exclude=["0.png"]).splits
        == {"train": {"star": 1}}
    )
    assert len(list_rows(path, **options, exclude="b/0.*")) == 1
    found = read_data(path, ReadOptions(**options, group_column="tray"))
    assert (found.group_column, found.splits["test"].groups.tolist()) == ("tray", ["7"])
    assert all(name in " ".join(found.notes) for name in ("options.csv", "shape", "usage", "tray"))
    absent = ReadOptions(**options, group_column="patient")
    with pytest.raises(DataError, match=r"--group-column.*'patient'.*'tray'"):
        read_data(path, absent)
    relaxed = read_original_data(path, absent, require_columns=False)
    assert relaxed.group_column is None


def test_rows_without_a_label_are_counted_and_left_out(directory):
    (directory / "gaps.csv").write_text(
        "path,label\na/0.png,1\na/1.png,\nb/0.png,NA\nb/1.png,2.0\n"
    )
    found = tailwise.inspect(directory / "gaps.csv")
    assert found.splits == {"train": {"1": 1, "2": 1}}
    assert "2 images without a label" in found.problems[0].problem


def test_a_missing_file_is_not_replaced_by_a_namesake(tmp_path):
    write_classes(tmp_path, {"train": 2})
    (tmp_path / "test.csv").write_text("path,label\ntest/0.png,x\ntest/1.png,y\n")
    with pytest.raises(DataError, match="do not exist"):
        read_data(tmp_path / "test.csv")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("class;count\nHat;1.250\nCap;80\n", [1250, 80]),
        ('class,count\nHat,"1,250"\nCap,80\n', [1250, 80]),
        ("class;count\nHat;1.250\nCap;80\nTotal;1.330\n", [1250, 80]),
        ("class;weight\nHat;1.250\nCap;0.5\n", [1.25, 0.5]),
        ("class;weight\nHat;1.250\nCap;0,5\n", [1250, 0.5]),
        ("class;weight\nHat;1.250\nCap;2.000.000\n", [1250, 2_000_000]),
        ("class;share\nHat;12.500%\nCap;87 %\n", [12.5, 87]),
        ("class;weight\nHat;1 250\nCap;1,250.5\n", [1250, 1250.5]),
    ],
)
def test_thousands_separators_in_a_prior(tmp_path, content, expected):
    (tmp_path / "prior.csv").write_text(content)
    assert read_class_shares(tmp_path / "prior.csv") == list(
        zip(["Hat", "Cap"], expected, strict=True)
    )


def test_an_ambiguous_prior_is_an_error(tmp_path, model, model_directory, photos, run_cli):
    prior = tmp_path / "prior.csv"
    prior.write_text("class;weight\nred;1.250\ngreen;80\nblue;3\n")
    with pytest.raises(DataError, match=r"line 2, has the share '1\.250'.*1250"):
        model.predict(photos / "test", prior=prior)
    output = run_cli("predict", model_directory, photos / "test", "--prior", prior, fails=True)
    assert "ambiguous" in str(output)


def test_sheets_named_after_splits_and_merged_cells(directory):
    with xlsxwriter.Workbook(directory / "merged.xlsx") as workbook:
        for split, parent in (("Training", "a"), ("Test", "b")):
            sheet = workbook.add_worksheet(split)
            sheet.write_row(0, 0, ["file", "label"])
            sheet.write_column(1, 0, [f"{parent}/0.png", f"{parent}/1.png"])
            sheet.merge_range(1, 1, 2, 1, "cat")
    found = tailwise.inspect(directory / "merged.xlsx")
    assert found.splits == {"train": {"cat": 2}, "test": {"cat": 2}}
