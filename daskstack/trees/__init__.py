"""Exact, fast scoring of tree ensembles. Numba is imported at the first prediction, not here."""

from daskstack.trees.forest import Forest
from daskstack.trees.lightgbm_text import from_lightgbm
from daskstack.trees.scorer import Scorer
from daskstack.trees.sklearn_models import from_sklearn

__all__ = ["Forest", "Scorer", "from_lightgbm", "from_sklearn"]
