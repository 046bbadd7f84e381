import ast
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
DISTRIBUTION_NAMES = {"sklearn": "scikit-learn", "IPython": "ipython"}


def iter_imported_packages():
    for path in (ROOT / "daskstack").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]


def test_every_imported_package_is_declared_with_a_lower_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    texts = [text for name in extras.keys() - {"test", "lint"} for text in extras[name]]
    requirements = map(Requirement, project["dependencies"] + texts)
    declared = {r.name for r in requirements if ">=" in str(r.specifier)}
    imported = set(iter_imported_packages()) - sys.stdlib_module_names - {"daskstack"}
    assert {DISTRIBUTION_NAMES.get(name, name) for name in imported} - declared == set()
