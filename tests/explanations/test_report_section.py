"""The report's importances and dependence plots."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor

from daskstack import StackingRegressor
from tests.reporting.test_report import extract_plot_texts
from tests.samples import make_mixed_table


@pytest.mark.filterwarnings("error")
def test_report_plots_the_contributions_of_every_kind_of_column(tmp_path):
    table = make_mixed_table(400).drop(columns="size").replace("Lima", "<b>$^")
    table["day"] = table.day.astype("datetime64[us]").mask(table.y > 6, pd.Timestamp("9999-12-31"))
    model = LGBMRegressor(n_estimators=20, learning_rate=0.3, verbose=-1)
    stack = StackingRegressor([("trees", model)], cv=2).fit(table, "y")
    stack.report(path := tmp_path / "report.html")
    texts = extract_plot_texts(page := path.read_text())
    assert "on 400 training rows" in page and "<b>" not in page
    assert {"contribution", "missing", "(missing)", "<b>$^", "True"} <= texts
    assert {f"{importance:.1%}" for importance in stack.feature_importances_} <= texts

    contributions, dependences = stack.explain(table), stack.summary_.contributions.dependences
    for name in ("count", "city"):
        expected = contributions[name].groupby(table[name], dropna=False).mean()
        np.testing.assert_allclose(dependences[name].means, expected)
    assert (
        np.corrcoef(dependences["amount"].positions[:-1], dependences["amount"].means[:-1]).min()
        > 0.95
    )
