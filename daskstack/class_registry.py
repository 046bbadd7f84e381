"""The dataclasses that a saved model can contain, by their serialization tag."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T", bound=type)

CLASSES_BY_TAG: dict[str, type] = {}


def register_dataclass(tag: str) -> Callable[[T], T]:
    """Make a dataclass serializable without pickle.

    The tag and the field names are part of the format: a new field needs a default, and a
    renamed one needs an entry in `persistence.migrations`.
    """

    def register_class(cls: T) -> T:
        CLASSES_BY_TAG[tag] = cls
        return cls

    return register_class
