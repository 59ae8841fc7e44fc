"""Trains a small network on scikit-learn's digits, without dropout and with a scheduled rate."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm.auto import tqdm

import jaxdrop

HIDDEN_SIZE = 256
BATCH_SIZE = 64


class Network(nnx.Module):
    def __init__(self, rate: float | optax.Schedule, rngs: nnx.Rngs) -> None:
        self.linear1 = nnx.Linear(64, HIDDEN_SIZE, rngs=rngs)
        self.linear2 = nnx.Linear(HIDDEN_SIZE, HIDDEN_SIZE, rngs=rngs)
        self.head = nnx.Linear(HIDDEN_SIZE, 10, rngs=rngs)
        self.dropout = jaxdrop.nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = self.dropout(nnx.relu(self.linear1(x)))
        x = self.dropout(nnx.relu(self.linear2(x)))
        return self.head(x)


def compute_loss(model: Network, images: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()


@nnx.jit
def train_step(model: Network, optimizer: nnx.Optimizer, images: Array, labels: Array) -> None:
    jaxdrop.nnx.set_step(model, optimizer.step)
    optimizer.update(model, nnx.grad(compute_loss)(model, images, labels))


def train_and_evaluate(
    rate: float | optax.Schedule, seed: int, num_steps: int, progress_bar: tqdm
) -> tuple[float, float]:
    """Returns the held-out loss and accuracy. The seed sets the split, weights and batches."""
    images, labels = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(
        np.float32(images / 16), labels, test_size=0.5, stratify=labels, random_state=seed
    )
    model = Network(rate, nnx.Rngs(params=seed, dropout=jax.random.key(seed + 1000)))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    for batch_indices in np.random.default_rng(seed).integers(
        len(images), size=(num_steps, BATCH_SIZE)
    ):
        train_step(model, optimizer, images[batch_indices], labels[batch_indices])
        progress_bar.update()
    model.eval()
    accuracy = jnp.mean(model(test_images).argmax(-1) == test_labels)
    return float(compute_loss(model, test_images, test_labels)), float(accuracy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=5)
    num_steps, num_seeds = (arguments := parser.parse_args()).steps, arguments.seeds
    rates = {"no dropout": 0.0, "rate 0 -> 0.5": optax.linear_schedule(0.0, 0.5, num_steps // 4)}
    with tqdm(total=len(rates) * num_seeds * num_steps, unit="step", disable=None) as progress_bar:
        results = {
            name: np.array(
                [
                    train_and_evaluate(rate, seed, num_steps, progress_bar)
                    for seed in range(num_seeds)
                ]
            )
            for name, rate in rates.items()
        }
    print(f"Held-out digits, mean ± standard deviation over {num_seeds} seeds")
    for name, scores in results.items():
        (mean_loss, accuracy), (loss_std, accuracy_std) = scores.mean(0), scores.std(0)
        print(
            f"{name:14} loss {mean_loss:.3f} ± {loss_std:.3f}"
            f"   accuracy {accuracy:.1%} ± {accuracy_std:.1%}"
        )


if __name__ == "__main__":
    main()
