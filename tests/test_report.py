import base64
import html
import io
import re
from dataclasses import replace

import numpy as np
import pytest
from helpers import make_arrays, train_tiny_model
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import average_precision_score
from synthetic_evaluation import build_evaluation, make_cells

import tailwise
from tailwise.data.source import Source
from tailwise.evaluation.diagnostics import Diagnostics
from tailwise.evaluation.precision_recall import compute_precision_recall
from tailwise.report.page import ReportContent, render_report

MARKUP = "<img src=x onerror=document.title='ran'>$\\frac$"
PROBE = """
const rows = () => [...document.querySelectorAll("#classes tbody tr")];
const column = n => rows().map(r => r.cells[n].textContent);
const sortBy = n => document.querySelectorAll("#classes th button")[n].click();
const result = {title: document.title, collapsed: !document.querySelector("#research").open};
result.broken = [...document.images].filter(image => !image.naturalWidth).length;
result.overflow = document.documentElement.scrollWidth > innerWidth;
result.chartNames = [...document.querySelectorAll(".names text")].length;
result.matrixNames = [...document.querySelectorAll("#matrix tbody th")].map(h => h.textContent);
sortBy(1); result.ascending = column(1); result.names = column(0);
sortBy(1); result.descending = column(1);
return result;
"""


@pytest.fixture(scope="module")
def mislabelled_model(pretrained_options):
    images, labels = make_arrays([100, 30, 9])
    labels[0] = 1
    names = np.array(["a", "b", MARKUP])[labels]
    return tailwise.train((images, names), **pretrained_options, preset="fast", epochs=20)


def test_the_page_works_in_a_browser(render_page, run_in_browser, tmp_path):
    evaluation = build_evaluation(make_cells([9, 8, 2], 10), ["a", "b", MARKUP])
    (tmp_path / "page.html").write_text(render_page(evaluation, [1200, 31, 9]))
    assert run_in_browser(tmp_path / "page.html", PROBE) == {
        "title": "tailwise report",
        "collapsed": True,
        "broken": 0,
        "overflow": False,
        "chartNames": 3,
        "matrixNames": ["a", "b", MARKUP],
        "ascending": ["9", "31", "1,200"],
        "descending": ["1,200", "31", "9"],
        "names": [MARKUP, "b", "a"],
    }


def test_a_wrong_label_is_suspected(mislabelled_model):
    suspects = mislabelled_model.training["suspected_labels"]
    assert [(row["path"], row["label"], row["predicted"]) for row in suspects] == [
        ("image 0", "b", "a")
    ]


def test_evaluate_leaves_out_what_needs_training_images(model, photos, tmp_path):
    tailwise.write_report(model, model.evaluate(photos), tmp_path / "page.html")
    page, training_page = (
        (tmp_path / "page.html").read_text(),
        model.records["report.html"].decode(),
    )
    for section in (
        "Which labels might be wrong",
        "Feature deviation",
        "generalisation bound",
        "How did training go",
    ):
        assert section in training_page
        assert section not in page
    assert "3 classes have too few scored images" in page
    assert not re.search(r'(src|href)="(?!data:)', training_page)


def test_two_classes_get_a_precision_recall_curve():
    assert (
        b'id="precision-recall"'
        in train_tiny_model(make_arrays([20, 8]), report=True).records["report.html"]
    )


def test_moving_the_threshold_counts_misses_and_false_alarms(render_page, run_in_browser, tmp_path):
    evaluation = build_evaluation(make_cells([3, 3, 3], 3), ["good", "b", "</script>" + MARKUP])
    rare = np.array([0.6, 0.3, 0.0, 0.0, 0.0, 0.1, 0.9, 0.5, 0.2])
    middle = np.array([0.0, 0.0, 0.0, 0.9, 0.9, 0.9, 0.0, 0.0, 0.0])
    probabilities = np.column_stack([1 - rare - middle, middle, rare]).clip(0).astype(np.float32)
    scored = replace(evaluation.scored, probabilities=probabilities)
    page = render_page(replace(evaluation, scored=scored), [90, 9, 3])
    # The rare class's images rank 1, 3 and 5: (1/1 + 2/3 + 3/5) / 3 = 0.756.
    assert [row[-2] for row in parse_rows(get_element(page, "classes"))[2:]] == ["100%", "76%"]
    (tmp_path / "page.html").write_text(page)
    probe = """
    const get = id => document.getElementById(id);
    return [[0, 0], [0, -30], [0, 41], [3, 0]].map(([classIndex, steps]) => {
      get("curve-class").selectedIndex = classIndex;
      get("threshold").valueAsNumber = +get("threshold").defaultValue + steps;
      get("threshold").dispatchEvent(new Event("input", {bubbles: true}));
      const ids = ["threshold-value", "miss-count", "false-alarm-count"];
      const visibility = get("operating-point").getAttribute("visibility");
      return [...ids.map(id => get(id).textContent), visibility];
    }).concat(document.title, get("curve-class").options[3].text);
    """
    assert run_in_browser(tmp_path / "page.html", probe) == [
        ["50%", "1", "1", "visible"],
        ["20%", "0", "2", "visible"],
        ["91%", "3", "0", "hidden"],
        ["50%", "1", "1", "visible"],
        "tailwise report",
        # The six images that are not good rank 1 to 4, 6 and 8: (4 + 5/6 + 6/8) / 6 = 0.93.
        "any class except good · average precision 93%",
    ]


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 8)), max_size=30))
def test_average_precision_agrees_with_scikit_learn(rows):
    is_positive, levels = map(np.array, zip((True, 4), *rows, strict=True))
    actual = compute_precision_recall(is_positive, levels / 8).average_precision
    assert actual == pytest.approx(average_precision_score(is_positive, levels))


def test_the_candidates_are_listed(render_page):
    keys = "name", "held_out_balanced_accuracy", "seconds", "selected"
    rows = [(MARKUP, 0.8125, 1234.0, True), ("frozen", None, 2.5, False)]
    evaluation = build_evaluation(make_cells([9, 8], 10), "ab")
    page = render_page(
        evaluation, [9, 9], candidates=[dict(zip(keys, r, strict=True)) for r in rows]
    )
    assert MARKUP not in page
    assert parse_rows(get_element(page, "candidates"))[1:] == [
        [MARKUP, "81.2%", "1,234.0", "yes"],
        ["frozen", "-", "2.5", ""],
    ]
    assert "What was tried" not in render_page(evaluation, [9, 9])


def test_a_model_without_a_score_says_so():
    assert (
        b"has no score"
        in train_tiny_model(make_arrays([4, 2]), recipe="ce", report=True).records["report.html"]
    )


@pytest.fixture
def render_page(model):
    """Renders ``evaluation`` as if it were of a model with the training ``counts``."""

    def render(evaluation, counts, **fields):
        metadata = replace(model.metadata, classes=tuple(evaluation.per_class), counts=(*counts,))
        content = ReportContent(metadata=metadata, evaluation=evaluation, problems=[], **fields)
        return render_report(content).decode()

    return render


def get_element(page, element_id):
    return re.search(rf'<(\w+) id="{element_id}".*?</\1>', page, re.DOTALL)[0]


def parse_rows(markup):
    return [
        [html.unescape(re.sub("<.*?>", "", cell)) for cell in re.findall("<t[dh].*?</t[dh]>", row)]
        for row in re.findall("<tr.*?>(.*?)</tr>", markup, re.DOTALL)
    ]


def test_the_class_table_shows_groups_and_unmeasured_classes(render_page):
    evaluation = build_evaluation(
        make_cells([35, 35], 35), "abc", group_size=5, unmeasured_causes={"c": "unreadable"}
    )
    page = render_page(evaluation, [60, 32, 1], training_group_counts=np.array([12, 6, 1]))
    # 0.025 ** (1 / 7) = 0.59
    assert parse_rows(get_element(page, "classes"))[2:] == [
        ["b", "32", "6", "35", "7", "100%", "59% to 100%", "100%", "unsure"],
        ["c", "1", "1", "0", "0", "-", "-", "-", "unmeasured: no readable images"],
    ]


@pytest.mark.parametrize(
    ("hit_count", "support", "expected"),
    [
        (95, 100, "reliable"),
        (82, 100, "fair"),
        (55, 100, "weak"),
        (2, 10, "weak"),
        (1, 3, "unsure"),
    ],
)
def test_a_standing_follows_the_interval(render_page, hit_count, support, expected):
    page = render_page(build_evaluation(make_cells([hit_count] * 2, support), "ab"), [9, 9])
    assert parse_rows(get_element(page, "classes"))[1][-1] == expected


def test_confusions_are_listed_by_count_and_by_rate(render_page):
    cells = [(0, 0, 2000, 0.5), (0, 1, 142, 0.5), *((c, 0, 10 + c, 0.5) for c in range(1, 12))]
    page = render_page(build_evaluation(cells, ["good", *"abcdefghijk"]), [9] * 12)
    assert parse_rows(get_element(page, "pairs-by-count"))[1] == ["good", "a", "142 of 2,142", "7%"]
    assert parse_rows(get_element(page, "pairs-by-rate"))[1] == ["k", "good", "21 of 21", "100%"]


def test_the_confusion_matrix_has_true_classes_as_rows(render_page):
    page = render_page(build_evaluation(make_cells([9, 7, 10], 10), "abc"), [5, 50, 20])
    header, *rows = parse_rows(get_element(page, "matrix"))
    assert header[1:] == ["b", "c", "a"]
    assert rows == [["b", "7", "3", ""], ["c", "", "10", ""], ["a", "1", "", "9"]]


@pytest.mark.parametrize(
    ("class_count", "matrix_size", "max_bytes"), [(120, 120, 500_000), (10_000, 40, 2_500_000)]
)
def test_many_classes_keep_the_page_bounded(render_page, class_count, matrix_size, max_bytes):
    classes = [f"class {label}" for label in range(class_count)]
    evaluation = build_evaluation(make_cells([2] * class_count, 3), classes)
    page = render_page(evaluation, range(1, class_count + 1))
    rows = parse_rows(get_element(page, "matrix"))[1:]
    assert [sum(int(cell or 0) for cell in row[1:]) for row in rows] == [3] * matrix_size
    assert get_element(page, "classes").count("<tr>") == class_count + 1
    assert len(page) < max_bytes


def test_only_confident_mistakes_are_called_sure(render_page):
    cells = [(0, 0, 9, 0.9), (1, 1, 9, 0.9), (0, 1, 3, 0.37)]
    evaluation = build_evaluation(cells, "abc")
    page = render_page(evaluation, [9] * 3, diagnostics=Diagnostics(held_out=evaluation.scored))
    assert "surest" not in page
    assert "firmly" not in page
    assert "3 mistakes, none with a probability of 80%" in page

    section = get_element(
        render_page(build_evaluation([*cells, (1, 0, 1, 0.95)], "abc"), [9] * 3), "mistakes"
    )
    assert "surest" in section
    assert re.findall(r"\((\d+%)\)", section) == ["95%"]


def test_collection_advice_promises_no_gain(render_page):
    cells = [(0, 0, 52, 0.5), (0, 2, 165, 0.5), (1, 0, 12, 0.5), (2, 2, 100, 0.5)]
    page = render_page(build_evaluation(cells, ["large", "rare", "easy"]), [217, 3, 100])
    section = get_element(page, "advice")
    assert parse_rows(section)[1:] == [
        ["rare", "3", "0%", "missed 12 of 12"],
        ["large", "217", "24%", "missed 165 of 217"],
    ]
    assert "large has 217 and reaches only 24%" in section
    assert "+" not in section


def test_a_strong_model_gets_no_collection_advice(render_page):
    page = render_page(build_evaluation(make_cells([99, 98], 100), "ab"), [500, 10])
    assert "No class stands out" in get_element(page, "advice")


def test_thumbnails_keep_their_aspect_ratio_and_whole_name(render_page):
    image, name = Image.new("RGB", (2048, 512)), f"batch 7/{'long' * 30}.png"
    source = Source(read=lambda row: image, name=lambda row: name)
    evaluation = build_evaluation(make_cells([0, 6], 6), "ab", group_size=3, source=source)
    section = get_element(render_page(evaluation, [9, 9]), "mistakes")
    files = [base64.b64decode(data) for data in re.findall('base64,(.*?)"', section)]
    assert [Image.open(io.BytesIO(file)).size for file in files] == [(512, 128)] * 2  # two groups
    assert f"<small>{name}</small>" in section
    assert image.size == (2048, 512)


def test_a_deleted_image_does_not_cost_the_report(render_page, tmp_path):
    source = Source(read=lambda row: tmp_path / "deleted.png", name=lambda row: "deleted.png")
    page = render_page(build_evaluation(make_cells([1, 2], 2), "ab", source=source), [9, 9])
    assert "can no longer be read" in get_element(page, "mistakes")


def test_coinciding_points_of_the_chart_are_all_named(render_page):
    classes = [f"種類 {label}" for label in range(10)]
    page = render_page(build_evaluation(make_cells([9] * 10, 9), classes), [9] * 10)
    assert set(classes) <= set(re.findall(">([^<]*)</text>", get_element(page, "recall-chart")))


def test_the_page_of_a_training_fit_makes_no_forecast(render_page):
    page = render_page(build_evaluation(make_cells([99, 98], 100), "ab", split="train"), [9, 9])
    text = page.partition("</style>")[2]
    assert "Training fit" in text
    assert not any(
        claim in text for claim in ("rely on", "reliable", "Balanced accuracy", "collect")
    )


def test_the_page_names_no_directory_of_the_model(model):
    network = replace(model.metadata.network, backbone="local-dir:/home/user/vit")
    metadata = replace(model.metadata, network=network, recipe={"name": "/home/user/own.toml"})
    page = render_report(ReportContent(metadata=metadata, evaluation=None, problems=[])).decode()
    assert "recipe own.toml" in page
    assert "/home" not in page
