"""Every module that has state, built with arguments that each release accepts.

To record a release's checkpoint, run this file with that release first on the path:

    cd tests/flax
    PYTHONPATH=path/to/release python checkpoint_models.py checkpoints/0.2.0.json
"""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx

import jaxdrop

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(2, 6, 2)
LAYER_OPTIONS = {
    **{name: {} for name in ("Dropout", "AlphaDropout", "GaussianDropout", "GaussianNoise")},
    **{name: {} for name in ("SpatialDropout", "DropPath", "TokenDropout", "ConcreteDropout")},
    "DropBlock": {"block_size": 2},
    "Zoneout": {},
    "WordDropout": {"replacement": 0},
}
WRAPPERS = ("DropConnect", "WeightNoise", "StochasticDepth")


def schedule(step):
    return 0.25


def get_inputs(name):
    return {"Zoneout": (X, -X), "WordDropout": (np.arange(4),)}.get(name, (X,))


def list_model_names():
    names = [name for name in (*LAYER_OPTIONS, *WRAPPERS) if hasattr(jaxdrop.nnx, name)]
    return [*names, "InputDropout", "AttentionFn", "convert", "RNN", "Bidirectional", "rates"]


def build_nnx_model(name, seed):
    rngs, library = nnx.Rngs(seed), jaxdrop.nnx

    def build_rnn(cell_class, rate):
        cell = cell_class(2, 2, rngs=rngs)
        cell = library.DropoutCell(cell, input_rate=rate, zoneout_rate=0.25, rngs=rngs)
        return getattr(library, "RNN", nnx.RNN)(cell)

    if name in LAYER_OPTIONS:
        return getattr(library, name)(schedule, rngs=rngs, **LAYER_OPTIONS[name])
    linear = nnx.Linear(2, 2, rngs=rngs)
    if name in WRAPPERS:
        return getattr(library, name)(linear, schedule, rngs=rngs)
    if name == "InputDropout":
        return library.InputDropout(linear, library.Dropout(schedule, rngs=rngs))
    if name == "AttentionFn":
        options = {"attention_fn": library.AttentionFn(schedule), "decode": False}
        return nnx.MultiHeadAttention(1, 2, dropout_rate=0.1, rngs=rngs, **options)
    if name == "convert":
        return library.convert(nnx.Sequential(linear, nnx.Dropout(0.1, rngs=rngs)))
    if name == "RNN":
        return build_rnn(nnx.OptimizedLSTMCell, schedule)
    if name == "Bidirectional":
        return nnx.Bidirectional(build_rnn(nnx.GRUCell, 0.1), build_rnn(nnx.GRUCell, 0.1))
    rates = (0.1, jnp.array(0.1))
    return nnx.Sequential(*(library.Dropout(rate, rngs=rngs) for rate in rates))


class LinenModel(nn.Module):
    """Creates its layers in a compact method, so that their paths contain their class names."""

    model_name: str

    @nn.compact
    def __call__(self, *inputs):
        name, library, mode = self.model_name, jaxdrop.linen, {"deterministic": True}

        def build_rnn(cell_class, rate):
            cell = cell_class(2, parent=None)
            cell = library.DropoutCell(
                cell, input_rate=rate, zoneout_rate=0.25, parent=None, **mode
            )
            return getattr(library, "RNN", nn.RNN)(
                cell, variable_broadcast=("params", "dropout_step")
            )

        if name in LAYER_OPTIONS:
            return getattr(library, name)(schedule, **mode, **LAYER_OPTIONS[name])(*inputs)
        if name in WRAPPERS:
            return getattr(library, name)(nn.Dense(2), schedule, **mode)(*inputs)
        if name == "InputDropout":
            return library.InputDropout(nn.Dense(2), library.Dropout(schedule, **mode))(*inputs)
        if name == "AttentionFn":
            hook = library.AttentionFn(schedule)
            return nn.MultiHeadAttention(1, dropout_rate=0.1, attention_fn=hook, **mode)(*inputs)
        if name == "convert":
            return library.convert(nn.MultiHeadAttention(1, dropout_rate=0.1, **mode))(*inputs)
        if name == "RNN":
            return build_rnn(nn.OptimizedLSTMCell, schedule)(*inputs)
        if name == "Bidirectional":
            cell = library.DropoutCell(nn.GRUCell(2), state_rate=0.1, **mode)
            forward = getattr(library, "RNN", nn.RNN)(cell)
            return nn.Bidirectional(forward, build_rnn(nn.GRUCell, 0.1))(*inputs)
        return library.Dropout(0.1, **mode)(*inputs)


def format_path(path):
    return jax.tree_util.keystr(path, simple=True, separator="/")


def serialize_tree(tree):
    """Returns `path -> [dtype, values]` for each leaf."""

    def serialize_leaf(leaf):
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return [str(leaf.dtype), np.asarray(jax.random.key_data(leaf) if is_key else leaf).tolist()]

    return {format_path(path): serialize_leaf(x) for path, x in jax.tree.leaves_with_path(tree)}


def record_checkpoints():
    """Returns each model's state, and its output in evaluation."""
    records = {}
    for name in list_model_names():
        model, module, inputs = build_nnx_model(name, 0), LinenModel(name), get_inputs(name)
        jaxdrop.nnx.set_step(model, 7)
        model.eval()
        state = serialize_tree(nnx.state(model))
        records[f"nnx {name}"] = {"state": state, "output": np.asarray(model(*inputs)).tolist()}
        variables = jaxdrop.linen.set_step(module.init(jax.random.key(0), *inputs), 7)
        output = np.asarray(module.apply(variables, *inputs)).tolist()
        records[f"linen {name}"] = {"state": serialize_tree(variables), "output": output}
    return records


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(x)}" for name, x in record_checkpoints().items()]
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
