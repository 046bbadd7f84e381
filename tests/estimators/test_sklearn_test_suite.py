"""scikit-learn's installed stacking tests, run against the daskstack estimators."""

import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

PAGE = Path(__file__).parents[2] / "docs" / "from-scikit-learn.md"
SCRIPT = """
import sys, pytest, sklearn.ensemble, daskstack
sklearn.ensemble.StackingRegressor = daskstack.StackingRegressor
sklearn.ensemble.StackingClassifier = daskstack.StackingClassifier
pytest.main(["--pyargs", "sklearn.ensemble.tests.test_stacking", *sys.argv[1:]])
"""


def test_sklearn_stacking_tests_pass_or_are_documented(tmp_path):
    command = [
        sys.executable,
        "-c",
        SCRIPT,
        "-pno:cacheprovider",
        "--tb=no",
        "--junit-xml=results.xml",
    ]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"SKLEARN_SEED": "0"}, check=True)
    cases = list(ElementTree.parse(tmp_path / "results.xml").iter("testcase"))
    passed = [case for case in cases if not len(case)]
    print(f"{len(passed)} of {len(cases)} passed")
    assert len(cases) > 50
    assert len(passed) >= 0.9 * len(cases)
    failing = {case.get("name").partition("[")[0] for case in cases if len(case)}
    assert failing == set(re.findall(r"`(test_\w+)`", PAGE.read_text()))
