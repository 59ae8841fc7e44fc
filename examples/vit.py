"""Trains a small vision transformer on scikit-learn's digits, and times each of three methods."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax import Array
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxdrop

HIDDEN_SIZE, NUM_HEADS, NUM_LAYERS, BATCH_SIZE = 48, 4, 3, 40
METHODS = ("no dropout", "drop_path", "stochastic_depth")


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        return nn.MultiHeadAttention(NUM_HEADS)(nn.LayerNorm()(x))


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        return nn.Dense(HIDDEN_SIZE)(nn.gelu(nn.Dense(4 * HIDDEN_SIZE)(nn.LayerNorm()(x))))


class Transformer(nn.Module):
    method: str
    rate: float

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Array:
        patches = nn.Conv(HIDDEN_SIZE, (4, 4), strides=2)(images.reshape(-1, 8, 8, 1))
        x = patches.reshape(-1, 16, HIDDEN_SIZE)
        x += self.param("positions", nn.initializers.normal(0.5), (1, 16, HIDDEN_SIZE))
        for branch in [
            branch_class() for _ in range(NUM_LAYERS) for branch_class in (Attention, Mlp)
        ]:
            if self.method == "stochastic_depth":
                x = jaxdrop.linen.StochasticDepth(branch, self.rate)(x, deterministic=not train)
            elif self.method == "drop_path":
                x += jaxdrop.linen.DropPath(self.rate)(branch(x), deterministic=not train)
            else:
                x += branch(x)
        return nn.Dense(10)(nn.LayerNorm()(x).mean(1))


def make_trainer(model: Transformer, num_steps: int) -> Callable[[int], tuple[float, float]]:
    """Returns a function from a seed to the seconds that training took and the held-out accuracy.

    The seed sets the split, the weights and the batches, which are the same for every method.
    """
    optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 3e-3, num_steps // 10, num_steps))

    @jax.jit
    def init_state(key: Array, images: Array) -> Any:
        params = model.init(key, images, train=False)
        return params, optimizer.init(params)

    @jax.jit
    def train_step(state: Any, key: Array, images: Array, labels: Array) -> Any:
        def compute_loss(params: Any) -> Array:
            logits = model.apply(params, images, train=True, rngs={"dropout": key})
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        params, optimizer_state = state
        updates, optimizer_state = optimizer.update(
            jax.grad(compute_loss)(params), optimizer_state, params
        )
        return optax.apply_updates(params, updates), optimizer_state

    predict = jax.jit(lambda params, images: model.apply(params, images, train=False).argmax(-1))

    def train_and_evaluate(seed: int) -> tuple[float, float]:
        images, labels = load_digits(return_X_y=True)
        images, test_images, labels, test_labels = train_test_split(
            np.float32(images / 16), labels, test_size=0.5, stratify=labels, random_state=seed
        )
        init_key, *keys = jax.random.split(jax.random.key(seed), num_steps + 1)
        batches = np.random.default_rng(seed).integers(len(images), size=(num_steps, BATCH_SIZE))
        state = init_state(init_key, images[:BATCH_SIZE])
        # Compiles the step before the timed loop.
        jax.block_until_ready(train_step(state, init_key, images[:BATCH_SIZE], labels[:BATCH_SIZE]))
        start_time = time.perf_counter()
        for key, batch_indices in zip(keys, batches, strict=True):
            state = train_step(state, key, images[batch_indices], labels[batch_indices])
        jax.block_until_ready(state)
        seconds = time.perf_counter() - start_time
        return seconds, float(jnp.mean(predict(state[0], test_images) == test_labels))

    return train_and_evaluate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rate", type=float, default=0.4)
    arguments = parser.parse_args()
    print(f"Held-out digits, mean ± standard deviation over {arguments.seeds} seeds")
    for method in METHODS:
        train_and_evaluate = make_trainer(Transformer(method, arguments.rate), arguments.steps)
        scores = np.array([train_and_evaluate(seed) for seed in range(arguments.seeds)])
        (seconds, accuracy), (seconds_std, accuracy_std) = scores.mean(0), scores.std(0)
        print(
            f"{method:16} {seconds:5.1f} ± {seconds_std:.1f} s"
            f"   accuracy {accuracy:.1%} ± {accuracy_std:.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
