"""The report's matplotlib plots. Empty plots are omitted."""

import base64
import io
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from daskstack.data.schema import Column, Schema
from daskstack.formatting import escape_text, format_duration, format_fixed, format_metric_name
from daskstack.intervals.training import PLOTTED_COVERAGE
from daskstack.model.contribution_summary import ContributionSummary, Dependence
from daskstack.model.summary import FitReport

# The largest counts at which the plots stay legible.
DISPLAY_LIMITS = {"models": 16, "lines": 8, "classes": 10, "features": 20}
BLUE, GREY, TEXT_COLOR = "#2563eb", "#94a3b8", "#1c2430"
_LINE_COLORS = ("#f59e0b", "#16a34a", "#dc2626", "#9333ea", "#0891b2", "#db2777", "#854d0e", GREY)
HALF_WIDTH, FULL_WIDTH = 4.7, 8.6  # inches
_MAX_LABEL_WIDTH = 26
# The years 700 to 9200. Matplotlib rejects an axis whose margins leave the years 1 to 9999.
_DATE_RANGE_SECONDS = -4.0e10, 2.28e11


def render_plots(summary: FitReport, classes: list[str], schema: Schema) -> dict[str, str]:
    """Return an SVG data URL for each plot name."""
    rows, max_models = summary.leaderboard_rows, DISPLAY_LIMITS["models"]
    ranked = sorted(summary.correlated, key=lambda name: rows[name].loss)[:max_models]
    weights = _take_largest({name: rows[name].weight for name in summary.models}, max_models)
    seconds = _take_largest({name: rows[name].fit_seconds for name in summary.models}, max_models)
    importances = summary.importances
    if summary.contributions is not None:
        importances = dict(zip(schema.names, summary.contributions.importances, strict=True))
    importances = _take_largest(importances, DISPLAY_LIMITS["features"])
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        plots = {
            "losses": _plot_losses(summary, ["stack", "average", *ranked]),
            "weights": _plot_bars(weights, "weight", format_fixed),
            "correlation": _plot_correlation(summary, ranked),
            "fold_losses": _plot_fold_losses(summary, ranked[: DISPLAY_LIMITS["lines"]]),
            "importances": _plot_bars(importances, "importance", "{:.1%}".format, FULL_WIDTH),
            "dependences": _plot_dependences(summary.contributions, schema),
            "stages": _plot_bars(summary.stage_seconds, "by stage", format_duration),
            "training": _plot_bars(seconds, "training, by model", format_duration),
        }
        if classes:
            plots["calibration"] = _plot_calibration(summary.binned["calibration"], classes)
            plots["confusion"] = _plot_confusion(summary.binned["confusion"], classes)
        else:
            plots["density"] = _plot_density(summary.binned["edges"], summary.binned["density"])
        plots |= _plot_curves(summary, classes) | _plot_intervals(summary)
        return {name: _to_data_url(axes) for name, axes in plots.items() if axes is not None}


def _take_largest(values: Mapping[Any, float], count: int) -> dict[Any, float]:
    finite = [item for item in values.items() if math.isfinite(item[1])]
    return dict(sorted(finite, key=lambda item: -item[1])[:count])


def _plot_losses(summary: FitReport, names: list[str]) -> Axes:
    names = sorted(names, key=lambda name: summary.leaderboard_rows[name].loss)
    metric = format_metric_name(summary.verdict.measure)
    axes = _create_category_axes(names, f"{metric}, with its 95% interval")
    for y, name in enumerate(names):
        row, is_stack = summary.leaderboard_rows[name], name == "stack"
        axes.plot([row.loss_low, row.loss_high], [y, y], color=BLUE if is_stack else GREY, lw=2)
        axes.plot(row.loss, y, "o", color=BLUE if is_stack else TEXT_COLOR, markersize=5)
    return axes


def _plot_correlation(summary: FitReport, names: list[str]) -> Axes | None:
    if len(names) < 2:
        return None
    indices = [summary.correlated.index(name) for name in names]
    values = summary.correlation[np.ix_(indices, indices)]
    texts = [[format_fixed(value, 2) for value in row] for row in values]
    # Error correlations are usually high, so the color scale covers only the observed range.
    vmin = min(0.9, np.nan_to_num(values, nan=1).min()) - 0.05
    return _plot_heatmap(values, texts, names, min(FULL_WIDTH, 3 + 0.65 * len(names)), vmin)


def _plot_fold_losses(summary: FitReport, models: list[str]) -> Axes:
    metric, names = format_metric_name(summary.verdict.measure), ["stack", *models]
    axes = _create_axes(FULL_WIDTH, 2.9, xlabel="fold", ylabel=metric)
    lines = []
    for name, color in zip(names, [BLUE, *_LINE_COLORS], strict=False):
        folds, losses = zip(*sorted(summary.fold_losses[name].items()), strict=True)
        width, zorder = (2.5, 3) if name == "stack" else (1, 2)
        lines += axes.plot(folds, losses, "o-", color=color, lw=width, ms=3 + width, zorder=zorder)
    axes.set_xlim(min(folds) - 0.3, max(folds) + 0.3)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(axis="y")
    axes.legend(lines, _format_labels(names), loc="center left", bbox_to_anchor=(1, 0.5))
    return axes


def _plot_density(edges: np.ndarray, density: np.ndarray) -> Axes:
    axes = _create_axes(HALF_WIDTH, 4.2, xlabel="predicted", ylabel="actual")
    if density.any():
        # A negative vmin keeps a bin with a single row from rendering as white.
        norm = PowerNorm(0.5, vmin=-0.02 * density.max(), vmax=density.max())
        nonzero = np.ma.masked_equal(density, 0)
        axes.pcolormesh(edges, edges, nonzero, cmap="Blues", norm=norm, rasterized=True)
    _plot_diagonal(axes, edges[0], edges[-1])
    axes.locator_params(nbins=6)
    return axes


def _plot_calibration(calibration: np.ndarray, classes: list[str]) -> Axes:
    predicted, observed, _ = calibration
    label = escape_text(classes[1], 30) if len(classes) == 2 else "the top class"
    xlabel = f"predicted probability of {label}"
    axes = _create_axes(HALF_WIDTH, 3.6, xlabel=xlabel, ylabel="observed frequency")
    _plot_diagonal(axes, 0, min(1, 1.1 * max(predicted.max(), observed.max())))
    axes.plot(predicted, observed, "o-", color=BLUE)
    axes.grid()
    return axes


def _plot_confusion(confusion: np.ndarray, classes: list[str]) -> Axes:
    if len(classes) > (limit := DISPLAY_LIMITS["classes"]):
        largest = np.sort(np.argsort(-confusion.sum(axis=1), kind="stable")[: limit - 1])
        pooled_codes = np.full(len(classes), limit - 1)
        pooled_codes[largest] = np.arange(limit - 1)
        one_hot = np.eye(limit)[pooled_codes]
        confusion = one_hot.T @ confusion @ one_hot
        classes = [*(classes[code] for code in largest), f"({len(classes) - limit + 1} others)"]
    totals = confusion.sum(axis=1, keepdims=True)
    rates = confusion / np.where(totals, totals, 1)
    texts = [
        [
            f"{rate:.1%}\n{count:,.0f}" if len(classes) <= 4 else f"{rate:.0%}" * bool(count)
            for rate, count in zip(*row, strict=True)
        ]
        for row in zip(rates, confusion, strict=True)
    ]
    axes = _plot_heatmap(rates, texts, classes, HALF_WIDTH)
    axes.set(xlabel="predicted, normalized by actual class", ylabel="actual")
    return axes


def _plot_curves(summary: FitReport, classes: list[str]) -> dict[str, Axes]:
    """Return no plot for a model that was saved without curves."""
    names = {f"curve_{code}": label for code, label in enumerate(classes)}
    curves = {
        label: summary.binned[name] for name, label in names.items() if name in summary.binned
    }
    if not curves:
        return {}
    roc = _create_axes(HALF_WIDTH, 3.6, xlabel="false positive rate", ylabel="true positive rate")
    precision_recall = _create_axes(HALF_WIDTH, 3.6, xlabel="recall", ylabel="precision")
    _plot_diagonal(roc, 0, 1)
    lines = []
    for curve, color in zip(curves.values(), [BLUE, *_LINE_COLORS], strict=False):
        false_positive_rate, recall, precision = curve
        lines += roc.plot([0, *false_positive_rate], [0, *recall], color=color)
        steps = [0, *recall], [precision[0], *precision]
        precision_recall.plot(*steps, color=color, drawstyle="steps-pre")
        if len(classes) == 2:  # the last precision is the positive rate
            precision_recall.axhline(precision[-1], color=GREY, linestyle="--", linewidth=1)
    roc.legend(lines, _format_labels(curves), loc="lower right")
    for axes in (roc, precision_recall):
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        axes.grid()
    return {"roc": roc, "precision_recall": precision_recall}


def _plot_intervals(summary: FitReport) -> dict[str, Axes]:
    if "interval_fifths" not in summary.binned:
        return {}
    coverages, widths = summary.binned["interval_fifths"].T
    fifths = ["lowest", "2nd", "3rd", "4th", "highest"]
    xlabel, title = "fifth of the predictions", f"of {PLOTTED_COVERAGE:.0%} intervals"
    coverage = _create_axes(HALF_WIDTH, 2.8, xlabel=xlabel, ylabel=f"coverage {title}")
    coverage.axhline(PLOTTED_COVERAGE, color=GREY, linestyle="--", linewidth=1)
    coverage.plot(fifths, coverages, "o-", color=BLUE)
    coverage.set_ylim(min(0.75, coverages.min() - 0.03), 1.01)
    coverage.yaxis.set_major_formatter(PercentFormatter(1, 0))
    width = _create_axes(HALF_WIDTH, 2.8, xlabel=xlabel, ylabel=f"mean width {title}")
    width.bar(fifths, widths, 0.62, color=BLUE)
    for axes in (coverage, width):
        axes.grid(axis="y")
    return {"interval_coverage": coverage, "interval_width": width}


def _plot_dependences(summary: ContributionSummary | None, schema: Schema) -> Axes | None:
    if summary is None or not (count := len(summary.dependences)):
        return None
    column_count = min(3, count) if count != 4 else 2
    row_count = math.ceil(count / column_count)
    figure = Figure((min(FULL_WIDTH, 3.8 * column_count), 2.7 * row_count), layout="constrained")
    grid = figure.subplots(row_count, column_count, squeeze=False)
    for axes, (name, dependence) in zip(grid.flat, summary.dependences.items(), strict=False):
        axes.set_title(escape_text(name, _MAX_LABEL_WIDTH), size=10)
        axes.axhline(0, color=GREY, linewidth=1)
        axes.grid(axis="y")
        column = schema.by_name[name]
        is_discrete = column.kind in ("text", "boolean") or np.isnan(dependence.positions).all()
        (_plot_categories if is_discrete else _plot_curve)(axes, dependence, column)
    for axes in grid.flat[count:]:
        axes.remove()
    for axes in grid[:, 0]:
        axes.set_ylabel("contribution")
    return grid[0, 0]


def _plot_categories(axes: Axes, dependence: Dependence, column: Column) -> None:
    names = column.vocabulary if column.kind == "text" else ("False", "True")
    # An unknown category is treated as missing, like a null.
    labels = [
        "(missing)" if math.isnan(code) else escape_text(names[min(int(code), len(names) - 1)], 14)
        for code in dependence.positions.tolist()
    ]
    positions = np.arange(len(labels))
    axes.vlines(positions, dependence.lows, dependence.highs, color=BLUE, alpha=0.25, linewidth=6)
    axes.plot(positions, dependence.means, "o", color=BLUE, markersize=4)
    is_rotated = len(labels) * max(map(len, labels)) > 32
    axes.set_xticks(positions, labels, **(_ROTATED_LABELS if is_rotated else {}))
    axes.set_xlim(-0.6, len(labels) - 0.4)


def _plot_curve(axes: Axes, dependence: Dependence, column: Column) -> None:
    is_present = ~np.isnan(dependence.positions)
    x: Any = np.clip(dependence.positions[is_present], -1e300, 1e300)
    if column.kind == "date":
        x = np.clip(x, *_DATE_RANGE_SECONDS).astype(np.int64).astype("datetime64[s]")
        axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=5))
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    else:
        axes.locator_params(axis="x", nbins=4)
        axes.set_xlabel("seconds" if column.kind == "duration" else "")
    band = dependence.lows[is_present], dependence.highs[is_present]
    axes.fill_between(x, *band, color=BLUE, alpha=0.2, linewidth=0)
    axes.plot(x, dependence.means[is_present], "o-", color=BLUE, markersize=3)
    if not is_present.all():
        axes.axhline(dependence.means[-1], color=_LINE_COLORS[0], linestyle="--", label="missing")
        axes.legend(fontsize=8)


_ROTATED_LABELS: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
_STYLE = {
    # A $ in a name must not start mathtext. SVG text is rendered with the browser's fonts.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "daskstack",
    "font.size": 9,
    "text.color": TEXT_COLOR,
    "axes.edgecolor": "#cbd5e1",
    "axes.labelcolor": "#566173",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8ecf2",
    "xtick.color": "#cbd5e1",
    "xtick.labelcolor": TEXT_COLOR,
    "ytick.labelcolor": TEXT_COLOR,
    "ytick.major.size": 0,
    "legend.frameon": False,
}


def _create_axes(width: float, height: float, **properties: Any) -> Axes:
    # pyplot would keep a global reference to the figure and display it in a notebook.
    return Figure((width, height), layout="constrained").add_subplot(**properties)


def _to_data_url(axes: Axes) -> str:
    buffer = io.BytesIO()
    figure: Any = axes.figure
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _format_labels(names: Iterable[object]) -> list[str]:
    return [escape_text(name, _MAX_LABEL_WIDTH) for name in names]


def _create_category_axes(names: Sequence[object], xlabel: str, width: float = HALF_WIDTH) -> Axes:
    """Create axes with one y tick per name, from top to bottom."""
    count = len(names)
    axes = _create_axes(width, 0.7 + 0.26 * count, xlabel=xlabel, ylim=(count - 0.4, -0.6))
    axes.set_yticks(range(count), _format_labels(names))
    axes.grid(axis="x")
    axes.locator_params(axis="x", nbins=5)
    return axes


def _plot_bars(
    values: Mapping[Any, float],
    xlabel: str,
    format_value: Callable[[float], str],
    width: float = HALF_WIDTH,
) -> Axes | None:
    """Plot labeled horizontal bars, or return None if all values are zero."""
    if not any(values.values()):
        return None
    axes = _create_category_axes(list(values), xlabel, width)
    bars = axes.barh(range(len(values)), list(values.values()), 0.62, color=BLUE)
    axes.bar_label(bars, [format_value(value) for value in values.values()], padding=4)
    axes.margins(x=0.2)
    axes.set_xticks([])
    axes.spines["bottom"].set_visible(False)
    return axes


def _plot_heatmap(
    values: np.ndarray, texts: list[list[str]], names: Sequence[str], width: float, vmin: float = 0
) -> Axes:
    """Plot a square matrix annotated with ``texts``, on a color scale from ``vmin`` to 1."""
    size, labels = len(names), _format_labels(names)
    max_length = max(map(len, labels))
    is_rotated = max_length * size > 9 * width
    axes = _create_axes(width, max(2.4, 1 + 0.36 * size) + 0.045 * max_length * is_rotated)
    axes.pcolormesh(values, cmap="Blues", vmin=vmin, vmax=1, edgecolors="white", linewidth=1.5)
    font = {"ha": "center", "va": "center", "size": 8 if size <= 8 else 6.5}
    for (row, column), value in np.ndenumerate(values):
        color = "white" if value > vmin + 0.6 * (1 - vmin) else TEXT_COLOR
        axes.text(column + 0.5, row + 0.5, texts[row][column], font, color=color)
    axes.set_xticks(np.arange(size) + 0.5, labels, **(_ROTATED_LABELS if is_rotated else {}))
    axes.set_yticks(np.arange(size) + 0.5, labels)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return axes


def _plot_diagonal(axes: Axes, low: float, high: float) -> None:
    axes.plot([low, high], [low, high], color=GREY, linestyle="--", linewidth=1)
