"""The speed and memory effect of `jaxdrop.accelerate` on unmodified third-party models."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import Array

import jaxdrop
from benchmarks.public_models import MODELS, Model, ModelConfig
from benchmarks.timing import ON_GPU, measure_compile_seconds, time_implementations

MODEL_CONFIG = ModelConfig(8, 1024, 768, 12, dtype=jnp.bfloat16) if ON_GPU else ModelConfig()
_REQUIRED_PACKAGES = {
    "Hugging": "transformers",
    "Keras": "keras",
    "Equinox": "equinox",
    "Haiku": "haiku",
}


def make_loss_and_grad(apply: Callable[..., Array]) -> Callable[..., Any]:
    """Returns the forward and backward pass."""
    return jax.value_and_grad(lambda *args: jnp.square(apply(*args).astype(jnp.float32)).mean())


def _get_arguments(model: Model) -> tuple[Any, ...]:
    return model.parameters, jax.random.key(0), model.inputs


def _compile_step(apply: Callable[..., Array], model: Model) -> Any:
    return jax.jit(make_loss_and_grad(apply)).lower(*_get_arguments(model)).compile()


@contextlib.contextmanager
def _patch_hugging_face(name: str, mask: Array) -> Iterator[None]:
    """Patches the model's source module to call jaxdrop, as a manual port would."""
    is_causal = name.endswith("GPT-2")
    model_type = "gpt2" if is_causal else "bert"
    source_module = importlib.import_module(
        f"transformers.models.{model_type}.modeling_flax_{model_type}"
    )

    class DeferredAttention:
        """Defers attention until the final `einsum` supplies the values."""

        def __init__(self, q: Array, k: Array, **options: Any) -> None:
            self.attend = functools.partial(
                jaxdrop.attention,
                *(options["dropout_rng"], q, k),
                rate=options["dropout_rate"],
                mask=mask[:, None, None] > 0,
                is_causal=is_causal,
                broadcast_dims=(0, 1),
            )

    def einsum(subscripts: str, weights: Any, operand: Array) -> Any:
        return weights if subscripts.startswith("...hqk,h") else weights.attend(operand)

    with (
        mock.patch.object(source_module, "dot_product_attention_weights", DeferredAttention),
        mock.patch.object(
            source_module, "jnp", mock.Mock(wraps=jnp, float32=jnp.float32, einsum=einsum)
        ),
        mock.patch.object(source_module.nn, "Dropout", jaxdrop.linen.Dropout),
    ):
        yield


def _compile_manual_port(name: str, model: Model) -> Any:
    """Returns the compiled step of a port to jaxdrop's own functions, or None if none exists."""
    if name.startswith("Hugging"):
        with _patch_hugging_face(name, model.inputs[1]):
            return _compile_step(model.apply, model)
    if name in ("linen", "nnx"):
        return _compile_step(
            MODELS[name](MODEL_CONFIG, getattr(jaxdrop, name).convert).apply, model
        )
    return None


def _list_installed_models() -> list[str]:
    return [
        name
        for name in MODELS
        if importlib.util.find_spec(_REQUIRED_PACKAGES.get(name.split()[0], "flax"))
    ]


def measure_step_row(name: str) -> list[str]:
    model = MODELS[name](MODEL_CONFIG)
    report = jaxdrop.acceleration_report(model.apply, *_get_arguments(model))
    steps = {
        "original": _compile_step(model.apply, model),
        "accelerated": _compile_step(jaxdrop.accelerate(model.apply), model),
        "by hand": _compile_manual_port(name, model),
    }
    steps = {label: step for label, step in steps.items() if step}
    times = time_implementations(
        {label: functools.partial(step, *_get_arguments(model)) for label, step in steps.items()}, 4
    )
    original_mib, accelerated_mib = (
        step.memory_analysis().temp_size_in_bytes / 2**20 for step in [*steps.values()][:2]
    )
    accelerated_seconds = times["accelerated"]
    return [
        str(len(report.left)),
        f"{original_mib:.0f} to {accelerated_mib:.0f} ({accelerated_mib / original_mib:.2f})",
        f"{times['original'] * 1e3:.4g} to {accelerated_seconds * 1e3:.4g}",
        f"{times['original'] / accelerated_seconds:.2f}x",
        f"{accelerated_seconds / times['by hand']:.2f}" if "by hand" in times else "",
    ]


def measure_compilation_row(name: str) -> list[str]:
    model = MODELS[name](MODEL_CONFIG._replace(num_layers=24))
    original_seconds, accelerated_seconds = (
        measure_compile_seconds(make_loss_and_grad(apply), *_get_arguments(model))
        for apply in (model.apply, jaxdrop.accelerate(model.apply))
    )
    return [
        f"{original_seconds:.1f}",
        f"{accelerated_seconds:.1f}",
        f"{accelerated_seconds / original_seconds:.2f}",
    ]


def _print_model_table(headers: list[str], measure_row: Callable[[str], list[str]]) -> None:
    print(f"\n| {' | '.join(headers)} |\n|{'---|' * len(headers)}")
    for name in _list_installed_models():
        print(f"| {name} | {' | '.join(measure_row(name))} |", flush=True)


def benchmark_accelerate() -> None:
    """Prints the memory and time of a training step."""
    headers = ["Sites left", "Temporaries, MiB", "Step, ms", "Faster by", "Time over a hand port's"]
    _print_model_table(["Model", *headers], measure_step_row)


def benchmark_accelerate_compilation() -> None:
    """Prints the time to trace and compile a model of 24 layers."""
    _print_model_table(
        ["Compiling 24 layers", "Original, s", "Accelerated, s", "Ratio"], measure_compilation_row
    )
