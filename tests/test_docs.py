import re
import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image
from typer.main import get_command

from tailwise.cli import app
from tailwise.config import find_recipe

DOCS = Path(__file__).parents[1] / "docs"
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]


def read_python_example(page):
    return re.search(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


def test_the_python_example(photos, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(photos, "photos")
    Image.open(photos / "test" / "blue" / "0.png").save("new.jpg")
    exec(read_python_example("reference.md"), {})
    assert "new.jpg blue" in capsys.readouterr().out


def test_components_work_in_a_custom_loop():
    namespace = {}
    exec(read_python_example("recipes.md"), namespace)
    assert namespace["points"].shape == (80, 8)
    assert namespace["network"].weight.grad.abs().sum() > 0


def list_shell_examples():
    blocks = (re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES)
    lines = "".join(block for page in blocks for block in page).replace("\\\n", "")
    return re.findall(r"\btailwise (.*?)(?: >.*)?$", lines, re.MULTILINE)


@pytest.mark.parametrize("line", list_shell_examples(), ids=lambda line: line[:40])
def test_commands_name_real_flags_and_recipes(line):
    name, *arguments = shlex.split(line)
    parameters = get_command(app).commands[name].make_context(name, arguments).params
    named = parameters.get("recipes") or parameters.get("recipe") or "ce"
    for recipe in (one for one in named.split(",") if not one.endswith(".toml")):
        assert find_recipe(recipe, parameters.get("protocol") or "cifar").name == recipe


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
