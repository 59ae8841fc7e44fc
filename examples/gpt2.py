"""Fine-tunes Hugging Face's Flax GPT-2, unmodified, before and after `jaxdrop.accelerate`.

pip install -e ".[gpt2]"
python examples/gpt2.py book.txt
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm.auto import tqdm
from transformers import AutoTokenizer, FlaxGPT2LMHeadModel

import jaxdrop

OPTIMIZER = optax.adamw(5e-5)


def compute_loss(model: Any, params: Any, key: Array, tokens: Array) -> Array:
    logits = model(tokens[:, :-1], params=params, dropout_rng=key, train=True).logits
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def compile_step(loss_fn: Callable[..., Array], params: Any, tokens: np.ndarray) -> Any:
    def train_step(
        params: Any, optimizer_state: Any, key: Array, tokens: Array
    ) -> tuple[Any, Any, Array]:
        loss, gradient = jax.value_and_grad(loss_fn)(params, key, tokens)
        updates, optimizer_state = OPTIMIZER.update(gradient, optimizer_state, params)
        return optax.apply_updates(params, updates), optimizer_state, loss

    arguments = params, jax.eval_shape(OPTIMIZER.init, params), jax.random.key(0), tokens
    return jax.jit(train_step, donate_argnums=(0, 1)).lower(*arguments).compile()


def fine_tune(
    train_step: Any, params: Any, batches: np.ndarray, seed: int
) -> tuple[list[float], float]:
    """Trains a copy of the parameters, and returns the losses and the seconds per step."""
    params, optimizer_state = jax.tree.map(jnp.copy, params), OPTIMIZER.init(params)
    keys = jax.random.split(jax.random.key(seed), len(batches))
    losses, seconds = [], []
    for key, batch in zip(keys, tqdm(batches, leave=False, disable=None), strict=True):
        start = time.perf_counter()
        params, optimizer_state, loss = train_step(params, optimizer_state, key, batch)
        losses.append(float(loss))
        seconds.append(time.perf_counter() - start)
    return losses, float(np.median(seconds))


def compare_fine_tuning(
    model: Any, tokens: np.ndarray, steps: int, batch: int, length: int, seeds: int
) -> None:
    """Prints the loss curve, step time and memory, without and with `jaxdrop.accelerate`."""
    if len(tokens) <= length or length > model.config.n_positions:
        raise SystemExit(
            f"--length {length} must be below the text's {len(tokens)} tokens, "
            f"and at most the model's {model.config.n_positions} positions."
        )
    start_indices = np.random.default_rng(0).integers(len(tokens) - length, size=(steps, batch, 1))
    batches = tokens[start_indices + np.arange(length + 1)].astype(np.int32)

    original = functools.partial(compute_loss, model)
    accelerated = jaxdrop.accelerate(original)  # The only change to the training code.

    print(jaxdrop.acceleration_report(original, model.params, jax.random.key(0), batches[0]))
    print(f"Training loss in each quarter of the run, mean ± deviation over {seeds} dropout seeds")
    for name, loss_fn in {"original": original, "accelerated": accelerated}.items():
        train_step = compile_step(loss_fn, model.params, batches[0])
        runs = [fine_tune(train_step, model.params, batches, seed) for seed in range(seeds)]
        losses, seconds = map(np.array, zip(*runs, strict=True))
        quarters = (quarter.mean(1) for quarter in np.array_split(losses, 4, axis=1))
        curve = "  ".join(
            f"{quarter.mean():.3f} ± {quarter.std(ddof=1):.3f}" for quarter in quarters
        )
        temp_size_mib = train_step.memory_analysis().temp_size_in_bytes / 2**20
        print(f"{name:12} {curve}  {np.median(seconds):.2f} s a step  {temp_size_mib:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    for option, default in {"steps": 20, "batch": 1, "length": 1024, "seeds": 3}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    options = vars(parser.parse_args())
    name, text = options.pop("model"), options.pop("text").read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"]
    compare_fine_tuning(FlaxGPT2LMHeadModel.from_pretrained(name), np.array(tokens), **options)


if __name__ == "__main__":
    main()
