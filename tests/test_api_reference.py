import dataclasses
import runpy
from pathlib import Path

import pytest

from daskstack import Files
from daskstack.model.summary import FitReport, LeaderboardRow

GENERATOR_PATH = Path(__file__).parents[1] / "docs" / "generate_api_reference.py"
REFERENCE_PATH = GENERATOR_PATH.with_name("api-reference.md")


def test_reference_matches_the_docstrings():
    is_current = runpy.run_path(GENERATOR_PATH)["render_reference"]() == REFERENCE_PATH.read_text()
    assert is_current, "Run: python docs/generate_api_reference.py"


@pytest.mark.parametrize("cls", [Files, FitReport, LeaderboardRow])
def test_every_field_is_documented(cls):
    entries = (line.partition(" : ")[0] for line in cls.__doc__.splitlines() if " : " in line)
    documented = {name.strip() for entry in entries for name in entry.split(",")}
    assert {field.name for field in dataclasses.fields(cls)} <= documented
