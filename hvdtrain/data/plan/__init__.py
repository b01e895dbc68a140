"""The plan: which examples make each microbatch, and which microbatches each step."""

from hvdtrain.data.plan.epochs import EpochPlan
from hvdtrain.data.plan.interface import EVALUATION, Microbatch, Plan, Position, Sizes, Step

__all__ = ["EVALUATION", "EpochPlan", "Microbatch", "Plan", "Position", "Sizes", "Step"]
