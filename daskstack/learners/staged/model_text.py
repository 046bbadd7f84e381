"""Joining the trees of several LightGBM models into the text of one."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

_VALUE_LINES = re.compile(r"^(leaf_value|internal_value)=(.+)$", re.MULTILINE)


class ModelParts(NamedTuple):
    header: str
    trees: list[str]  # without their ``Tree=`` lines, round by round

    @classmethod
    def from_text(cls, text: str) -> "ModelParts":
        header, *trees = re.split(r"\nTree=\d+\n", text.partition("\nend of trees")[0])
        return cls(re.sub(r"tree_sizes=.*\n", "", header), [tree.strip() for tree in trees])

    def to_text(self) -> str:
        trees = "".join(f"\nTree={index}\n{tree}\n\n" for index, tree in enumerate(self.trees))
        return f"{self.header}{trees}\nend of trees\n"


def scale_trees(trees: Iterable[str], factor: float) -> list[str]:
    def scale_line(match: re.Match[str]) -> str:
        values = (factor * np.array(match[2].split(), float)).tolist()
        return f"{match[1]}={' '.join(f'{value:.9g}' for value in values)}"

    return [_VALUE_LINES.sub(scale_line, tree) for tree in trees]


def create_constant_trees(values: Sequence[float]) -> list[str]:
    """Return one round of trees that each have a single leaf."""
    return [
        f"num_leaves=1\nnum_cat=0\nleaf_value={value!r}\nleaf_count=1\nis_linear=0\nshrinkage=1"
        for value in map(float, values)
    ]
