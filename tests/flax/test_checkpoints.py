"""State that releases 0.1.0 and 0.2.0 wrote restores whole, and gives the same output."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.flax.checkpoint_models import (
    LinenModel,
    build_nnx_model,
    format_path,
    get_inputs,
    list_model_names,
)
from tests.helpers import assert_close, make_key

pytestmark = pytest.mark.lenient
DIRECTORY = Path(__file__).parent / "checkpoints"
RELEASES = [json.loads((DIRECTORY / f"{name}.json").read_text()) for name in ("0.1.0", "0.2.0")]


def get_records(name):
    assert name in RELEASES[-1]
    return [release[name] for release in RELEASES if name in release]


def restore_tree(template, saved):
    """Returns the saved values, which must match `template` in paths, shapes and dtypes."""

    def restore_leaf(path, expected):
        dtype, values = saved[format_path(path)]
        if dtype.startswith("key"):
            leaf = jax.random.wrap_key_data(np.array(values, np.uint32))
        else:
            leaf = jnp.asarray(np.array(values, dtype))
        assert (leaf.shape, leaf.dtype) == (expected.shape, expected.dtype)
        return leaf

    assert {format_path(path) for path, _ in jax.tree.leaves_with_path(template)} == set(saved)
    return jax.tree.map_with_path(restore_leaf, template)


@pytest.mark.parametrize("name", list_model_names())
def test_nnx_checkpoints_restore(name):
    model = build_nnx_model(name, seed=1)
    model.eval()
    run = nnx.jit(lambda model: model(*get_inputs(name)))
    for record in get_records(f"nnx {name}"):
        nnx.update(model, restore_tree(nnx.state(model), record["state"]))
        assert_close(run(model), np.array(record["output"]), 1e-2)


@pytest.mark.parametrize("name", list_model_names())
def test_linen_checkpoints_restore(name):
    module, inputs = LinenModel(name), get_inputs(name)
    template, run = jax.eval_shape(module.init, make_key(), *inputs), jax.jit(module.apply)
    for record in get_records(f"linen {name}"):
        variables = restore_tree(template, record["state"])
        assert_close(run(variables, *inputs), np.array(record["output"]), 1e-2)
