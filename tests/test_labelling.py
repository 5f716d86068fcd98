"""The labelling page in Chromium, and the round that docs/search.md walks through."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from helpers import make_arrays, make_noisy_image, train_tiny_model, write_classes
from PIL import Image

import tailwise
from tailwise.data.readers.options import ReadOptions
from tailwise.data.readers.sources import read_data
from tailwise.report.labelling import LabellingItem, LabellingSection, render_labelling_page

MARKUP = "=\"<img src=x onerror=document.title='ran'>\",é"
PAGE_DRIVER = """
const cards = [...document.querySelectorAll("article")];
const pressKey = (key) =>
  document.activeElement.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true}));
const submitText = (input, text) => { input.value = text; input.form.requestSubmit(); };
const typeLabel = (text) => { pressKey("c"); submitText(document.activeElement, text); };
const downloadManifest = () => {
  const download = {}, OriginalBlob = Blob;
  Blob = function (parts) { download.text = parts.join(""); return new OriginalBlob(parts); };
  HTMLAnchorElement.prototype.click = function () { download.name = this.download; };
  document.querySelector("#save").click();
  return download;
};
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def label_in_browser(run_in_browser):
    """Runs `actions` on a page, and writes the manifest that its button then saves."""

    def run_actions(page, actions):
        download = run_in_browser(page, f"{PAGE_DRIVER}{actions}; return downloadManifest();")
        Path(download["name"]).write_bytes(download["text"].encode())
        return download["name"]

    return run_actions


def write_parts(directory, generator, **counts):
    """Good parts are brown. Defective ones are green or red."""
    colours = {"good": (130, 90, 60), "green": (130, 200, 60), "red": (200, 30, 60)}
    Path(directory).mkdir(parents=True)
    for kind, count in counts.items():
        for number in range(count):
            pixels = make_noisy_image(generator.normal(colours[kind], 12), generator)
            name = f"{kind}-{number}.{'good' if kind == 'good' else 'defective'}.png"
            Image.fromarray(pixels).save(Path(directory, name))


def test_the_documented_round_gives_a_better_model(run_cli, label_in_browser, pretrained_options):
    generator = np.random.default_rng(0)
    write_parts("photos/train/good", generator, good=60)
    write_parts("photos/train/defective", generator, green=8)
    write_parts("photos/test/good", generator, good=60)
    write_parts("photos/test/defective", generator, green=20, red=60)
    write_parts("pool", generator, good=180, green=10, red=10)
    originals = {path: path.read_bytes() for path in Path().rglob("*.png")}
    script = re.search(
        r"```sh\n(.*?)```", (Path(__file__).parents[1] / "docs/search.md").read_text(), re.DOTALL
    )[1]
    train, search, _, retrain, evaluate = (shlex.split(line)[1:] for line in script.splitlines())
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in pretrained_options.items()]
    flags += ["--preset=fast", "--epochs=20", "--no-report"]

    run_cli(*train, *flags)
    found = run_cli(*search)
    # Random choice would find 50 * 10 / 200 = 2.5 green parts.
    assert sum("green" in candidate["path"] for candidate in found["candidates"]) >= 7
    label_in_browser(
        found["page"],
        """for (const card of cards) {
          const label = card.dataset.path.split(".").at(-2);
          if (card.querySelector("[data-label]")?.dataset.label === label) pressKey("Enter");
          else typeLabel(label);
        }""",
    )
    retrained = run_cli(*retrain, *flags)
    comparison = run_cli(*evaluate, "--no-report")["against"]

    assert sum(tailwise.load(retrained["model"]).metadata.counts) >= 68 + 50
    assert comparison["balanced_accuracy"]["interval"][0] > 0
    assert originals == {path: path.read_bytes() for path in Path().rglob("*.png")}


def test_keys_names_and_progress_after_a_reload(run_in_browser, label_in_browser, tmp_path):
    write_classes(tmp_path / "data", {"red": 1, "green": 1})
    write_classes(tmp_path, {"pool": 7})
    suggestions = {"red": 0.6, MARKUP: 0.4}
    items = [
        LabellingItem(path=f"pool/{number}.png", data_uri=None, suggestions=suggestions)
        for number in range(7)
    ]
    sections = [
        LabellingSection(title="", description="", items=items[:4]),
        LabellingSection(title="", description="", items=items[4:], is_cluster=True),
    ]
    page = tmp_path / "page.html"
    page.write_bytes(render_labelling_page(sections, ["red", "green", MARKUP], "saved.csv"))
    actions = """
      for (const key of ["s", "ArrowUp", "Enter", "2", "s"]) pressKey(key);
      typeLabel(" GREEN ");
      pressKey("s");
      submitText(document.querySelector(".cluster-form input"), "</option>");
      return [document.title, document.querySelector("#progress").textContent];"""
    assert run_in_browser(page, PAGE_DRIVER + actions) == [
        "tailwise labelling",
        "5 labelled, 2 skipped, 0 left",
    ]
    manifest = label_in_browser(page, "")  # a new browser process
    assert "\"'=" in Path(manifest).read_text(encoding="utf-8")
    train = read_data("data", ReadOptions(labels=manifest)).splits["train"]
    assert {Path(train.name(i)).stem: train.classes[train.labels[i]] for i in range(2, 7)} == {
        "0": "red", "1": MARKUP, "3": "green", "5": "</option>", "6": "</option>",
    }  # fmt: skip


def test_a_suspected_label_is_corrected_on_the_page(label_in_browser, pretrained_options, tmp_path):
    data = write_classes(tmp_path / "data", {"red": 60, "green": 30})
    (data / "red/0.png").rename(data / "green/wrong.png")
    tailwise.train(data, **pretrained_options, preset="fast", epochs=20, out="model")
    page = tmp_path / "model/suspected_labels.html"
    assert page.name in (tmp_path / "model/report.html").read_text(encoding="utf-8")
    assert str(tmp_path) not in page.read_text(encoding="utf-8")
    assert page.read_text(encoding="utf-8").count("<figcaption>red<") == 4
    manifest = label_in_browser(page, "pressKey('Enter')")
    assert tailwise.inspect(data, labels=manifest).splits["train"] == {"green": 30, "red": 60}


def test_the_manifest_keeps_the_group_ids_of_a_pool(model, label_in_browser):
    write_classes(Path("pool"), {"red": 1}, seed=3)
    Path("pool.csv").write_text("path,PatientID,note\npool/red/0.png,17,x")
    tailwise.search(model, "pool.csv", unknown_rate=0).write_page("found.html")
    rows = Path(label_in_browser("found.html", "pressKey('1')")).read_text("utf-8-sig").splitlines()
    assert [json.loads(f"[{row}]")[1:] for row in rows] == [["label", "PatientID"], ["red", "17"]]


@pytest.mark.parametrize("is_frozen", [True, False])
def test_added_images_are_trained_on_but_never_scored(is_frozen, pretrained_options, tmp_path):
    write_classes(tmp_path / "pool", {"0": 8, "1": 8, "new": 8}, seed=4)
    rows = [f"{path},{path.parent.name}\n" for path in Path("pool").rglob("*.png")]
    Path("added.csv").write_text("path,label\n" + "".join(rows))
    data, options = make_arrays([16, 8]), {"labels": "added.csv", "report": False}
    if is_frozen:
        model = tailwise.train(data, **pretrained_options, preset="fast", epochs=2, **options)
    else:
        model = train_tiny_model(data, **options)
    assert model.metadata.counts == (24, 16, 8)
    held_out_paths = [
        row.split(",")[0] for row in model.records["held_out.csv"].decode().splitlines()
    ]
    assert held_out_paths[1:] and all(path.startswith("image ") for path in held_out_paths[1:])
    assert model.training["metrics"]["unmeasured"] == ["new"]
    evaluation = model.evaluate(data, labels="added.csv")
    assert evaluation.images + evaluation.seen_in_training == 24
