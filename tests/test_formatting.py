import numpy as np

from daskstack.formatting import escape_text, format_count, format_duration, format_number


def test_format_count():
    assert [format_count(count, "row") for count in (0, 1, 1000)] == [
        "0 rows",
        "1 row",
        "1,000 rows",
    ]


def test_format_duration():
    expected = ["0.04 s", "2.0 s", "1 min 00 s", "1 h 01 min"]
    assert list(map(format_duration, (0.04, 2, 59.7, 3660))) == expected


def test_format_number():
    values = (np.nan, np.inf, 3, 0.25, 9999.99, 42697.4, 1.5e-7)
    expected = ["", "inf", "3", "0.25000", "10,000", "42,697", "1.5000e-07"]
    assert list(map(format_number, values)) == expected


def test_escape_text_escapes_control_characters_and_truncates():
    assert escape_text("価格\n\x1b[2J\u202e") == "価格\\n\\x1b[2J\\u202e"
    assert escape_text("a long name 17", 8) == "a lo… 17"
