"""Two gloo processes on the loopback address."""

import json
import socket
import subprocess
import sys

import pytest
import two_processes
from helpers import TINY_FLAGS

import tailwise


def launch(launcher, *arguments):
    command = [sys.executable, "-m", launcher, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def launch_torchrun(*arguments):
    address = ["--master-addr", "127.0.0.1", "--master-port", find_free_port()]
    return launch("torch.distributed.run", "--nproc-per-node", 2, *address, *arguments)


@pytest.fixture(scope="module")
def results(tmp_path_factory, pretrained_options):
    directory = tmp_path_factory.mktemp("two")
    launch_torchrun(two_processes.__file__, directory, pretrained_options["weights"])
    single = two_processes.run_scenarios(
        tmp_path_factory.mktemp("one"), pretrained_options["weights"]
    )
    return single, *(json.loads((directory / f"{rank}.json").read_text()) for rank in range(2))


@pytest.mark.parametrize("sampler", ["shuffle", "balanced", "power"])
def test_two_processes_draw_the_same_images_as_one(results, sampler):
    single, first, second = (result[sampler] for result in results)
    assert [sorted(a + b) for a, b in zip(first, second, strict=True)] == list(map(sorted, single))


def test_weighted_steps_and_rates_match_one_process(results):
    single, first, _ = results
    assert first["head"] == pytest.approx(single["head"], abs=1e-5)
    assert first["rates"] == single["rates"]


def test_each_image_is_scored_once(results):
    single, first, _ = results
    assert first["support"] == [50, 31, 20]
    assert first["probabilities"] == pytest.approx(single["probabilities"], abs=0.02)


def test_processes_end_with_one_model_even_after_resuming(results):
    _, first, second = results
    assert first["sums"] == second["sums"]
    assert first["resumed"] == second["resumed"] == first["sums"][-1]


def test_accelerate_launch_prints_one_result(photos, tmp_path):
    # On CPUs, Accelerate starts several processes through its --multi_gpu launcher too.
    output = launch(
        "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2,
        "--main_process_ip", "127.0.0.1", "--main_process_port", find_free_port(), "-m", "tailwise",
        "train", photos, *TINY_FLAGS, "--epochs", 2, "--out", tmp_path, "--no-report", "--json",
    )  # fmt: skip
    assert json.loads(output)["metrics"]["images"] == 18
    assert tailwise.load(tmp_path).metadata.run["processes"] == 2


def test_processes_with_different_data_refuse(results):
    assert all("different images" in result["mismatch"] for result in results[1:])
