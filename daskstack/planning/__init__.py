"""Each model's training strategy, memory and time, decided before any training."""

from daskstack.planning.plan import DatasetSize, ModelPlan, Plan, WorkerSpec, get_resident_budget
from daskstack.planning.planner import make_plan

__all__ = ["DatasetSize", "ModelPlan", "Plan", "WorkerSpec", "get_resident_budget", "make_plan"]
