import ast
import graphlib
import json
import os
import re
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.helpers import TINY_GAN

ROOT = Path(__file__).parents[1]


def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", ROOT], check=True)
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        wheel.extractall("site")
    assert Path("site/tcgan/data/demo/LICENSE").is_file()
    # Only the unpacked copy has this key, so finding it proves which copy ran.
    recipe = Path("site/tcgan/_recipes/demo.toml")
    recipe.write_text("seed = 77\n" + recipe.read_text(encoding="utf-8"), encoding="utf-8")
    command = [sys.executable, "-m", "tcgan", "train-gan", "--recipe", "recipes/demo.toml", "--kimg", "0.004", "--json"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    result = subprocess.run(command + TINY_GAN, env=environment, stdout=subprocess.PIPE, check=True)
    assert "seed = 77" in Path(json.loads(result.stdout)["run"], "recipe.toml").read_text(encoding="utf-8")


def test_the_generated_reference_is_current():
    for path, text in runpy.run_path(ROOT / "docs/reference.py")["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "run docs/reference.py"


ORDER = [
    *("__main__", "cli", "__init__", "api", "workflows", "interop", "report", "models", "training"),
    *("clustering", "metrics", "runs", "data", "config", "system", "errors"),
]
FAMILIES = ("gan", "diffusion", "encoder")


def modules():
    """Each module's path within the package, and its syntax tree."""
    for path in (ROOT / "tcgan").rglob("*.py"):
        yield path.relative_to(ROOT / "tcgan").with_suffix("").parts, ast.parse(path.read_text(encoding="utf-8"))


def imported_by(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".").split(".") for alias in node.names)


def test_imports_follow_the_folders_order_which_the_design_page_shows():
    assert {path[0] for path, _ in modules()} == set(ORDER)
    assert len(list((ROOT / "tcgan").glob("*.py"))) <= 6
    for path, tree in modules():
        for name in imported_by(tree):
            assert path[0] == "cli" or name[0] not in ("typer", "rich"), path
            assert name[0] != "tcgan" or ORDER.index(name[1]) >= ORDER.index(path[0]), (path, name)
    rows = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", (ROOT / "docs/design.md").read_text(encoding="utf-8"), re.M)
    assert rows == [part for part in ORDER if not part.startswith("_")]


def test_no_modules_import_each_other_in_a_cycle():
    names = dict(modules())
    graph = {
        path: {part for name in imported_by(tree) for part in (tuple(name[1:]), tuple(name[1:-1])) if part in names}
        for path, tree in names.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(names)


def test_only_a_familys_own_code_and_its_file_formats_know_it():
    for path, tree in modules():
        if path[0] == "interop" or path[:2] == ("config", "schema"):
            continue
        for name in imported_by(tree):
            if name[:2] == ["tcgan", "models"] and name[2] in FAMILIES:
                assert path[:2] == ("models", name[2]), (path, name)
            assert name[-1] not in ("GanRecipe", "DiffusionRecipe", "EncoderRecipe") or path[1] in FAMILIES, path
        for node in ast.walk(tree):
            if isinstance(node, ast.Compare):
                assert not any(getattr(side, "value", None) in FAMILIES for side in node.comparators), path
