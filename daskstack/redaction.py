"""Removal of credentials from text that is displayed, logged or written."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

_MASK = "***"
# Digits between the colon and the first slash are a port, not a password.
_PASSWORD = re.compile(r"(://[^/:\s]*:)(?!\d+/)(?:(?!://)\S)*@")
# In other schemes the user is no secret: abfs://container@account.
_HTTP_TOKEN = re.compile(r"(https?://)[^/:\s]+@", re.IGNORECASE)
_QUERY = re.compile(r"://(?:(?!://)[^\s?])*+\?[\w.-]+=[^\s'\"]*[^\s'\".,:)]")
_QUERY_VALUE = re.compile(r"([?&][\w.-]+=)[^&]*")
_SECRET_OPTION = re.compile(r"key|secret|token|pass|credential|auth|cookie|connection_string", re.I)


def redact_credentials(text: str, storage_options: Mapping[str, Any] | None = None) -> str:
    """Mask the passwords and query values of URLs in ``text``, and secret ``storage_options``."""
    for secret in sorted(_iter_secrets(storage_options), key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", _MASK, text)
    text = _HTTP_TOKEN.sub(rf"\1{_MASK}@", _PASSWORD.sub(rf"\1{_MASK}@", text))
    return _QUERY.sub(lambda url: _QUERY_VALUE.sub(rf"\1{_MASK}", url[0]), text)


def redact_options(storage_options: Mapping[str, Any] | None) -> dict[str, str] | None:
    """Return the option names with masked values, for a repr."""
    return None if storage_options is None else dict.fromkeys(storage_options, _MASK)


def _iter_secrets(value: object, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _iter_secrets(item, is_secret or bool(_SECRET_OPTION.search(str(name))))
    elif is_secret and isinstance(value, str) and value:
        yield value
