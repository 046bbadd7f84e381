"""Importing this module registers every model and feature class that a saved stack can hold."""

from daskstack.features import crosses, target_encoding, text  # noqa: F401
from daskstack.learners import least_squares, sharded  # noqa: F401
from daskstack.learners.builtin import dense_model  # noqa: F401
from daskstack.learners.lightgbm import model  # noqa: F401
from daskstack.learners.sklearn_adapter import learner  # noqa: F401
from daskstack.learners.staged import network_model  # noqa: F401
