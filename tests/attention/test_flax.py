"""The attention_fn hooks, against Flax's own attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import jaxdrop
from tests.attention.reference import (
    assert_close_in_norm,
    attend_reference,
    compute_output_and_gradients,
    make_qkv,
)
from tests.helpers import assert_same, get_temp_size_in_bytes, make_cpu_mesh, make_data, make_key

pytestmark = pytest.mark.lenient
SCHEDULE = optax.linear_schedule(0.0, 0.5, 4)


def make_linen_layer(attention_fn=nn.dot_product_attention, **options):
    return nn.MultiHeadAttention(2, attention_fn=attention_fn, **{"dropout_rate": 0.25, **options})


def make_nnx_layer(attention_fn=nnx.dot_product_attention, **options):
    options = {"dropout_rate": 0.25, "decode": False, **options}
    return nnx.MultiHeadAttention(4, 16, attention_fn=attention_fn, rngs=nnx.Rngs(0), **options)


@pytest.mark.parametrize("batch", [(), (3,), (2, 3)])
def test_evaluation_and_sown_weights_match_flax(batch):
    x = make_data((*batch, 20, 16))
    mask = nn.make_causal_mask(x[..., 0])
    call_kwargs = {"mask": mask, "deterministic": True, "sow_weights": True}
    variables = make_linen_layer().init(make_key(), x, deterministic=True)
    assert_close_in_norm(*(
        layer.apply(variables, x, mutable="intermediates", **call_kwargs)
        for layer in (make_linen_layer(jaxdrop.linen.attention_fn), make_linen_layer())
    ))  # fmt: skip
    assert_close_in_norm(*(
        nnx.capture(layer, nnx.Intermediate)(x, **call_kwargs)
        for layer in (make_nnx_layer(jaxdrop.nnx.attention_fn), make_nnx_layer())
    ))  # fmt: skip


ATTENTION_FNS = {
    "linen": (jaxdrop.linen.attention_fn, nn.dot_product_attention),
    "nnx": (jaxdrop.nnx.attention_fn, nnx.dot_product_attention),
}
PADDING_MASK = nn.make_attention_mask(*[np.arange(70) < np.array([[70], [41]])] * 2)


@pytest.mark.parametrize(
    ("library", "sizes", "options"),
    [
        ("linen", {}, {"mask": PADDING_MASK}),
        (
            "linen",
            {},
            {"mask": PADDING_MASK * make_data((2, 70, 1)).round(), "bias": make_data((70, 70))},
        ),
        ("nnx", {"heads": 4, "kv_heads": 2}, {"mask": PADDING_MASK[..., ::-1], "is_causal": True}),
        ("linen", {"dtype": np.complex64}, {"bias": make_data((70, 70))}),
        ("nnx", {"dtype": np.complex64, "kv_heads": 1}, {"dropout_rate": 0.1}),
        ("linen", {}, {"bias": np.arange(70) % 3}),
        ("nnx", {}, {"bias": np.tri(70) > 0}),
        ("linen", {}, {"mask": np.tri(70)[None, None, None]}),
    ],
    ids=[
        "padding",
        "heads",
        "causal",
        "complex",
        "complex_grouped",
        "integer",
        "boolean",
        "extra_axis",
    ],
)
def test_evaluation_matches_flax_on_inputs_that_flax_accepts(library, sizes, options):
    if sizes.get("dtype") == np.complex64 and jax.__version_info__[:2] == (0, 11):
        pytest.skip("jax 0.11 cannot differentiate a complex softmax, so Flax has no gradient.")
    functions = (
        functools.partial(f, deterministic=True, **options) for f in ATTENTION_FNS[library]
    )
    assert_close_in_norm(*(compute_output_and_gradients(f, *make_qkv(**sizes)) for f in functions))


@pytest.mark.parametrize("library", ATTENTION_FNS)
def test_a_fully_masked_row_matches_the_flax_mean_in_training(library):
    q, k, v = make_qkv()

    def compute_mean(function):
        def sample_output(key):
            return function(q, k, v + 1, mask=PADDING_MASK, dropout_rng=key, dropout_rate=0.2)[
                1, 41:
            ]

        return jax.vmap(sample_output)(jax.random.split(make_key(), 64)).mean((0, 1))

    np.testing.assert_allclose(*map(compute_mean, ATTENTION_FNS[library]), atol=0.02)


def test_padding_with_the_minimum_bias_matches_flax():
    bias = np.where(np.arange(70) < 9, np.finfo(np.float32).min, np.float32(0))
    assert_close_in_norm(
        *(function(*make_qkv(), bias, np.tri(70)) for function in ATTENTION_FNS["linen"])
    )


def test_sown_weights_match_the_flax_dtype():
    def get_sown_weights(function):
        layer = make_linen_layer(function, dtype=jnp.bfloat16, force_fp32_for_softmax=True)
        call_kwargs = {"deterministic": True, "sow_weights": True, "mutable": True}
        return layer.init(make_key(), make_data((2, 20, 16)), **call_kwargs)["intermediates"][
            "attention_weights"
        ][0]

    actual, expected = map(get_sown_weights, ATTENTION_FNS["linen"])
    assert actual.dtype == expected.dtype == np.float32
    assert_close_in_norm(actual, expected)


def test_custom_einsums_reject_a_replicated_key():
    einsums = {"qk_attn_weights_einsum": jnp.einsum, "attn_weights_value_einsum": jnp.einsum}
    attend = functools.partial(
        jaxdrop.linen.attention_fn, dropout_rng=make_key(), dropout_rate=0.5, **einsums
    )
    with pytest.raises(ValueError, match="fold_in"):
        jax.shard_map(
            attend, mesh=make_cpu_mesh("Auto"), in_specs=jax.P("a"), out_specs=jax.P("a")
        )(*make_qkv())


def test_nnx_grouped_heads_and_is_causal():
    layers = (
        make_nnx_layer(f, num_kv_heads=2)
        for f in (jaxdrop.nnx.attention_fn, nnx.dot_product_attention)
    )
    assert_close_in_norm(
        *(layer(make_data((3, 20, 16)), deterministic=True, is_causal=True) for layer in layers)
    )


def test_decoding_matches_flax():
    x = make_data((2, 4, 16))
    full_kwargs = {"mask": nn.make_causal_mask(x[..., 0]), "deterministic": True}
    linen = make_linen_layer(jaxdrop.linen.attention_fn, decode=True, deterministic=True)
    variables = linen.init(make_key(), x)
    layer = make_nnx_layer(jaxdrop.nnx.attention_fn, decode=True, deterministic=True)
    layer.init_cache(x.shape)
    expected = (
        make_linen_layer().apply({"params": variables["params"]}, x, **full_kwargs),
        make_nnx_layer()(x, **full_kwargs),
    )
    for t in range(4):
        output, cache = linen.apply(variables, x[:, t : t + 1], mutable="cache")
        variables |= cache
        assert_close_in_norm(
            (output, layer(x[:, t : t + 1])), [full[:, t : t + 1] for full in expected]
        )


@pytest.mark.parametrize("broadcast_dropout", [True, False])
@pytest.mark.parametrize(
    "function",
    [
        jaxdrop.linen.attention_fn,
        jaxdrop.nnx.attention_fn,
        functools.partial(
            jaxdrop.linen.attention_fn,
            qk_attn_weights_einsum=lambda *arguments: 2 * jnp.einsum(*arguments) / 2,
            attn_weights_value_einsum=jnp.einsum,
        ),
        functools.partial(jaxdrop.linen.attention_fn, einsum_dot_general=jax.lax.dot_general),
    ],
    ids=["linen", "nnx", "einsums", "dot_general"],
)
def test_training_equals_the_reference(function, broadcast_dropout):
    bias, mask = make_data((2, 70, 70)), np.tri(70, dtype=np.float32)
    output = function(*make_qkv(), bias, mask, broadcast_dropout, make_key(), 0.3)
    dims = (0, 1) if broadcast_dropout else ()
    assert_close_in_norm(
        output, attend_reference(make_key(), *make_qkv(), 0.3, bias, mask, broadcast_dims=dims)
    )


def test_linen_forwards_its_options():
    x, calls = make_data((2, 20, 16)), []

    def einsum(*arguments):
        calls.append(arguments[0])
        return jnp.einsum(*arguments)

    custom = {
        f"{name}_einsum_cls": lambda: einsum for name in ("qk_attn_weights", "attn_weights_value")
    }
    outputs = [
        make_linen_layer(
            jaxdrop.linen.attention_fn, deterministic=False, **options
        ).init_with_output(make_key(), x)[0]
        for options in ({}, custom, {"broadcast_dropout": False}, {"dtype": jnp.bfloat16})
    ]
    assert len(calls) == 2
    assert_close_in_norm(outputs[1], outputs[0])
    assert not np.allclose(outputs[2], outputs[0], atol=0.01)
    assert outputs[3].dtype == jnp.bfloat16
    arrays = make_qkv(dtype=jnp.bfloat16)
    functions = jaxdrop.linen.attention_fn, nn.dot_product_attention
    assert len({f(*arrays, force_fp32_for_softmax=True).dtype for f in functions}) == 1


def test_schedules():
    x = make_data((2, 20, 16))
    scheduled = make_linen_layer(jaxdrop.linen.AttentionFn(SCHEDULE), dropout_rate=0.9)
    variables = scheduled.init(make_key(), x, deterministic=True)
    call_kwargs = {"mask": np.tri(20), "deterministic": False, "dropout_rng": make_key()}
    expected = make_linen_layer(jaxdrop.linen.attention_fn).apply(variables, x, **call_kwargs)
    assert_same(scheduled.apply(jaxdrop.linen.set_step(variables, 2), x, **call_kwargs), expected)
    partial_fn = functools.partial(jaxdrop.linen.attention_fn, rate=SCHEDULE, step=2)
    assert_same(
        make_linen_layer(partial_fn, dropout_rate=0.9).apply(variables, x, **call_kwargs), expected
    )
    with pytest.raises(ValueError, match="set_step"):
        scheduled.apply(variables, x, **call_kwargs)

    layer = make_nnx_layer(jaxdrop.nnx.AttentionFn(SCHEDULE), dropout_rate=0.9, deterministic=False)
    assert_close_in_norm(layer(x, deterministic=True), make_nnx_layer()(x, deterministic=True))
    jaxdrop.nnx.set_step(layer, 2)
    expected = make_nnx_layer(jaxdrop.nnx.attention_fn, deterministic=False)(x)
    assert_close_in_norm(nnx.jit(lambda layer: layer(x))(layer), expected)


def test_a_schedule_with_dropout_rate_0_raises():
    with pytest.raises(ValueError, match="any dropout_rate above 0"):
        make_nnx_layer(jaxdrop.nnx.AttentionFn(SCHEDULE), dropout_rate=0.0)(make_data((2, 20, 16)))


def test_dense_weights_are_not_materialized():
    layer, x = (
        make_linen_layer(jaxdrop.linen.attention_fn, deterministic=False),
        make_data((1, 16384, 16)),
    )
    variables = layer.init(make_key(), x[:, :4])
    gradient = jax.grad(lambda variables, x: layer.apply(variables, x, rngs=make_key()).sum())
    assert get_temp_size_in_bytes(gradient, variables, x) < 16384**2
