import pytest

from daskstack.redaction import redact_credentials, redact_options


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sftp://ann:secret@host/a.csv", "sftp://ann:***@host/a.csv"),
        ("ftp://ann@corp:p@s/s:w@host:21/a", "ftp://ann@corp:***@host:21/a"),
        ("zip::ftp://:secret@host/a is empty", "zip::ftp://:***@host/a is empty"),
        ("https://token@host/a", "https://***@host/a"),
        ("'https://host/a?sv=1&sig=a%2Fb' failed", "'https://host/a?sv=***&sig=***' failed"),
        ("Cannot read https://host/a?sig=b: 503.", "Cannot read https://host/a?sig=***: 503."),
    ],
)
def test_url_credentials_are_masked(text, expected):
    assert redact_credentials(text) == expected
    assert redact_credentials(expected) == expected


@pytest.mark.parametrize(
    "text",
    ["abfs://container@account/a", "http://host:80/a@b", "s3://b/part-?/k=1/a", "a?b=c ann@b.c"],
)
def test_text_without_credentials_is_unchanged(text):
    assert redact_credentials(text) == text


def test_secret_storage_options_are_masked():
    options = {"anon": False, "region": "eu", "headers": {"Authorization": "Bearer abc"}}
    assert redact_credentials("eu rejected Bearer abc", options) == "eu rejected ***"
    assert redact_options(options) == dict.fromkeys(options, "***")
    assert redact_options(None) is None
