import ast
import graphlib
import json
import os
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


def imports_by_part():
    """For each top-level module or folder of the package, the others and the libraries that it imports."""
    found = {}
    for path in (ROOT / "tcgan").rglob("*.py"):
        names = found.setdefault(part := path.relative_to(ROOT / "tcgan").with_suffix("").parts[0], set())
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                dotted = (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names)
                names |= {name.removeprefix("tcgan.").partition(".")[0] for name in dotted} - {part}
    return found


def test_imports_point_one_way_and_only_the_cli_prints():
    imports, families = imports_by_part(), {"gan", "diffusion", "encoder"}
    graphlib.TopologicalSorter(imports).prepare()  # raises on a cycle
    for part, names in imports.items():
        assert part in ("cli", "__main__") or not names & {"typer", "rich", "cli"}, part
        assert part in ("families", "interop") or not names & families, part
