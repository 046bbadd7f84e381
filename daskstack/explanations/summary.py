"""Summarizes the contributions of a sample of rows: importances, and dependence on each feature."""

import time

import numpy as np

from daskstack.data.features import Features
from daskstack.data.schema import Column
from daskstack.explanations.stack_explainer import StackExplainer, get_predicted_classes
from daskstack.model.contribution_summary import ContributionSummary, Dependence
from daskstack.model.stack import FittedStack

_MAX_ROWS = 1_000
# A model on the general path predicts many times per row, so it gets fewer rows and paths.
_MAX_EVALUATIONS_PER_ROW, _MAX_EVALUATIONS, _MIN_ROWS = 128, 50_000, 50
# A model that is very slow on a pilot batch gets only the rows that take this long.
_PILOT_ROWS, _MAX_CPU_SECONDS = 10, 30.0
_DEPENDENCE_COUNT = 6
_MAX_BINS, _MAX_CATEGORIES = 30, 8
# A smaller bin would describe single rows.
_MIN_BIN_ROWS = 5


def summarize_contributions(stack: FittedStack, sample: Features) -> ContributionSummary:
    """`sample` must be in random order."""
    explainer = StackExplainer(stack, _MAX_EVALUATIONS_PER_ROW)
    sample = sample.take(np.arange(len(sample))[: _choose_row_count(explainer, sample)])
    indices, is_multiclass = np.zeros(len(sample), np.intp), stack.target.n_classes > 2
    if is_multiclass:
        indices = get_predicted_classes(stack, sample)
    plotted_index = int(np.bincount(indices).argmax())
    magnitudes, plotted = np.zeros(len(stack.schema.columns)), []
    for rows, attribution in explainer.iter_attributions(sample):
        selected = attribution.values[indices[rows], np.arange(len(indices[rows]))]
        magnitudes += np.abs(selected).sum(axis=0) / len(sample)
        plotted.append(attribution.values[plotted_index].copy())
    contributions, dependences = np.concatenate(plotted), {}
    for index in np.argsort(-magnitudes, kind="stable")[:_DEPENDENCE_COUNT]:
        column = stack.schema.columns[index]
        values = sample.get_column(column.name).astype(float)
        dependence = _compute_dependence(column, values, contributions[:, index])
        if magnitudes[index] and len(dependence.positions):
            dependences[column.name] = dependence
    class_index = plotted_index if is_multiclass else None
    return ContributionSummary(len(sample), magnitudes, dependences, class_index)


def _choose_row_count(explainer: StackExplainer, sample: Features) -> int:
    if not explainer.evaluations_per_row:
        return _MAX_ROWS
    row_count = np.clip(_MAX_EVALUATIONS // explainer.evaluations_per_row, _MIN_ROWS, _MAX_ROWS)
    started = time.thread_time()
    list(explainer.iter_attributions(sample.take(slice(_PILOT_ROWS))))
    # An upper bound, because the first batch also centers the contributions.
    seconds_per_row = (time.thread_time() - started) / _PILOT_ROWS
    return int(np.clip(_MAX_CPU_SECONDS / (seconds_per_row or 1e-9), _PILOT_ROWS, row_count))


def _compute_dependence(
    column: Column, values: np.ndarray, contributions: np.ndarray
) -> Dependence:
    finite, bins = np.flatnonzero(np.isfinite(values)), []
    finite = finite[np.argsort(values[finite], kind="stable")]
    runs = np.split(finite, np.flatnonzero(values[finite][1:] > values[finite][:-1]) + 1)
    if column.kind == "text":
        largest = sorted(range(len(runs)), key=lambda index: -len(runs[index]))[:_MAX_CATEGORIES]
        bins = [runs[index] for index in sorted(largest)]
    else:
        # Equal values stay together, and a frequent one has a bin to itself.
        min_size = max(_MIN_BIN_ROWS, len(finite) // _MAX_BINS)
        for run in runs:
            if bins and len(bins[-1]) < min_size and len(run) < min_size:
                run = np.append(bins.pop(), run)
            bins.append(run)
    bins.append(np.flatnonzero(np.isnan(values)))
    statistics = [
        (_compute_mean(values[rows]), part.mean(), *np.quantile(part, [0.1, 0.9]))
        for rows in bins
        if len(part := contributions[rows]) >= _MIN_BIN_ROWS
    ]
    return Dependence(*np.reshape(statistics, (-1, 4)).T.copy())


def _compute_mean(ordered: np.ndarray) -> float:
    """Exact for equal values, such as a category code, and free of overflow."""
    return float(ordered[0] if ordered[0] == ordered[-1] else (ordered / len(ordered)).sum())
