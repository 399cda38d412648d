"""Curricula, token-budget batches and Random-LTD, from Python or from a DeepSpeed config."""

from .analyzer import analyze
from .deepspeed import DataEfficiency, from_deepspeed_config, schedule_from_config
from .filtering import curriculum_filter
from .indexes import Analysis
from .lengths import LengthCurriculum
from .metrics import Field, TokenCounts, VocabularyRarity, length
from .percentiles import Percentile
from .random_ltd import RandomLTD
from .rates import ScaledLR, layer_token_lr
from .schedules import Custom, FixedDiscrete, FixedLinear, FixedRoot, WeightRamp, WeightStages
from .token_batches import batch_by_tokens

__all__ = [
    "Analysis",
    "Custom",
    "DataEfficiency",
    "Field",
    "FixedDiscrete",
    "FixedLinear",
    "FixedRoot",
    "LengthCurriculum",
    "Percentile",
    "RandomLTD",
    "ScaledLR",
    "TokenCounts",
    "VocabularyRarity",
    "WeightRamp",
    "WeightStages",
    "analyze",
    "batch_by_tokens",
    "curriculum_filter",
    "from_deepspeed_config",
    "layer_token_lr",
    "length",
    "schedule_from_config",
]
