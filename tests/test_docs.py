"""The Python examples in the manual and in docstrings run, and relative links resolve."""

import doctest
import importlib
import re
import warnings
from pathlib import Path

import pytest

import daskstack

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
DOCTEST_MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((ROOT / "daskstack").rglob("*.py"))
    if ">>> " in path.read_text()
]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_page_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace, text = {"__name__": "example"}, page.read_text()
    examples = EXAMPLE.findall(text)
    # An indented or unterminated block would otherwise be skipped silently.
    assert len(examples) == text.count("```python")
    with warnings.catch_warnings():
        # A stack survives a failed base model, so a broken example might not raise.
        warnings.simplefilter("error", daskstack.ModelFailedWarning)
        for code in examples:
            exec(compile(code, page.name, "exec"), namespace)


@pytest.mark.parametrize("name", DOCTEST_MODULES)
def test_module_doctests_pass(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted and not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_linked_sections_exist(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text()):
        titles = re.findall(r"(?m)^#+ (.*)", (page.parent / (target or page.name)).read_text())
        assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
