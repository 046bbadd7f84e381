"""Formatting of numbers and names, shared by terminal output, HTML pages and messages."""

import math

_METRIC_NAMES = {
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "auc": "AUC",
    "f1": "F1",
    "brier_score": "Brier score",
}


def format_snapshot(snapshot: dict[str, str | None]) -> str:
    """Return the name of a table's version, such as 'Delta snapshot 3'."""
    return f"{snapshot['format']} snapshot {snapshot['id'] or '(none)'}"


def format_count(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_number(value: float | None) -> str:
    """Format with five significant digits. None and NaN become an empty string."""
    if value is None or math.isnan(value):
        return ""
    if abs(value) >= 1e15:
        return f"{value:.5g}"
    return f"{value:,.0f}" if abs(value) >= 9_999.95 or value == round(value) else f"{value:#,.5g}"


def format_fixed(value: float | None, decimals: int = 3) -> str:
    return "" if value is None or math.isnan(value) else f"{value:,.{decimals}f}"


def format_duration(seconds: float, whole_seconds: bool = False) -> str:
    if seconds < 9.95 and not whole_seconds:
        return f"{seconds:.{2 if 0.005 <= seconds < 0.095 else 1}f} s"
    minutes, remainder = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02} min"
    return f"{minutes} min {remainder:02} s" if minutes else f"{remainder} s"


def format_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def format_metric_name(key: str) -> str:
    return _METRIC_NAMES.get(key, key.replace("_", " "))


def escape_text(value: object, max_width: int | None = None) -> str:
    """Escape control characters, including newlines: terminals interpret them, SVG forbids them."""
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))
    if max_width is None or len(text) <= max_width:
        return text
    # Truncate in the middle, because long names often differ only in their suffix.
    return f"{text[: max_width // 2]}…{text[-((max_width - 1) // 2) :]}"
