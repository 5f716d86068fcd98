"""Concurrent runs against separate ones. On a GPU, each has its own stream and CUDA graphs."""

import threading
from itertools import pairwise
from types import SimpleNamespace

import psutil
import pytest
import torch
from helpers import TINY_FLAGS, have_same_weights, make_arrays, train_tiny_model

import tailwise
from tailwise.training.trainer import Trainer

SPLITS = {"train": make_arrays([30, 10, 5]), "test": make_arrays([4, 4, 4], seed=1)}
OPTIONS = {"backbone": "fast", "settings": {"widths": [4], "image_size": 8}, "epochs": 5}


@pytest.fixture
def steps(monkeypatch):
    """Logs each step's trainer, and raises the error that `errors` holds for that step's index."""
    log, train_step = SimpleNamespace(trainers=[], errors={}), Trainer.train_step

    def log_step(trainer):
        log.trainers.append(trainer)
        if error := log.errors.pop(len(log.trainers) - 1, None):
            raise error
        return train_step(trainer)

    monkeypatch.setattr(Trainer, "train_step", log_step)
    return log


def count_overlap(trainers):
    """The largest number of runs that are between their first and their last step."""
    return max(len(set(trainers[: i + 1]) & set(trainers[i:])) for i in range(len(trainers)))


def assert_equal_to_separate_runs(directory, names, seed_count, **options):
    for name in names:
        for seed in range(seed_count):
            expected = train_tiny_model(SPLITS, recipe=name, seed=seed, **{**OPTIONS, **options})
            assert have_same_weights(tailwise.load(directory / "runs" / f"{name}-{seed}"), expected)


def test_interleaved_runs_equal_separate_ones(tmp_path, steps):
    names, settings = ["remix", "la-dra-sam", "ce-m2m"], {**OPTIONS["settings"], "batch_size": 16}
    rng_state = torch.get_rng_state()
    tailwise.compare(
        SPLITS, names, seeds=2, out=tmp_path, concurrency=3, **{**OPTIONS, "settings": settings}
    )
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert count_overlap([one for one in steps.trainers if one.checkpoint_interval]) == 3
    assert_equal_to_separate_runs(tmp_path, names, 2, settings=settings)


def test_forks_wait_for_their_parent_and_then_interleave(run_cli, photos, tmp_path, steps):
    flags = "--recipes", "ce,ce-drw,ce-drs", "--seeds", 1, "--epochs", 20, "--concurrency", 4
    run_cli("compare", photos, *flags, *TINY_FLAGS, "--out", tmp_path)
    names = [trainer.recipe.name for trainer in steps.trainers]
    # One step an epoch: 16 shared ones, then 4 for each recipe.
    assert names[:16] == ["ce"] * 16
    assert sorted(names[16:]) == ["ce"] * 4 + ["ce-drs"] * 4 + ["ce-drw"] * 4
    assert count_overlap(steps.trainers) >= 2


def test_no_run_starts_beside_another_once_half_the_memory_is_used(tmp_path, steps, monkeypatch):
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(available=49 if steps.trainers else 100)
    )
    tailwise.compare(SPLITS, ["ce"], seeds=3, out=tmp_path, concurrency=3, **OPTIONS)
    assert [a is b for a, b in pairwise(steps.trainers)].count(False) == 2


def test_a_run_that_exhausts_the_memory_beside_others_is_repeated(tmp_path, steps):
    steps.errors[5] = torch.OutOfMemoryError()
    tailwise.compare(
        SPLITS, ["ce"], seeds=2, out=tmp_path, concurrency=2, **{**OPTIONS, "epochs": 10}
    )
    assert not steps.errors
    assert_equal_to_separate_runs(tmp_path, ["ce"], 2, epochs=10)


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_an_error_cancels_every_run_and_the_next_call_completes_them(tmp_path, steps, error):
    names, options = ["ce", "ce-drw", "la"], {**OPTIONS, "epochs": 20}
    thread_count, steps.errors[14] = threading.active_count(), error()
    with pytest.raises(error):
        tailwise.compare(SPLITS, names, seeds=1, out=tmp_path, concurrency=3, **options)
    assert threading.active_count() <= thread_count
    tailwise.compare(SPLITS, names, seeds=1, out=tmp_path, concurrency=3, **options)
    assert_equal_to_separate_runs(tmp_path, names, 1, epochs=20)


def test_tuning_does_not_depend_on_the_concurrency(tmp_path):
    pytest.importorskip("optuna")
    # More trials than the random ones, and a rate that diverges.
    options = {**OPTIONS, "trials": 14, "search": {"lr": [1e38, 0.001, 0.01, 0.1] * 4}}
    sequential, concurrent = (
        tailwise.tune(SPLITS, "ce", out=tmp_path / str(count), concurrency=count, **options)
        for count in (1, 4)
    )
    assert concurrent["trials"] == sequential["trials"]
    assert {"settings": {"lr": 1e38}, "balanced_accuracy": None} in concurrent["trials"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"concurrency": 0}, "from 1 to 32"), ({"concurrency": 2, "log_with": ["x"]}, "--log-with")],
)
def test_an_impossible_concurrency_is_refused(tmp_path, options, message):
    with pytest.raises(tailwise.ConfigError, match=message):
        tailwise.compare(SPLITS, ["ce"], out=tmp_path, **options, **OPTIONS)
