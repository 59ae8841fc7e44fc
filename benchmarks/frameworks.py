"""Adapters that give linen and nnx one interface, so that a benchmark's model is written once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx
from jax import Array

import jaxdrop
from benchmarks.baseline_functions import NUM_HEADS
from benchmarks.execution_modes import STEP, Program

ModuleCall = Callable[[Callable[..., Array], Array, Array], Array]  # (module, x, step) -> output


def evaluate_rate(rate: Any, step: Array) -> Any:
    return rate(step) if callable(rate) else rate


def _call_without_step(call: Callable[..., Array], x: Array, step: Array) -> Array:
    return call(x)


class _LinenBaseline(nn.Module):
    """Calls `function(key, *layers, *inputs, rate)`."""

    function: Callable[..., Array]
    rate: Any
    layers: tuple[Any, ...]

    def __call__(self, *inputs: Array, step: Array) -> Array:
        return self.function(
            self.make_rng("dropout"), *self.layers, *inputs, evaluate_rate(self.rate, step)
        )


class _LinenBaselineCell(nn.RNNCellBase):
    """A cell whose carry also holds the result of `baseline.init_dropout_state`."""

    cell: Any
    baseline: Any

    @property
    def num_feature_axes(self) -> int:
        return 1

    def initialize_carry(self, rng: Array, input_shape: tuple[int, ...]) -> Any:
        state = self.cell.initialize_carry(rng, input_shape)
        return state, self.baseline.init_dropout_state(self.make_rng("dropout"), state, input_shape)

    def __call__(self, carry: Any, x: Array) -> Any:
        return self.baseline.apply_cell(self.cell, *carry, x)


class LinenAdapter:
    """Builds linen modules that preserve the feature count and dtype of `x`."""

    name, jaxdrop, rnn_class = "linen", jaxdrop.linen, nn.RNN

    def __init__(self, key: Array, x: Array) -> None:
        self.key, self.x, self.num_features = key, x, x.shape[-1]

    def make_jaxdrop_module(self, name: str, *arguments: Any, **options: Any) -> Any:
        return getattr(jaxdrop.linen, name)(*arguments, deterministic=False, **options)

    def make_baseline_module(self, function: Callable[..., Array], rate: Any, *layers: Any) -> Any:
        return _LinenBaseline(function, rate, layers)

    def make_baseline_cell(self, cell: Any, baseline: Any) -> Any:
        return _LinenBaselineCell(cell, baseline)

    def make_dropout(self, rate: float) -> Any:
        return nn.Dropout(rate, deterministic=False)

    def make_dense(self) -> Any:
        return nn.Dense(self.num_features, param_dtype=self.x.dtype)

    def get_kernel_and_bias(self, layer: Any, x: Array) -> tuple[Array, Array]:
        if layer.is_initializing():
            layer(x)
        return layer.get_variable("params", "kernel"), layer.get_variable("params", "bias")

    def make_sequential(self, *layers: Any) -> Any:
        return nn.Sequential(layers)

    def make_mlp(self) -> Any:
        return self.make_sequential(self.make_dense(), jax.nn.gelu, self.make_dense())

    def make_cell(self, name: str) -> Any:
        return getattr(nn, name)(self.num_features)

    def make_attention(self, rate: float, **options: Any) -> Any:
        return nn.MultiHeadAttention(
            NUM_HEADS, param_dtype=self.x.dtype, dropout_rate=rate, deterministic=False, **options
        )

    def make_program(
        self,
        module: Any,
        call_module: ModuleCall = _call_without_step,
        is_accelerated: bool = False,
    ) -> Program:
        def call(key: Array, parameters: Any, x: Array, step: Array) -> Array:
            apply = functools.partial(module.apply, {"params": parameters}, rngs={"dropout": key})
            return call_module(apply, x, step)

        init = functools.partial(module.init, jax.random.key(0))
        shapes: Any = jax.eval_shape(lambda x: call_module(init, x, jnp.int32(STEP)), self.x)
        parameters = jax.tree.map(
            lambda x: jnp.full(x.shape, 1 / self.num_features, x.dtype), shapes.get("params", {})
        )
        return Program(jaxdrop.accelerate(call) if is_accelerated else call, parameters)

    def make_sampler_program(self, module: Any) -> Program:
        def make_sampler(parameters: Any, x: Array) -> Callable[[Array], Array]:
            return jaxdrop.linen.sampler(module, {"params": parameters}, x)

        return _make_sampling_program(make_sampler, self.make_program(module).parameters, self)


class _NnxBaseline(nnx.Module):
    """The nnx counterpart of `_LinenBaseline`."""

    def __init__(self, function: Callable[..., Array], rate: Any, layers: Any, rngs: Any) -> None:
        self.function, self.rate, self.rngs = function, rate, rngs.dropout.fork()
        self.layers = nnx.data(layers) if layers else ()

    def __call__(self, *inputs: Array, step: Array) -> Array:
        return self.function(self.rngs(), *self.layers, *inputs, evaluate_rate(self.rate, step))


class _NnxBaselineCell(nnx.RNNCellBase):
    """The nnx counterpart of `_LinenBaselineCell`."""

    def __init__(self, cell: Any, baseline: Any, rngs: nnx.Rngs) -> None:
        self.cell, self.baseline, self.rngs = cell, baseline, rngs.dropout.fork()

    @property
    def num_feature_axes(self) -> int:
        return 1

    def initialize_carry(self, input_shape: tuple[int, ...], *args: Any, **kwargs: Any) -> Any:
        state = self.cell.initialize_carry(input_shape, *args, **kwargs)
        return state, self.baseline.init_dropout_state(self.rngs(), state, input_shape)

    def __call__(self, carry: Any, inputs: Array) -> Any:
        return self.baseline.apply_cell(self.cell, *carry, inputs)


class NnxAdapter:
    """The nnx adapter. Eagerly and under `nnx.jit`, a module advances its own RNG streams."""

    name, jaxdrop, rnn_class = "nnx", jaxdrop.nnx, nnx.RNN

    def __init__(self, key: Array, x: Array) -> None:
        self.key, self.x, self.num_features = key, x, x.shape[-1]
        self.rngs = nnx.Rngs(0, dropout=key)

    def make_jaxdrop_module(self, name: str, *arguments: Any, **options: Any) -> Any:
        return getattr(jaxdrop.nnx, name)(*arguments, rngs=self.rngs, **options)

    def make_baseline_module(self, function: Callable[..., Array], rate: Any, *layers: Any) -> Any:
        return _NnxBaseline(function, rate, layers, self.rngs)

    def make_baseline_cell(self, cell: Any, baseline: Any) -> Any:
        return _NnxBaselineCell(cell, baseline, self.rngs)

    def make_dropout(self, rate: float) -> Any:
        return nnx.Dropout(rate, rngs=self.rngs)

    def make_dense(self) -> Any:
        return nnx.Linear(
            self.num_features, self.num_features, param_dtype=self.x.dtype, rngs=self.rngs
        )

    def get_kernel_and_bias(self, layer: Any, x: Array) -> tuple[Array, Array]:
        return layer.kernel[...], layer.bias[...]

    def make_sequential(self, *layers: Any) -> Any:
        return nnx.Sequential(*layers)

    def make_mlp(self) -> Any:
        return self.make_sequential(self.make_dense(), jax.nn.gelu, self.make_dense())

    def make_cell(self, name: str) -> Any:
        return getattr(nnx, name)(self.num_features, self.num_features, rngs=self.rngs)

    def make_attention(self, rate: float, **options: Any) -> Any:
        options |= {"dropout_rate": rate, "deterministic": False, "decode": False}
        return nnx.MultiHeadAttention(
            NUM_HEADS, self.num_features, param_dtype=self.x.dtype, rngs=self.rngs, **options
        )

    def make_program(
        self,
        module: Any,
        call_module: ModuleCall = _call_without_step,
        is_accelerated: bool = False,
    ) -> Program:
        graphdef, parameters, other_state = nnx.split(module, nnx.Param, ...)
        call_module = jaxdrop.nnx.accelerate(call_module) if is_accelerated else call_module

        def call(key: Array, parameters: Any, x: Array, step: Array) -> Array:
            module_copy = nnx.merge(graphdef, parameters, other_state, copy=True)
            nnx.reseed(module_copy, dropout=key)
            return call_module(module_copy, x, step)

        stateful_calls = {"eager": call_module, "jit": nnx.jit(call_module)}
        return Program(
            call,
            parameters,
            {
                execution_mode: functools.partial(f, module)
                for execution_mode, f in stateful_calls.items()
            },
        )

    def make_sampler_program(self, module: Any) -> Program:
        graphdef, parameters, other_state = nnx.split(module, nnx.Param, ...)

        def make_sampler(parameters: Any, x: Array) -> Callable[[Array], Array]:
            return jaxdrop.nnx.sampler(nnx.merge(graphdef, parameters, other_state), x)

        return _make_sampling_program(make_sampler, parameters, self)


FrameworkAdapter = LinenAdapter | NnxAdapter


def _make_sampling_program(
    make_sampler: Callable[..., Any], parameters: Any, framework: FrameworkAdapter
) -> Program:
    """Returns the program that draws one sample. Eagerly, the sampler is made only once."""
    eager_sampler = make_sampler(parameters, framework.x)
    return Program(
        lambda key, parameters, x, step: make_sampler(parameters, x)(key),
        parameters,
        {"eager": lambda x, step: eager_sampler(framework.key)},
    )
