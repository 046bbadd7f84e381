"""``explain`` against LightGBM, Woodelf and shap, and the time that explanations add to a fit.

    python -m benchmarks.explanations --data ../shared/data [trees] [adult] [fit]

Everything runs on one thread, and is measured in CPU seconds.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from sklearn.linear_model import Ridge
from threadpoolctl import threadpool_limits

from benchmarks.comparison import HEADER, Comparison
from benchmarks.tables import TABLES
from daskstack import StackingClassifier, StackingRegressor, load
from daskstack.stacking import fit_result
from tests.tall_table import TARGET, make_tall_table

ROW_COUNT = 100_000
# pred_contrib takes minutes for all rows, and its time is linear in them.
PRED_CONTRIB_ROWS = 5_000
BACKGROUND_ROWS = 100


def measure_cpu_time(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    started = time.process_time()
    result = function(*arguments, **options)
    return time.process_time() - started, result


def compare_tree_explainers() -> Iterator[Comparison]:
    from woodelf import WoodelfExplainer

    model = LGBMRegressor(n_estimators=300, num_leaves=31, verbose=-1)
    stack = StackingRegressor([("trees", model)], cv=0.1, n_jobs=1)
    stack.fit(make_tall_table(30_000, seed=0), TARGET)
    booster, weight = stack.estimators_[0].booster_, stack.weights_.iloc[0]
    X = make_tall_table(ROW_COUNT, seed=1).drop(columns=TARGET)
    stack.explain(X[:2_000])  # compiles the kernels
    seconds, result = measure_cpu_time(stack.explain, X)

    def compare(name: str, peer_seconds: float, expected: np.ndarray, target: int) -> Comparison:
        error = np.abs(result.iloc[: len(expected), :-1].to_numpy() - weight * expected).max()
        note = f"largest difference {error:.0e}"
        return Comparison(f"300 trees: {name}", seconds, peer_seconds, target, note=note)

    options = {"pred_contrib": True, "num_threads": 1}
    peer_seconds, expected = measure_cpu_time(booster.predict, X[:PRED_CONTRIB_ROWS], **options)
    peer_seconds *= ROW_COUNT / PRED_CONTRIB_ROWS
    yield compare("pred_contrib", peer_seconds, expected[:, :-1], 20)
    explainer = WoodelfExplainer(booster)
    yield compare("Woodelf", *measure_cpu_time(explainer.shap_values, X, verbose=False), 2)


def compare_permutation_explainer(
    stack: StackingClassifier, train: pd.DataFrame, test: pd.DataFrame, row_count: int
) -> Comparison:
    """shap masks numeric arrays, so it gets category codes, which `predict` decodes."""
    import shap

    names = list(stack.feature_names_in_)
    table = pd.concat([train.sample(BACKGROUND_ROWS, random_state=0), test[: row_count + 1]])[names]
    dtypes = {n: table[n].astype("category").dtype for n in table.select_dtypes(exclude="number")}
    codes = {name: table[name].astype(dtype).cat.codes for name, dtype in dtypes.items()}
    background, rows = np.split(table.assign(**codes).to_numpy(float), [BACKGROUND_ROWS])

    def predict_log_odds(matrix: np.ndarray) -> np.ndarray:
        frame = pd.DataFrame(matrix, columns=names)
        for name, dtype in dtypes.items():
            frame[name] = pd.Categorical.from_codes(frame[name].astype(int), dtype=dtype)
        return stack.decision_function(frame)

    explainer = shap.PermutationExplainer(predict_log_odds, background, seed=0)
    explainer(rows[-1:], silent=True)  # both sides compile before they are timed
    stack.explain(test[:200])
    peer_seconds, expected = measure_cpu_time(explainer, rows[:-1], silent=True)
    seconds, result = measure_cpu_time(stack.explain, test[:row_count])
    top = result[names].abs().to_numpy().argmax(axis=1)
    peer_ranking = np.argsort(-np.abs(expected.values), axis=1)
    matches = peer_ranking[:, :3] == top[:, None]
    note = f"top feature among shap's top three in {matches.any(axis=1).mean():.0%} of {row_count}"
    note += f" rows, and first in {matches[:, 0].mean():.0%}"
    return Comparison("adult: PermutationExplainer", seconds, peer_seconds, 50, note=note)


def measure_fit_overhead(name: str, stack: Any, table: pd.DataFrame, target: str) -> str:
    """Time the sampling and summarizing in `fit`, then the importances that `save` computes."""
    compute_background, durations = fit_result.compute_background, []

    def compute_timed(*arguments: Any) -> Any:
        seconds, background = measure_cpu_time(compute_background, *arguments)
        durations.append(seconds)
        return background

    with mock.patch.object(fit_result, "compute_background", compute_timed):
        fit_seconds, _ = measure_cpu_time(stack.fit, table, target)
    importance_seconds, _ = measure_cpu_time(lambda: stack.feature_importances_)
    return (
        f"{name}: fit {fit_seconds:.3g} s, of which {sum(durations) / fit_seconds:.2%} for "
        f"explanations; first feature_importances_ {importance_seconds:.2g} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["trees", "fit", "adult"])
    parser.add_argument("--data", type=Path, help="the directory of adult.parquet")
    parser.add_argument("--model", help="a saved default stack of adult, which skips its fit")
    parser.add_argument("--rows", type=int, default=100, help="the rows of adult to explain")
    arguments = parser.parse_args()
    comparisons, overheads = [], []
    with threadpool_limits(1):
        if "trees" in arguments.parts:
            comparisons += compare_tree_explainers()
        for row_count in (2_000, 100_000) if "fit" in arguments.parts else ():
            members = [("trees", LGBMRegressor(verbose=-1)), ("ridge", Ridge())]
            stack, table = StackingRegressor(members, n_jobs=1), make_tall_table(row_count, seed=0)
            overheads.append(measure_fit_overhead(f"{row_count:,} rows", stack, table, TARGET))
        if "adult" in arguments.parts:
            train, test = TABLES["adult"].load_split(arguments.data)
            stack = load(arguments.model) if arguments.model else StackingClassifier(n_jobs=1)
            if not arguments.model:
                overheads.append(measure_fit_overhead("adult", stack, train, "income"))
            comparisons.append(compare_permutation_explainer(stack, train, test, arguments.rows))
    print(HEADER, *comparisons, "", *overheads, sep="\n")


if __name__ == "__main__":
    main()
