"""The plan: which examples make each microbatch, and which microbatches each step."""

from hvdtrain.data.plan.epochs import EVALUATION, EpochPlan, Sizes
from hvdtrain.data.plan.interface import Microbatch, Plan, Position, Step

__all__ = ["EVALUATION", "EpochPlan", "Microbatch", "Plan", "Position", "Sizes", "Step"]
