import re
import shlex

import pytest
from click.testing import CliRunner

from daskstack.cli import help_text
from daskstack.cli.commands import command
from daskstack.learners.builtin import NAMES
from daskstack.planning.strategies import STRATEGIES


def test_help_names_equal_the_registries():
    assert help_text.MODEL_NAMES == NAMES
    assert sorted(help_text.STRATEGY_NAMES) == sorted(STRATEGIES)


@pytest.mark.parametrize("name", ["fit", "plan"])
def test_help_groups_every_option_and_has_valid_examples(name):
    subcommand, text = command.commands[name], CliRunner().invoke(command, [name, "-h"]).output
    sections = dict(re.findall(r"^(\S.*):\n((?:  .*\n)+)", text, re.MULTILINE))
    listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE)
    expected = [opt for option in subcommand.params for opt in option.opts if opt.startswith("--")]
    assert sorted(listed) == sorted([*expected, "--help"])
    assert "--gap" in sections["Folds"] and "--workers" in sections["Cluster"]
    assert "wide_network" in sections["Built-in models (--model)"]
    assert "sharded" in sections["Strategies (--strategy)"]
    for example in sections["Examples"].replace("\\\n", "").splitlines():
        assert subcommand.make_context(name, shlex.split(example)[2:]).params["target"]
