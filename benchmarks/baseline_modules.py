"""Each module and its baseline. Builders support linen and nnx through `FrameworkAdapter`."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, random

from benchmarks import baseline_functions, baselines
from benchmarks.execution_modes import Program
from benchmarks.frameworks import FrameworkAdapter

Builder = Callable[[FrameworkAdapter, bool, Any], Program]  # (framework, use_jaxdrop, rate)

_OPTIONS = {"drop_block": {"block_size": baselines.BLOCK_SIZE}, "word_dropout": {"replacement": 0}}
_INPUT_BUILDERS = {
    "zoneout": lambda x: (x, -x),
    "word_dropout": lambda x: (baseline_functions.make_token_ids(x),),
}
_BASELINE_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: pair.baseline_fn for name, pair in baselines.VARIANT_PAIRS.items()},
    "zoneout": lambda key, new, old, rate: jnp.where(
        random.bernoulli(key, 1 - rate, new.shape), new, old
    ),
    "word_dropout": baseline_functions.word_dropout,
}
_WEIGHT_VARIANTS = ("drop_connect", "weight_noise")


def to_class_name(name: str) -> str:
    return name.title().replace("_", "")


def _build_layer(name: str, framework: FrameworkAdapter, use_jaxdrop: bool, rate: Any) -> Program:
    make_inputs = _INPUT_BUILDERS.get(name, lambda x: (x,))
    if use_jaxdrop:
        module = framework.make_jaxdrop_module(to_class_name(name), rate, **_OPTIONS.get(name, {}))
    elif name == "dropout" and not callable(rate):
        return framework.make_program(framework.make_dropout(rate))
    else:
        module = framework.make_baseline_module(_BASELINE_FUNCTIONS[name], rate)
    return framework.make_program(module, lambda call, x, step: call(*make_inputs(x), step=step))


def _build_wrapper(name: str, framework: FrameworkAdapter, use_jaxdrop: bool, rate: Any) -> Program:
    function = _BASELINE_FUNCTIONS.get(name, baselines.dropout)

    def perturb_input(key: Array, layer: Any, x: Array, rate: Any) -> Array:
        return layer(function(key, x, rate))

    def drop_branch(key: Array, layer: Any, x: Array, rate: Any) -> Array:
        return x + baselines.drop_path(key, layer(x), rate)

    def perturb_kernel(key: Array, layer: Any, x: Array, rate: Any) -> Array:
        kernel, bias = framework.get_kernel_and_bias(layer, x)
        return x @ function(key, kernel, rate) + bias

    layer = framework.make_mlp() if name == "stochastic_depth" else framework.make_dense()
    if not use_jaxdrop:
        baseline = {"input_dropout": perturb_input, "stochastic_depth": drop_branch}.get(
            name, perturb_kernel
        )
        module = framework.make_baseline_module(baseline, rate, layer)
    elif name == "input_dropout":
        module = framework.jaxdrop.InputDropout(
            layer, framework.make_jaxdrop_module("Dropout", rate)
        )
    else:
        module = framework.make_jaxdrop_module(to_class_name(name), layer, rate)
    return framework.make_program(module, lambda call, x, step: call(x, step=step))


class VariationalBaseline:
    """Masks for an LSTM's input and state, which are drawn once and are stored in the carry."""

    def __init__(self, rate: float) -> None:
        self.rate, self.options = rate, {"input_rate": rate, "state_rate": rate}

    def init_dropout_state(self, key: Array, state: Any, shape: tuple[int, ...]) -> Array:
        return baselines.dropout(key, jnp.ones((2, *shape), state[1].dtype), self.rate)

    def apply_cell(self, cell: Any, state: Any, masks: Array, x: Array) -> tuple[Any, Array]:
        state, output = cell((state[0], state[1] * masks[1]), x * masks[0].astype(x.dtype))
        return (state, masks), output


class ZoneoutBaseline:
    """Zoneout on a GRU's state, with a key that is stored in the carry."""

    def __init__(self, rate: float) -> None:
        self.rate, self.options = rate, {"zoneout_rate": rate}

    def init_dropout_state(self, key: Array, state: Any, shape: tuple[int, ...]) -> Array:
        return key

    def apply_cell(self, cell: Any, state: Array, key: Array, x: Array) -> tuple[Any, Array]:
        key, subkey = random.split(key)
        state = _BASELINE_FUNCTIONS["zoneout"](subkey, cell(state, x)[0], state, self.rate)
        return (state, key), state


def _build_rnn(
    name: str, baseline_class: type, framework: FrameworkAdapter, use_jaxdrop: bool, rate: float
) -> Program:
    cell, baseline = framework.make_cell(name), baseline_class(rate)
    if use_jaxdrop:
        return framework.make_program(
            framework.jaxdrop.RNN(
                framework.make_jaxdrop_module("DropoutCell", cell, **baseline.options)
            )
        )
    return framework.make_program(framework.rnn_class(framework.make_baseline_cell(cell, baseline)))


def _build_attention(framework: FrameworkAdapter, use_jaxdrop: bool, rate: float) -> Program:
    options = {"attention_fn": framework.jaxdrop.attention_fn} if use_jaxdrop else {}
    return framework.make_program(framework.make_attention(rate, **options))


def _build_flax_model(first_layer: str, framework: FrameworkAdapter, rate: float) -> Any:
    layer = framework.make_attention(rate) if first_layer == "attention" else framework.make_dense()
    return framework.make_sequential(layer, framework.make_dropout(rate), framework.make_dense())


def _build_accelerated(
    first_layer: str, framework: FrameworkAdapter, use_jaxdrop: bool, rate: float
) -> Program:
    return framework.make_program(
        _build_flax_model(first_layer, framework, rate), is_accelerated=use_jaxdrop
    )


def _build_converted(
    first_layer: str, framework: FrameworkAdapter, use_jaxdrop: bool, rate: float
) -> Program:
    model = _build_flax_model(first_layer, framework, rate)
    return framework.make_program(framework.jaxdrop.convert(model) if use_jaxdrop else model)


def _build_sampler(framework: FrameworkAdapter, use_jaxdrop: bool, rate: float) -> Program:
    model = _build_flax_model("dense", framework, rate)
    return framework.make_sampler_program(model) if use_jaxdrop else framework.make_program(model)


LAYERS: dict[str, Builder] = {
    name: functools.partial(_build_layer, name)
    for name in _BASELINE_FUNCTIONS
    if name not in _WEIGHT_VARIANTS
}
WRAPPERS: dict[str, Builder] = {
    to_class_name(name): functools.partial(_build_wrapper, name)
    for name in ("input_dropout", *_WEIGHT_VARIANTS, "stochastic_depth")
}
# These take a static rate.
MODELS: dict[str, Builder] = {
    "DropoutCell on an LSTM": functools.partial(
        _build_rnn, "OptimizedLSTMCell", VariationalBaseline
    ),
    "DropoutCell with zoneout": functools.partial(_build_rnn, "GRUCell", ZoneoutBaseline),
    "attention_fn": _build_attention,
    "accelerate on an MLP": functools.partial(_build_accelerated, "dense"),
    "accelerate on attention": functools.partial(_build_accelerated, "attention"),
    "convert on an MLP": functools.partial(_build_converted, "dense"),
    "convert on attention": functools.partial(_build_converted, "attention"),
    "sampler": _build_sampler,
}
