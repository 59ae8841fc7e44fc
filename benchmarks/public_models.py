"""Unmodified third-party models, each as a pure function of its parameters."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

os.environ.setdefault("KERAS_BACKEND", "jax")

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx
from jax import Array


class ModelConfig(NamedTuple):
    batch_size: int = 2
    sequence_length: int = 1024
    hidden_size: int = 256
    num_heads: int = 4
    num_layers: int = 2
    rate: float = 0.1
    dtype: Any = jnp.float32

    def make_features(self) -> Array:
        shape = self.batch_size, self.sequence_length, self.hidden_size
        return jnp.asarray(np.random.default_rng(0).normal(size=shape), self.dtype)

    def make_tokens(self) -> tuple[Array, Array]:
        """Returns token ids, and a mask that pads the last example."""
        ids = np.random.default_rng(0).integers(
            _VOCABULARY_SIZE, size=(self.batch_size, self.sequence_length)
        )
        mask = np.ones_like(ids)
        mask[-1, -self.sequence_length // 8 :] = 0
        return jnp.asarray(ids), jnp.asarray(mask)


class Model(NamedTuple):
    apply: Callable[[Any, Array, Any], Array]  # (parameters, key, inputs), in training.
    parameters: Any
    inputs: Any


_VOCABULARY_SIZE = 128


def _build_hugging_face_model(model_class: Any, hf_config: Any, config: ModelConfig) -> Model:
    model = model_class(hf_config, dtype=config.dtype, _do_init=False)

    def apply(parameters: Any, key: Array, inputs: Any) -> Array:
        return model(*inputs, params=parameters, dropout_rng=key, train=True).last_hidden_state

    init = jax.jit(lambda key: model.init_weights(key, (1, 1)))
    return Model(apply, init(jax.random.key(0, impl="rbg")), config.make_tokens())


def build_bert(config: ModelConfig) -> Model:
    from transformers import BertConfig, FlaxBertModel

    hf_config = BertConfig(
        *(
            _VOCABULARY_SIZE,
            config.hidden_size,
            config.num_layers,
            config.num_heads,
            4 * config.hidden_size,
        ),
        hidden_dropout_prob=config.rate,
        attention_probs_dropout_prob=config.rate,
        max_position_embeddings=config.sequence_length,
    )
    return _build_hugging_face_model(FlaxBertModel, hf_config, config)


def build_gpt2(config: ModelConfig) -> Model:
    from transformers import FlaxGPT2Model, GPT2Config

    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), config.rate)
    hf_config = GPT2Config(
        _VOCABULARY_SIZE,
        config.sequence_length,
        config.hidden_size,
        config.num_layers,
        config.num_heads,
        **rates,
    )
    return _build_hugging_face_model(FlaxGPT2Model, hf_config, config)


def build_keras_transformer(config: ModelConfig) -> Any:
    """Returns a Keras model of transformer blocks."""
    import keras
    from keras import layers

    policy = {"dtype": "float32" if config.dtype == jnp.float32 else "mixed_bfloat16"}
    x = inputs = keras.Input((config.sequence_length, config.hidden_size))
    for _ in range(config.num_layers):
        y = layers.LayerNormalization(**policy)(x)
        attention = layers.MultiHeadAttention(
            config.num_heads, config.hidden_size // config.num_heads, dropout=config.rate, **policy
        )
        x += layers.Dropout(config.rate, **policy)(attention(y, y, use_causal_mask=True))
        y = layers.Dense(4 * config.hidden_size, "gelu", **policy)(
            layers.LayerNormalization(**policy)(x)
        )
        x += layers.Dropout(config.rate, **policy)(layers.Dense(config.hidden_size, **policy)(y))
    return keras.Model(inputs, x)


def build_keras(config: ModelConfig) -> Model:
    model = build_keras_transformer(config)

    def apply(parameters: Any, key: Array, x: Array) -> Array:
        seeds = jax.random.split(key, max(len(model.non_trainable_variables), 1))
        state = list(jax.random.key_data(seeds))[: len(model.non_trainable_variables)]
        return model.stateless_call(parameters, state, x, training=True)[0]

    return Model(
        apply, [variable.value for variable in model.trainable_variables], config.make_features()
    )


def build_equinox(config: ModelConfig) -> Model:
    import equinox as eqx

    def make_block(key: Array) -> Any:
        keys, hidden_size = jax.random.split(key), config.hidden_size
        return (
            eqx.nn.MultiheadAttention(
                config.num_heads,
                hidden_size,
                dropout_p=config.rate,
                dtype=config.dtype,
                key=keys[0],
            ),
            eqx.nn.MLP(
                hidden_size,
                hidden_size,
                4 * hidden_size,
                1,
                jax.nn.gelu,
                dtype=config.dtype,
                key=keys[1],
            ),
            eqx.nn.Dropout(config.rate),
        )

    blocks = [make_block(key) for key in jax.random.split(jax.random.key(0), config.num_layers)]
    arrays, static = eqx.partition(blocks, eqx.is_array)

    def apply(parameters: Any, key: Array, x: Array) -> Array:
        def apply_to_example(key: Array, x: Array) -> Array:
            for attention, mlp, dropout in eqx.combine(parameters, static):
                key, attention_key, dropout_key, mlp_dropout_key = jax.random.split(key, 4)
                x += dropout(attention(x, x, x, key=attention_key), key=dropout_key)
                x += dropout(jax.vmap(mlp)(x), key=mlp_dropout_key)
            return x

        return jax.vmap(apply_to_example)(jax.random.split(key, len(x)), x)

    return Model(apply, arrays, config.make_features())


def build_haiku(config: ModelConfig) -> Model:
    import haiku as hk

    @hk.transform
    def model(x: Array) -> Array:
        causal_mask = jnp.tri(config.sequence_length, dtype=bool)[None, None]
        for _ in range(config.num_layers):
            init = hk.initializers.VarianceScaling()
            attention = hk.MultiHeadAttention(
                config.num_heads, config.hidden_size // config.num_heads, w_init=init
            )
            x += hk.dropout(hk.next_rng_key(), config.rate, attention(x, x, x, causal_mask))
            x += hk.nets.MLP([4 * config.hidden_size, config.hidden_size])(
                x, config.rate, hk.next_rng_key()
            )
        return x

    x = config.make_features()
    return Model(model.apply, jax.jit(model.init)(jax.random.key(0, impl="rbg"), x), x)


class _LinenBlocks(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, x: Array) -> Array:
        config, dtype = self.config, self.config.dtype
        for _ in range(config.num_layers):
            attention = nn.MultiHeadAttention(
                config.num_heads, dtype, dropout_rate=config.rate, deterministic=False
            )
            x += nn.Dropout(config.rate, deterministic=False)(
                attention(nn.LayerNorm(dtype=dtype)(x))
            )
            y = nn.gelu(nn.Dense(4 * config.hidden_size, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x)))
            x += nn.Dropout(config.rate, deterministic=False)(
                nn.Dense(config.hidden_size, dtype=dtype)(y)
            )
        return x


def build_linen(
    config: ModelConfig, convert: Callable[[Any], Any] = lambda module: module
) -> Model:
    x, module = config.make_features(), convert(_LinenBlocks(config))
    parameters = jax.jit(_LinenBlocks(config).init)(jax.random.key(0, impl="rbg"), x)
    return Model(
        lambda parameters, key, x: module.apply(parameters, x, rngs={"dropout": key}), parameters, x
    )


class NnxBlock(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        options: Any = {"dtype": config.dtype, "rngs": rngs}
        self.attention = nnx.MultiHeadAttention(
            config.num_heads,
            config.hidden_size,
            dropout_rate=config.rate,
            keep_rngs=False,
            **options,
        )
        self.up_projection = nnx.Linear(config.hidden_size, 4 * config.hidden_size, **options)
        self.down_projection = nnx.Linear(4 * config.hidden_size, config.hidden_size, **options)
        self.dropout = nnx.Dropout(config.rate)

    def __call__(self, x: Array, rngs: nnx.Rngs) -> Array:
        y = self.attention(x, deterministic=False, decode=False, rngs=rngs)
        x += self.dropout(y, rngs=rngs)
        return x + self.dropout(self.down_projection(nnx.gelu(self.up_projection(x))), rngs=rngs)


def build_nnx(config: ModelConfig, convert: Callable[[Any], Any] = lambda module: module) -> Model:
    rngs = nnx.Rngs(0)
    graphdef, state = nnx.split(
        convert(nnx.List([NnxBlock(config, rngs) for _ in range(config.num_layers)]))
    )

    def apply(parameters: Any, key: Array, x: Array) -> Array:
        rngs = nnx.Rngs(dropout=key)
        for make_block in nnx.merge(graphdef, parameters):
            x = make_block(x, rngs)
        return x

    return Model(apply, state, config.make_features())


MODELS: dict[str, Callable[..., Model]] = {
    "Hugging Face BERT": build_bert,
    "Hugging Face GPT-2": build_gpt2,
    "Keras": build_keras,
    "Equinox": build_equinox,
    "Haiku": build_haiku,
    "linen": build_linen,
    "nnx": build_nnx,
}
