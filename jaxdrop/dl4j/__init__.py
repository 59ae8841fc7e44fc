"""Compatibility with DL4J. This is the only part of jaxdrop that uses retain probabilities."""

from jaxdrop.dl4j._graph import crop_1d, l2_distance, l2_normalize, merge, repeat_vector, stack
from jaxdrop.dl4j._json import DropoutFunction, from_json
from jaxdrop.dl4j._schedules import (
    CosineWarmupSchedule,
    CycleSchedule,
    ExponentialSchedule,
    FixedSchedule,
    InverseSchedule,
    MapSchedule,
    PolySchedule,
    SigmoidSchedule,
    StepSchedule,
    drop_rate,
)

__all__ = [
    "CosineWarmupSchedule",
    "CycleSchedule",
    "DropoutFunction",
    "ExponentialSchedule",
    "FixedSchedule",
    "InverseSchedule",
    "MapSchedule",
    "PolySchedule",
    "SigmoidSchedule",
    "StepSchedule",
    "crop_1d",
    "drop_rate",
    "from_json",
    "l2_distance",
    "l2_normalize",
    "merge",
    "repeat_vector",
    "stack",
]
