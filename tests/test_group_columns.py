"""Which columns of a table become the groups."""

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailwise.data.readers.options import ReadOptions
from tailwise.data.readers.sources import read_data

ROWS = range(48)


def read_columns(options=None, **columns):
    table = {"image": [b"unread"] * len(ROWS), "label": [row % 2 for row in ROWS], **columns}
    return read_data(pa.table(table), ReadOptions(**options or {}))


def make_ids(group_size):
    return [row // group_size for row in ROWS]


@pytest.mark.parametrize(
    "heading",
    ["patientid", "Patient ID", "PatientID", "id_patient", "lesion_id", "subject", "site",
     "seq_id", "StudyInstanceUID", "case-no", "location"],
)  # fmt: skip
def test_usual_headings_are_groups_and_are_announced(heading):
    found = read_columns(**{heading: make_ids(4)})
    assert found.group_column == heading
    assert found.splits["train"].groups.tolist() == list(map(str, make_ids(4)))
    assert f"Groups: 12 from the column {heading!r}." in found.notes
    assert read_columns({"group_column": "none"}, **{heading: make_ids(4)}).group_column is None


@pytest.mark.parametrize("heading", ["patient_age", "anatom_site_general", "animal", "sex"])
def test_attributes_are_not_groups(heading):
    assert read_columns(**{heading: make_ids(4)}).splits["train"].groups is None


@pytest.mark.parametrize(
    ("columns", "expected", "group_count"),
    [
        ({"lesion_id": make_ids(2), "patient_id": make_ids(4)}, "patient_id", 12),
        ({"seq_id": make_ids(2), "location": make_ids(8)}, "seq_id + location", 6),
        ({"site": make_ids(24), "patient": make_ids(4)}, "patient", 12),
        ({"site": [row % 5 for row in ROWS], "patient": make_ids(4)}, "patient", 12),
        ({"subject": [row % 2 for row in ROWS], "video": make_ids(6)}, "video", 8),
        ({"patient": make_ids(6)[:24] + [None] * 24, "lesion": make_ids(3)},
         "patient + lesion", 4 + 8),
    ],
)  # fmt: skip
def test_the_coarsest_usable_grouping_is_used(columns, expected, group_count):
    found = read_columns(**columns)
    assert (found.group_column, len(set(found.splits["train"].groups))) == (expected, group_count)


def test_a_column_that_leaves_nothing_to_hold_out_is_skipped_with_a_note():
    found = read_columns(site=["A"] * len(ROWS))
    assert found.group_column is None
    assert "'site' is not used as the group" in found.notes[-1]


def test_sites_that_the_given_splits_share_are_not_groups_but_patients_are():
    splits = ["train", "train", "train", "test"] * 12
    assert read_columns(site=make_ids(8), split=splits).group_column is None
    assert read_columns(patient=make_ids(8), split=splits).group_column == "patient"


@given(st.lists(st.integers(0, 60), min_size=len(ROWS), max_size=len(ROWS)))
def test_no_id_of_a_used_column_is_in_two_groups(lesions):
    columns = {"patient": make_ids(3), "lesion": lesions}
    found = read_columns(**columns)
    for name in found.group_column.split(" + "):
        pairs = set(zip(columns[name], found.splits["train"].groups, strict=True))
        assert len(pairs) == len(set(columns[name]))
