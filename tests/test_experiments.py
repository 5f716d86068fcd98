import tomllib
from pathlib import Path

import pytest
from helpers import TINY, TINY_FLAGS, have_same_weights, make_arrays, train_tiny_model
from test_training import RECORDED_LABELS, RECORDING_SETTINGS

import tailwise
from tailwise.data import source as imageset
from tailwise.training.inputs import Inputs
from tailwise.training.trainer import Trainer

SPLITS = {"train": make_arrays([30, 10, 5]), "test": make_arrays([4, 4, 4], seed=1)}
OPTIONS = {"backbone": "fast", "settings": TINY}


@pytest.fixture
def steps(monkeypatch):
    """Grows by one for each training step."""
    calls, train_step = [], Trainer.train_step
    monkeypatch.setattr(Trainer, "train_step", lambda self: calls.append(1) or train_step(self))
    return calls


@pytest.mark.parametrize("concurrency", [1, 3])
def test_shared_phases_are_trained_once_and_change_nothing(tmp_path, steps, concurrency):
    options = {**OPTIONS, "concurrency": concurrency}
    names = ["ce", "pc-softmax", "ce-drw", "ce-drs", "ce-adrw", "crt", "lws", "tau-norm"]
    tailwise.compare(SPLITS, names, seeds=1, epochs=20, out=tmp_path, **options)
    assert len(steps) == 20 + 3 * 4 + 2 * 1
    for name in names:
        shared = tailwise.load(tmp_path / "runs" / f"{name}-0")
        assert have_same_weights(shared, train_tiny_model(SPLITS, recipe=name, epochs=20))
    steps.clear()
    tailwise.compare(SPLITS, [*names, "ce-dra", "ncm"], seeds=1, epochs=20, out=tmp_path, **options)
    assert len(steps) == 4


def test_runs_decode_each_image_once(photos, tmp_path, monkeypatch):
    decoded, decode = [], imageset.load_image
    monkeypatch.setattr(
        imageset, "load_image", lambda raw, *to: decoded.append(raw) or decode(raw, *to)
    )
    tailwise.compare(photos, ["ce", "la"], seeds=1, epochs=1, out=tmp_path, **OPTIONS)
    assert len(decoded) == len(set(decoded)) > 0


def test_compare_writes_every_format(run_cli, photos, tmp_path):
    (tmp_path / "my_<la>.toml").write_text('phases = [{ loss = "la" }]')
    recipes = f"ce,{tmp_path}/my_<la>.toml,fast"
    result = run_cli(
        "compare",
        photos,
        "--recipes",
        recipes,
        "--seeds",
        2,
        "--epochs",
        2,
        *TINY_FLAGS,
        "--out",
        tmp_path,
    )
    assert [(run["recipe"], run["seed"]) for run in result["runs"]] == [
        (name, seed) for seed in (0, 1) for name in ("ce", "my_<la>", "fast")
    ]
    plain, mine, _ = result["summary"]
    gap = mine["balanced_accuracy"]["mean"] - plain["balanced_accuracy"]["mean"]
    assert mine["difference"]["mean"] == pytest.approx(gap)
    assert plain["difference"] == {"mean": 0, "margin": 0}
    for kind, name in {
        "md": r"my\_\<la\>",
        "tex": r"my\_\textless{}la\textgreater{}",
        "csv": "my_<la>",
        "html": "my_&lt;la&gt;",
    }.items():
        assert name in (tmp_path / f"table.{kind}").read_text()


def test_compare_refuses_before_it_trains(tmp_path, steps):
    with pytest.raises(tailwise.ConfigError, match="no recipe 'lla'"):
        tailwise.compare(SPLITS, ["ce", "lla"], out=tmp_path, **OPTIONS)
    with pytest.raises(tailwise.DataError, match="--val"):
        tailwise.compare(SPLITS["train"], ["ce"], out=tmp_path, **OPTIONS)
    assert not steps


def test_the_documented_loss_runs_in_compare(run_cli, photos, tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs" / "experiments.md").read_text()
    for language, name in (("python", "my_loss.py"), ("toml", "mine.toml")):
        (tmp_path / name).write_text(page.split(f"```{language}\n")[1].split("```")[0])
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    result = run_cli(
        "compare", photos, "--recipes", "la,mine.toml", "--seeds", 1, "--epochs", 1, *TINY_FLAGS
    )
    assert [run["recipe"] for run in result["runs"]] == ["la", "mine"]


def test_tune_never_reads_the_test_split_and_resumes(tmp_path, steps):
    pytest.importorskip("optuna")
    splits = {"train": SPLITS["train"], "test": (["unreadable.png"], [0])}
    first = tailwise.tune(splits, "ce-adrw", trials=4, epochs=5, out=tmp_path, **OPTIONS)
    assert len(steps) == 4 + len(first["trials"]) > 5
    assert first["balanced_accuracy"] == max(
        trial["balanced_accuracy"] for trial in first["trials"]
    )
    steps.clear()
    assert tailwise.tune(splits, "ce-adrw", trials=4, epochs=5, out=tmp_path, **OPTIONS) == first
    assert not steps


def test_tune_tries_every_combination_if_the_trials_suffice(tmp_path):
    pytest.importorskip("optuna")
    search = {"nu": [0.25, 0.5], "lr": [0.01, 0.02]}
    result = tailwise.tune(
        SPLITS, "ce-adrw", trials=5, search=search, epochs=2, out=tmp_path, **OPTIONS
    )
    tried = [tuple(trial["settings"].values()) for trial in result["trials"]]
    assert tried == [(), (0.25, 0.01), (0.25, 0.02), (0.5, 0.01), (0.5, 0.02)]


def test_tune_writes_the_best_recipe(run_cli, photos, tmp_path):
    pytest.importorskip("optuna")
    flags = "--set", "lr=1e38", "--search", "lr=[0.05]", "--epochs", 5, "--trials", 2
    result = run_cli("tune", photos, "--recipe", "ce", *flags, *TINY_FLAGS, "--out", tmp_path)
    assert result["trials"][0]["balanced_accuracy"] is None
    assert tomllib.loads(Path(result["recipe"]).read_text())["optimizer"]["lr"] == 0.05


def test_the_oracle_keeps_the_labels_and_changes_the_images(monkeypatch):
    RECORDED_LABELS.clear()
    drawn, iter_batches = set(), Inputs.iter_training_batches

    def record_batches(self, batches):
        for batch in iter_batches(self, batches):
            drawn.update((int(image[1].mean() > 0.5), image.sum().item()) for image in batch)
            yield batch

    monkeypatch.setattr(Inputs, "iter_training_batches", record_batches)
    train_tiny_model(
        make_arrays([20, 20]),
        recipe="ce",
        imbalance="lt:10",
        remove_shift=True,
        epochs=20,
        settings=RECORDING_SETTINGS,
    )
    assert all(labels.bincount().tolist() == [20, 2] for labels in RECORDED_LABELS)
    assert 10 < sum(green for green, _ in drawn) <= 20


def test_study(run_cli, photos, tmp_path):
    flags = "--imbalance", "lt:10", "--recipes", "ce,ce-drw+crt", "--epochs", 2
    result = run_cli("study", photos, *flags, *TINY_FLAGS, "--out", tmp_path)
    assert [row[:2] for row in result["table"]["rows"]] == [
        ["ce", "long-tailed"], ["ce", "shift removed"],
        ["ce-drw+crt", "long-tailed"], ["ce-drw+crt", "shift removed"], ["ce", "balanced"],
    ]  # fmt: skip
    assert (tmp_path / "table.html").read_text().count("data:image/png") == 3


def test_experiments_name_what_they_cannot_do(tmp_path):
    pytest.importorskip("optuna")
    options = {"backbone": "fast", "settings": TINY, "out": tmp_path}
    with pytest.raises(tailwise.ConfigError, match="sets `report`"):
        tailwise.compare(SPLITS, ["ce"], report=False, **options)
    with pytest.raises(tailwise.ConfigError, match="without calibration"):
        tailwise.study(SPLITS, recipes=["fast"], imbalance="lt:5", **options)
    assert not (tmp_path / "runs").exists()
    tailwise.compare(SPLITS, ["ce"], seeds=1, epochs=1, **options)
    with pytest.raises(tailwise.ConfigError, match=r"epochs was 1 .* another --out\.$"):
        tailwise.compare(SPLITS, ["ce"], seeds=1, epochs=2, **options)
    options["settings"] = {**TINY, "lr": 1e38}
    with pytest.raises(tailwise.TrainingError, match="all 2 trials"):
        tailwise.tune(SPLITS, "ce", search={"lr": [1e37]}, epochs=5, **options)


def test_study_plots_only_the_classes_that_it_scored(tmp_path):
    train, (new_images, new_labels) = make_arrays([8, 8, 8]), make_arrays([2, 2], seed=1)
    val = [*new_images, train[0][-1]], [*new_labels, 2]
    options = {"backbone": "fast", "settings": TINY, "epochs": 1, "imbalance": "lt:2"}
    result = tailwise.study(train, val=val, recipes=["ce"], out=tmp_path, **options)
    assert [run["metrics"]["unmeasured"] for run in result["runs"]] == [["2"]] * 3
