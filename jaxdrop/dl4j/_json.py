"""Reads the JSON of a DL4J dropout object."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from jax import Array
from jax.typing import ArrayLike

from jaxdrop._core.arguments import Flag, check_number, describe_value
from jaxdrop._core.rate import RATE_BELOW_1, STDDEV, Domain, Step, resolve_rate
from jaxdrop._core.results import Masked, Noisy
from jaxdrop._variants.alpha import alpha_dropout
from jaxdrop._variants.dropout import dropout
from jaxdrop._variants.gaussian import gaussian_dropout, gaussian_noise
from jaxdrop._variants.structured import spatial_dropout
from jaxdrop.dl4j._schedules import RETAIN, Schedule

_NAME = "from_json"
_DROPOUT_PACKAGE = "org.deeplearning4j.nn.conf.dropout."
_SCHEDULE_PACKAGE = "org.nd4j.linalg.schedule."
_RETAIN = RETAIN._replace(argument="p")
_RETAIN_SCHEDULE_FIELDS = ("pschedule", "pSchedule")

# For each class: its function, the domain of its numeric field, and its schedule's field names.
_CLASSES: dict[str, tuple[Callable[..., Any], Domain, tuple[str, ...]]] = {
    "Dropout": (dropout, _RETAIN, _RETAIN_SCHEDULE_FIELDS),
    "SpatialDropout": (
        functools.partial(spatial_dropout, channel_axis=1),
        _RETAIN,
        _RETAIN_SCHEDULE_FIELDS,
    ),
    "AlphaDropout": (alpha_dropout, _RETAIN, _RETAIN_SCHEDULE_FIELDS),
    "GaussianDropout": (gaussian_dropout, RATE_BELOW_1, ("rateSchedule",)),
    "GaussianNoise": (gaussian_noise, STDDEV, ("stddevSchedule",)),
}


class DropoutFunction(Protocol):
    """The function that `from_json` returns."""

    def __call__(
        self,
        key: Array | None,
        x: ArrayLike,
        *,
        iteration: Step = None,
        epoch: Step = None,
        deterministic: Flag = False,
    ) -> Masked[Array] | Noisy[Array]: ...


def from_json(source: str | bytes | Mapping[str, Any]) -> DropoutFunction:
    """Returns `f(key, x, *, iteration=None, epoch=None, deterministic=False)` for a dropout object.

    `f` returns what the matching jaxdrop function does. If the object has a schedule, pass
    whichever of `iteration` and `epoch` it counts; either may be traced.

    Args:
        source: The object's JSON, as text or as a parsed mapping.

    >>> import jax, jax.numpy as jnp
    >>> f = from_json('{"@class": "org.deeplearning4j.nn.conf.dropout.Dropout", "p": 0.8}')
    >>> jnp.unique(f(jax.random.key(0), jnp.ones(100)).output).tolist()
    [0.0, 1.25]
    """
    fields = source if source is None or isinstance(source, Mapping) else _parse_json(source)
    if fields is None:
        raise ValueError(
            f"{_NAME}: source is null, which means that the layer has no dropout. "
            "Skip the layers whose 'idropout' field is null."
        )
    name = _read_class_name(fields, _DROPOUT_PACKAGE, _CLASSES)
    function, domain, schedule_fields = _CLASSES[name]
    if name == "AlphaDropout":
        alpha, scale = (_read_number(name, fields, field) for field in ("alpha", "lambda"))
        function = functools.partial(function, saturation=-alpha * scale)
    schedules = [fields[field] for field in schedule_fields if fields.get(field) is not None]
    if schedules:
        get_value = _read_schedule(schedules[0])
    else:
        number = _read_number(name, fields, domain.argument)
        number = resolve_rate(_NAME, number, None, domain=domain)
        if domain is _RETAIN and number == 0:
            if name != "Dropout":
                raise ValueError(
                    f"{_NAME}: {name}'s p cannot be 0. To keep everything, set it to 1."
                )
            number = 1.0  # What a layer's `dropOut(0.0)` means.
        get_value = lambda iteration, epoch: number  # noqa: E731

    def apply(
        key: Array | None,
        x: ArrayLike,
        *,
        iteration: Step = None,
        epoch: Step = None,
        deterministic: Flag = False,
    ) -> Masked[Array] | Noisy[Array]:
        def compute_rate(_: int) -> Any:  # A schedule, so that it is evaluated only if needed.
            value = get_value(iteration, epoch)
            return 1 - value if domain is _RETAIN else value

        return function(key, x, compute_rate, deterministic=deterministic, step=0)

    return apply


def _parse_json(source: Any) -> Any:
    try:
        return json.loads(source)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(
            f"{_NAME}: source is not readable JSON ({error}). "
            "Pass the text of one dropout object, not a file's name."
        ) from None


def _read_class_name(fields: Any, package: str, known: Any) -> str:
    qualified_name = fields.get("@class") if isinstance(fields, Mapping) else None
    if not isinstance(qualified_name, str):
        raise ValueError(
            f"{_NAME}: expected an object with '@class', got {describe_value(fields)}. "
            "Pass one dropout object, such as a layer's 'idropout' field."
        )
    if qualified_name == f"{_SCHEDULE_PACKAGE}RampSchedule":
        raise ValueError(
            f"{_NAME}: DL4J writes none of a RampSchedule's fields, so it cannot be recovered. "
            "Build the schedule in Python, and pass it to the jaxdrop function."
        )
    if not qualified_name.startswith(package) or qualified_name.removeprefix(package) not in known:
        raise ValueError(
            f"{_NAME}: unknown class {describe_value(qualified_name)}. "
            f"Known in {package[:-1]}: {', '.join(known)}."
        )
    return qualified_name.removeprefix(package)


def _read_field(name: str, fields: Mapping[str, Any], field: str) -> Any:
    if field not in fields:
        raise ValueError(
            f"{_NAME}: {name} has no field {field!r}. Add it, or export the model again."
        )
    return fields[field]


def _read_number(name: str, fields: Mapping[str, Any], field: str) -> float:
    return check_number(_NAME, f"{name}'s {field}", _read_field(name, fields, field))


def _read_schedule(fields: Any) -> Schedule:
    classes: dict[str, Any] = {item.__name__: item for item in Schedule.__subclasses__()}
    name = _read_class_name(fields, _SCHEDULE_PACKAGE, classes)
    names = [field.name for field in dataclasses.fields(classes[name])]
    if name == "FixedSchedule":  # It has no scheduleType, and needs no index.
        constant = classes[name](_read_field(name, fields, "value")).value
        return lambda iteration, epoch: constant  # pyright: ignore[reportReturnType]
    if name == "CosineWarmupSchedule":  # It always counts iterations.
        names.remove("schedule_type")
    return classes[name](**{item: _read_field(name, fields, _to_java_name(item)) for item in names})


def _to_java_name(field: str) -> str:
    return re.sub("_(lr$|.)", lambda match: match[1].upper(), field)
