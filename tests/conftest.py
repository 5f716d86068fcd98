import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
from helpers import TINY, write_classes
from hypothesis import settings
from typer.testing import CliRunner

import tailwise
from tailwise.cli import app

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["TAILWISE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Three classes that differ in colour, long-tailed in training."""
    directory = tmp_path_factory.mktemp("data") / "photos"
    write_classes(directory / "train", {"red": 40, "green": 16, "blue": 8})
    write_classes(directory / "test", {"red": 6, "green": 6, "blue": 6}, seed=1)
    return directory


@pytest.fixture(scope="session")
def model_directory(photos, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models") / "model"
    tailwise.train(
        photos, preset="fast", from_scratch=True, epochs=10, settings=TINY, out=directory
    )
    return directory


@pytest.fixture(scope="session")
def model(model_directory):
    return tailwise.load(model_directory)


@pytest.fixture(scope="session")
def pretrained_options(tmp_path_factory):
    """Arguments for a pretrained preset on a tiny ViT, which needs no download."""
    path = tmp_path_factory.mktemp("weights") / "vit.safetensors"
    torch.manual_seed(0)
    safetensors.torch.save_file(timm.create_model("test_vit").state_dict(), path)
    return {"backbone": "test_vit", "weights": path, "image_size": 32}


@pytest.fixture
def narrow_backbones(monkeypatch):
    """The presets' architectures with 16 channels and fixed random weights: no download."""

    def create_model(name, image_size, weights, is_pretrained, options):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return timm.create_model(name, embed_dim=16, num_heads=1, **options)

    monkeypatch.setattr("tailwise.models.pretrained._create_model", create_model)


@pytest.fixture(scope="session")
def cifar10():
    directory = Path(__file__).parents[2] / "shared" / "data" / "cifar10"
    if not directory.exists():
        pytest.skip("CIFAR-10 is not available")
    return directory


@pytest.fixture
def run_cli():
    """Runs a command with --json and gives its object; `fails` expects a clean error."""

    def run(*arguments, fails=False):
        result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
        assert (result.exit_code != 0) == fails, result.output
        return json.loads(result.stdout)

    return run


@pytest.fixture
def run_in_browser(tmp_path):
    """Opens a page in headless Chromium, and gives what the function body `probe` returns."""
    browser = shutil.which("chromium") or pytest.skip("Chromium is not installed")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split())]

    def run(page_path, probe):
        script = f"""<script>addEventListener("load", async () => {{
          const result = await (async () => {{ {probe} }})().catch(error => String(error));
          document.body.textContent = "RESULT=" + JSON.stringify(result) + "=END";
        }});</script>"""
        path = tmp_path / "probed.html"
        path.write_bytes(Path(page_path).read_bytes() + script.encode())
        arguments = [*command, f"--user-data-dir={tmp_path}/profile", path.as_uri()]
        page = subprocess.run(arguments, capture_output=True, text=True, timeout=90).stdout
        return json.loads(html.unescape(re.search("RESULT=(.*)=END", page)[1]))

    return run


@pytest.fixture(autouse=True)
def seed_torch():
    """A test's random numbers must not depend on the tests before it."""
    torch.manual_seed(0)
