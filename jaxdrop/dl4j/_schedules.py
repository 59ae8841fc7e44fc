"""DL4J's schedules. A concrete index is computed in double precision, as DL4J computes it."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from jaxdrop._core.arguments import check_choice, check_number, describe_value
from jaxdrop._core.rate import RATE, Rate, Step, check_scalar, resolve_rate
from jaxdrop._core.schedule import BuiltinSchedule, evaluate_schedule, is_schedule, widen_step

RETAIN = RATE._replace(argument="retain", hint="It is the fraction to keep.")
_INT32_MAX = 2**31 - 1  # DL4J counts in Java's int.


def drop_rate(retain: Rate) -> Rate:
    """Returns the jaxdrop rate, or schedule, for a DL4J retain probability or schedule.

    Args:
        retain: The probability of keeping, or a schedule of it. As in DL4J, the number 0 switches
            dropout off, but a schedule that reaches 0 keeps nothing.

    >>> drop_rate(0.75), drop_rate(0.0), float(drop_rate(MapSchedule({0: 1.0, 5: 0.5}))(5))
    (0.25, 0.0, 0.5)
    """
    if is_schedule(retain):
        return _DropRate(retain)
    kept = resolve_rate("drop_rate", retain, None, domain=RETAIN)
    if isinstance(kept, Tracer):
        return jnp.where(kept == 0, 0, 1 - kept)
    return 0.0 if kept == 0 else 1 - kept


@dataclasses.dataclass(frozen=True)
class _DropRate(BuiltinSchedule):
    retain: Callable[[Any], Any]

    def __call__(self, step: Step) -> Any:
        return 1 - evaluate_schedule(self.retain, step)


@dataclasses.dataclass(frozen=True)
class Schedule(BuiltinSchedule, abc.ABC):
    """A function of `(iteration, epoch)`. `schedule_type` selects which is the index."""

    schedule_type: str = dataclasses.field(default="ITERATION", kw_only=True)

    def __post_init__(self) -> None:
        name = type(self).__name__
        check_choice(name, "schedule_type", self.schedule_type, ("ITERATION", "EPOCH"))
        for field in dataclasses.fields(self):
            if field.type in (int, float):
                object.__setattr__(self, field.name, self._check_field(field))

    def _check_field(self, field: dataclasses.Field[Any]) -> float:
        name, value = type(self).__name__, getattr(self, field.name)
        number = check_number(name, field.name, value, field.metadata.get("above", -np.inf))
        minimum = field.metadata.get("minimum", 0 if field.type is int else -np.inf)
        if field.type is float and number >= minimum:
            return number
        if field.type is int and minimum <= number <= _INT32_MAX and number % 1 == 0:
            return int(number)
        expected = f"an integer from {minimum} to {_INT32_MAX}"
        raise ValueError(
            f"{name}: {field.name} cannot be {describe_value(value)}. "
            f"Pass {expected if field.type is int else f'a number of {minimum} or more'}."
        )

    def _check_at_most(self, field: str, bound_field: str) -> None:
        if getattr(self, field) > getattr(self, bound_field):
            raise ValueError(
                f"{type(self).__name__}: {field} cannot be {getattr(self, field)}, since it is "
                f"part of {bound_field}. Pass at most {getattr(self, bound_field)}."
            )

    def __call__(self, iteration: Step = None, epoch: Step = None) -> float | Array:
        """Returns the value at the selected index, which may be traced. The other may be None."""
        argument, name = self.schedule_type.lower(), type(self).__name__
        index = iteration if argument == "iteration" else epoch
        if index is None:
            raise ValueError(
                f"{name}: it counts by {argument}, which is None. Pass {argument}=. As a rate, a "
                "schedule gets one index: count by iteration, and wrap it in schedules.by_epoch."
            )
        if isinstance(index := check_scalar(name, argument, index), Tracer):
            return self._compute_value(jnp, widen_step(index))
        with np.errstate(all="ignore"):  # `where` also evaluates the unselected branch.
            return float(self._compute_value(np, np.asarray(np.asarray(index).item())))

    @abc.abstractmethod
    def _compute_value(self, xp: Any, i: Any) -> Any:
        """Returns the value at index `i`, computed with `xp`, which is NumPy or `jax.numpy`."""


@dataclasses.dataclass(frozen=True)
class FixedSchedule(Schedule):
    """Always `value`.

    >>> FixedSchedule(0.8)(7)
    0.8
    """

    value: float

    def _compute_value(self, xp: Any, i: Any) -> Any:
        return self.value


@dataclasses.dataclass(frozen=True)
class ExponentialSchedule(Schedule):
    """`initial_value * gamma^i`.

    >>> ExponentialSchedule(1.0, gamma=0.5)(2)
    0.25
    """

    initial_value: float
    gamma: float = dataclasses.field(metadata={"minimum": 0})

    def _compute_value(self, xp: Any, i: Any) -> Any:
        return self.initial_value * _compute_power(xp, self.gamma, i)


@dataclasses.dataclass(frozen=True)
class InverseSchedule(Schedule):
    """`initial_value / (1 + gamma i)^power`.

    >>> InverseSchedule(1.0, gamma=0.5, power=2)(2)
    0.25
    """

    initial_value: float
    gamma: float
    power: float

    def _compute_value(self, xp: Any, i: Any) -> Any:
        return self.initial_value / (1 + self.gamma * i.astype(float)) ** self.power


@dataclasses.dataclass(frozen=True)
class PolySchedule(Schedule):
    """`initial_value * (1 + i / max_iter)^power` below `max_iter`, then 0. Note that it grows.

    >>> PolySchedule(0.25, power=2, max_iter=10)(5)
    0.5625
    """

    initial_value: float
    power: float
    max_iter: int = dataclasses.field(metadata={"minimum": 1})

    def _compute_value(self, xp: Any, i: Any) -> Any:
        value = self.initial_value * (1 + i.astype(float) / self.max_iter) ** self.power
        return xp.where(i < self.max_iter, value, 0)


@dataclasses.dataclass(frozen=True)
class SigmoidSchedule(Schedule):
    """`initial_value / (1 + exp(-gamma (i - step_size)))`.

    >>> SigmoidSchedule(1.0, gamma=0.1, step_size=50)(50)
    0.5
    """

    initial_value: float
    gamma: float
    step_size: int

    def _compute_value(self, xp: Any, i: Any) -> Any:
        delta = _compute_delta(xp, i, self.step_size)
        return self.initial_value / (1 + xp.exp(-self.gamma * delta))


@dataclasses.dataclass(frozen=True)
class StepSchedule(Schedule):
    """`initial_value * decay_rate^floor(i / step)`.

    >>> StepSchedule(1.0, decay_rate=0.5, step=100)(250)
    0.25
    """

    initial_value: float
    decay_rate: float = dataclasses.field(metadata={"minimum": 0})
    step: float = dataclasses.field(metadata={"above": 0})

    def _compute_value(self, xp: Any, i: Any) -> Any:
        # Prefer integer division: a compiled float quotient may round to just below an integer.
        is_integer = self.step % 1 == 0 and self.step <= _INT32_MAX
        decay_count = i // int(self.step) if is_integer else xp.floor(i.astype(float) / self.step)
        return self.initial_value * _compute_power(xp, self.decay_rate, decay_count)


@dataclasses.dataclass(frozen=True)
class MapSchedule(Schedule):
    """The value at the largest key that is at most `i`. Keys are integers, or strings of them.

    >>> MapSchedule({0: 1.0, 5: 0.5}, schedule_type="EPOCH")(epoch=7)
    0.5
    """

    values: Mapping[Any, float]

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            values = {int(str(key)): value for key, value in dict(self.values).items()}
        except (TypeError, ValueError):
            values = {}
        if 0 not in values or not all(0 <= key <= _INT32_MAX for key in values):
            raise ValueError(
                f"MapSchedule: values cannot be {describe_value(self.values)}. "
                "Pass a mapping from iterations or epochs to numbers, with an entry for 0."
            )
        pairs = (
            (key, check_number("MapSchedule", "a value", values[key])) for key in sorted(values)
        )
        object.__setattr__(self, "values", dict(pairs))

    def __hash__(self) -> int:
        return hash(tuple(self.values.items()))

    def _compute_value(self, xp: Any, i: Any) -> Any:
        key_count = (xp.asarray(list(self.values), i.dtype) <= i).sum()
        return xp.asarray(list(self.values.values()))[xp.maximum(key_count - 1, 0)]


@dataclasses.dataclass(frozen=True)
class CycleSchedule(Schedule):
    """Each cycle rises linearly and falls back, then anneals over its last `annealing_length`.

    >>> CycleSchedule(0.5, 1.0, cycle_length=100, annealing_length=20, annealing_decay=0.1)(20)
    0.75
    """

    initial_learning_rate: float
    max_learning_rate: float
    cycle_length: int = dataclasses.field(metadata={"minimum": 1})
    annealing_length: int
    annealing_decay: float = dataclasses.field(metadata={"minimum": 0})

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_at_most("annealing_length", "cycle_length")

    def _compute_value(self, xp: Any, i: Any) -> Any:
        low, high = self.initial_learning_rate, self.max_learning_rate
        ramp_end = self.cycle_length - self.annealing_length
        half, t = ramp_end // 2, i % self.cycle_length
        ramp = low + (high - low) * (half - xp.abs(_compute_delta(xp, t, half))) / max(half, 1)
        annealed = low * _compute_power(xp, self.annealing_decay, _compute_delta(xp, t, ramp_end))
        return xp.where(t < 2 * half, ramp, annealed)


@dataclasses.dataclass(frozen=True)
class CosineWarmupSchedule(Schedule):
    """Rises linearly from 0 to `max_lr`, then falls along half a cosine to `min_lr`, and stays.

    >>> schedule = CosineWarmupSchedule(1.0, 0.5, warmup_steps=10, total_steps=30)
    >>> [schedule(i) for i in (5, 10, 20, 40)]
    [0.5, 1.0, 0.75, 0.5]
    """

    max_lr: float
    min_lr: float
    warmup_steps: int
    total_steps: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_at_most("warmup_steps", "total_steps")

    def _compute_value(self, xp: Any, i: Any) -> Any:
        warmup, t = self.warmup_steps, i.astype(float)
        angle = np.pi * _compute_delta(xp, i, warmup) / max(self.total_steps - warmup, 1)
        decayed = self.min_lr + (self.max_lr - self.min_lr) * (1 + xp.cos(angle)) / 2
        after_warmup = xp.where(i < self.total_steps, decayed, self.min_lr)
        return xp.where(i < warmup, self.max_lr * t / max(warmup, 1), after_warmup)


def _compute_delta(xp: Any, index: Any, offset: int) -> Any:
    """Returns `index - offset` as a float, without unsigned underflow or float32 cancellation."""
    distance = (xp.maximum(index, offset) - xp.minimum(index, offset)).astype(float)
    return xp.where(index < offset, -distance, distance)


def _compute_power(xp: Any, base: float, exponent: Any) -> Any:
    """Returns `base^exponent`, without first rounding a base like 0.999999 to float32."""
    if xp is np or base <= 0:
        return xp.power(float(base), exponent.astype(float))
    return xp.exp(float(np.log(base)) * exponent.astype(float))
