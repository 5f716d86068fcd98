"""Resuming and atomic writes."""

import os
import signal
import subprocess
import sys
import time

import pytest
from helpers import TINY_FLAGS, have_same_weights, make_arrays, train_tiny_model

import tailwise
from tailwise import ConfigError, ModelError
from tailwise.training.checkpoint import Checkpoint

DATA = make_arrays([30, 10, 5])


def run_until_interrupted(monkeypatch, train, after):
    """Runs `train` until it has written `after` checkpoints."""
    save, saves = Checkpoint.save, []

    def save_then_stop(self, *arguments):
        save(self, *arguments)
        saves.append(self)
        if len(saves) == after:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "save", save_then_stop)
        train()


@pytest.mark.parametrize("after", [2, 9, 10])
@pytest.mark.parametrize(
    "method", ["vs-tla-adrw-mixup-dra-sam", "glmc", "dro-lt", "scratch", "pretrained"]
)
def test_a_resumed_run_equals_an_unbroken_one(
    tmp_path, monkeypatch, pretrained_options, method, after
):
    def train(**options):
        if method == "pretrained":
            return tailwise.train(
                DATA, **pretrained_options, preset="fast", epochs=10, report=False, **options
            )
        return train_tiny_model(
            DATA, epochs=10, **({} if method == "scratch" else {"recipe": method}), **options
        )

    run_until_interrupted(monkeypatch, lambda: train(out=tmp_path), after)
    saved = Checkpoint(tmp_path / ".unfinished" / "training.safetensors").load()[1]["history"]
    resumed, unbroken = train(out=tmp_path, resume=True), train()
    assert have_same_weights(resumed, unbroken)
    assert resumed.metadata == unbroken.metadata
    assert resumed.training.get("perturbation") == unbroken.training.get("perturbation")
    assert resumed.training["epoch_seconds"][0] == saved[0]["seconds"]  # it was not run again
    assert {path.name for path in tmp_path.iterdir()} - {"held_out.csv"} == {
        "model.json",
        "model.safetensors",
        "metrics.json",
        "history.csv",
        "training_index.safetensors",
        "training_samples.safetensors",
    }


def test_a_killed_command_resumes(photos, tmp_path, run_cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = [
        "train",
        str(photos),
        *TINY_FLAGS,
        "--recipe",
        "ce-drw",
        "--epochs",
        "100",
        "--no-report",
    ]
    with subprocess.Popen([sys.executable, "-m", "tailwise", *arguments]) as process:
        while (
            not list(tmp_path.glob("runs/*/.unfinished/*.safetensors")) and process.poll() is None
        ):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    resumed, unbroken = run_cli(*arguments, "--resume")["model"], run_cli(*arguments)["model"]
    assert (resumed, unbroken) == ("runs/photos-ce-drw-1", "runs/photos-ce-drw-2")
    assert have_same_weights(tailwise.load(resumed), tailwise.load(unbroken))


def test_resuming_refuses_changes_and_says_which(tmp_path, monkeypatch):
    run_until_interrupted(
        monkeypatch, lambda: train_tiny_model(DATA, recipe="ce", out=tmp_path), after=1
    )
    with pytest.raises(ModelError, match="--resume"):
        train_tiny_model(DATA, recipe="ce", out=tmp_path)
    for data, options, message in [
        (DATA, {"seed": 1}, "seed was 0 and is now 1"),
        (DATA, {"settings": {"lr": 0.2}}, r"optimizer\.lr was 0\.1 and is now 0\.2"),
        (make_arrays([30, 10, 5], seed=1), {}, "pixels differ"),
        (make_arrays([30, 10, 6]), {}, "images was 45 and is now 46"),
    ]:
        with pytest.raises(ConfigError, match=message):
            train_tiny_model(data, recipe="ce", out=tmp_path, resume=True, **options)
    finished = train_tiny_model(DATA, recipe="ce", out=tmp_path, resume=True)
    assert (
        train_tiny_model(DATA, recipe="ce", out=tmp_path, resume=True).training == finished.training
    )
    with pytest.raises(ConfigError, match="epochs was 2 and is now 3"):
        train_tiny_model(DATA, recipe="ce", epochs=3, out=tmp_path, resume=True)


def test_resuming_nothing_starts_afresh(tmp_path):
    assert have_same_weights(
        train_tiny_model(DATA, out=tmp_path / "new", resume=True), train_tiny_model(DATA)
    )


def test_two_runs_cannot_share_a_directory(tmp_path):
    class ConcurrentRun(tailwise.Progress):
        def note(self, message):
            train_tiny_model(DATA, out=tmp_path, overwrite=True)

    with pytest.raises(ModelError, match="Another run"):
        train_tiny_model(DATA, out=tmp_path, progress=ConcurrentRun())


def test_a_write_that_fails_anywhere_leaves_one_whole_model(tmp_path, monkeypatch):
    old, new = train_tiny_model(DATA, seed=0), train_tiny_model(DATA, seed=1)
    survivors = []
    for failing in range(11):
        directory, calls = tmp_path / str(failing), iter(range(99))
        old.save(directory)
        (directory / "notes.txt").write_text("mine")

        def inject_failure(original, failing=failing, calls=calls):
            def call(*arguments):
                if next(calls) == failing:
                    raise OSError(28, "No space left on device")
                return original(*arguments)

            return call

        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(os, "replace", inject_failure(os.replace))
            patch.setattr(os, "rename", inject_failure(os.rename))
            new.save(directory, overwrite=True)
        loaded = tailwise.load(directory)
        survivors.append(loaded.training["seed"])
        assert have_same_weights(loaded, (old, new)[survivors[-1]])
        new.save(directory, overwrite=True)
        assert (directory / "notes.txt").read_text() == "mine"
    # The old model survives every failure before the commit, and the new one every later one.
    assert survivors == sorted(survivors)
    assert set(survivors) == {0, 1}
