"""How a built-in learner declares the parameters that users can set."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np

from daskstack.errors import SettingError, format_suggestion
from daskstack.learners.base import Learner


@dataclass(frozen=True)
class Domain:
    """The valid values of a parameter."""

    description: str
    contains: Callable[[Any], bool]
    convert: Callable[[Any], Any]  # to a plain Python value


def create_integer_domain(low: int, high: int = 2**31 - 1) -> Domain:
    def contains(value: Any) -> bool:
        is_integer = isinstance(value, Integral) and not isinstance(value, bool)
        return is_integer and low <= value <= high

    return Domain(f"an integer from {low:,} to {high:,}", contains, int)


def create_real_domain(description: str, is_in_range: Callable[[float], bool]) -> Domain:
    def contains(value: Any) -> bool:
        return isinstance(value, Real) and not isinstance(value, bool) and is_in_range(float(value))

    return Domain(description, contains, float)


BOOLEAN = Domain("True or False", lambda value: isinstance(value, bool | np.bool_), bool)
COUNT, NON_NEGATIVE_INTEGER = create_integer_domain(1), create_integer_domain(0)
POSITIVE = create_real_domain("a positive number", lambda value: 0 < value < math.inf)
NON_NEGATIVE = create_real_domain("a number of at least 0", lambda value: 0 <= value < math.inf)
FRACTION = create_real_domain("above 0 and at most 1", lambda value: 0 < value <= 1)


@dataclass(frozen=True)
class Parameter:
    domain: Domain
    key: str | None = None  # in `overrides`, if it differs from the public name
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True)
class ConfigurableLearner(Learner):
    """A built-in learner. A value in `overrides` replaces the one chosen for the table."""

    parameters: ClassVar[Mapping[str, Parameter]] = {}  # by public name
    overrides: Mapping[str, Any] = field(default_factory=dict, kw_only=True, hash=False)

    is_builtin = True

    @classmethod
    def resolve_parameter(cls, name: str, model_name: str) -> str:
        """Return the public name of the parameter or alias `name`."""
        names = {
            alias: public_name
            for public_name, parameter in cls.parameters.items()
            for alias in (public_name, *parameter.aliases)
        }
        if name not in names:
            raise SettingError(
                f"Invalid parameter {name!r} for the built-in model {model_name!r}."
                f"{format_suggestion(name, names)} Valid parameters: {', '.join(cls.parameters)}."
            )
        return names[name]

    @classmethod
    def parse_overrides(cls, values: Mapping[str, Any], model_name: str) -> dict[str, Any]:
        """Validate the user's `values`, and return them by `Parameter.key`."""
        overrides, parameter_names = {}, dict[str, str]()
        for name, value in values.items():
            public_name = cls.resolve_parameter(name, model_name)
            parameter, location = cls.parameters[public_name], f"the built-in model {model_name!r}"
            if (other := parameter_names.setdefault(public_name, name)) != name:
                raise SettingError(f"{other} and {name} of {location} are aliases. Set only one.")
            if not parameter.domain.contains(value):
                raise SettingError(
                    f"Parameter {name} of {location} must be {parameter.domain.description}, "
                    f"not {value!r}."
                )
            overrides[parameter.key or public_name] = parameter.domain.convert(value)
        return dict(sorted(overrides.items()))

    def with_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """Store `overrides`. A key that names a field also replaces that field."""
        values = {f.name: overrides[f.name] for f in fields(self) if f.name in overrides}
        return replace(self, overrides=overrides, **values)

    def get_checkpoint_identity(self) -> tuple[str, int, dict[str, Any]]:
        name, revision, values = super().get_checkpoint_identity()
        return name, revision, {k: v for k, v in values.items() if k != "overrides" or v}
