"""Errors that a user can fix. Each message names the parameter or input, the cause and the fix."""

from collections.abc import Iterable
from difflib import get_close_matches

from daskstack.redaction import redact_credentials


class DaskStackError(Exception):
    """Base class of the errors that a user can fix. Credentials in URLs are masked."""

    def __init__(self, message: str = "") -> None:
        super().__init__(redact_credentials(message))


class DataError(DaskStackError, ValueError):
    """The input data is invalid."""


class ChangedDataError(DataError):
    """A partition's content changed between two reads."""


class SettingError(DaskStackError, ValueError):
    """A parameter, option or configuration file is invalid."""


class InputTypeError(DaskStackError, TypeError):
    """An argument or a column has an unsupported type."""


class StorageError(DaskStackError):
    """A saved model, checkpoint or output directory cannot be read or written safely."""


class ClusterError(DaskStackError):
    """The cluster is unreachable, has mismatched versions or is too small for the job."""


class ModelFailedWarning(UserWarning):
    """A base model failed and is excluded from the stack."""


def format_suggestion(name: object, valid_names: Iterable[object]) -> str:
    """Return `` Did you mean 'x'?`` for the closest valid name, or an empty string."""
    names = {str(valid_name).casefold(): str(valid_name) for valid_name in valid_names}
    matches = get_close_matches(str(name).casefold(), names, n=1)
    return f" Did you mean {names[matches[0]]!r}?" if matches else ""
