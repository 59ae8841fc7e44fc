"""Edge cases of attention matching keep their values and gradients, whether fused or rejected."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import softmax

import jaxdrop
from tests.accelerate.checks import (
    assert_accelerate_preserves_results,
    assert_trees_close,
    describe_replaced,
    describe_unreplaced,
)
from tests.helpers import make_data

pytestmark = [pytest.mark.usefixtures("disable_size_thresholds"), pytest.mark.lenient]

AXIS_SIZE = 8  # All axes have the same size, so that shapes cannot reveal a wrong axis.
ARRAYS = [make_data((AXIS_SIZE, AXIS_SIZE, AXIS_SIZE), seed=i) for i in range(3)]
CAUSAL_MASK, NOISE = np.tri(AXIS_SIZE, dtype=bool), make_data((AXIS_SIZE, AXIS_SIZE), seed=5)
PADDING_MASK = np.arange(AXIS_SIZE) >= 3  # With CAUSAL_MASK, the first three rows are fully masked.
FLOAT32_MIN = np.finfo(np.float32).min


@jax.custom_jvp
def straight_through_softmax(x):
    return softmax(x)


straight_through_softmax.defjvp(lambda primals, tangents: (softmax(*primals), *tangents))


def compute_softmax(
    x,
    compute_row_sum=lambda e: e.sum(-1, keepdims=True),
    compute_row_max=lambda x: x.max(-1, keepdims=True),
):
    exponentials = jnp.exp(x - compute_row_max(x))
    return exponentials / compute_row_sum(exponentials)


# Each entry is a function from logits to weights, and a substring of the reported reason.
REJECTED_PATTERNS = {
    "over the queries": (lambda x: softmax(x, -2), "not a sum"),
    "over the batch": (lambda x: softmax(x, 0), "not over the keys"),
    "over two axes": (lambda x: softmax(x, (1, 2)), "not over the keys"),
    "transposed weights": (lambda x: softmax(x).mT, "not a sum"),
    "small mask value": (lambda x: softmax(jnp.where(CAUSAL_MASK, x, -3.0)), "puts -3"),
    "mask value scaled down": (
        lambda x: softmax(jnp.where(CAUSAL_MASK, x, -1e9) * 1e-9),
        "puts -1",
    ),
    "mask made positive": (lambda x: softmax(-jnp.where(CAUSAL_MASK, x, -1e9)), "puts 1e+09"),
    "mask from an array": (lambda x: softmax(jnp.where(CAUSAL_MASK, x, NOISE)), "not a known"),
    "cap after mask": (lambda x: softmax(jnp.tanh(jnp.where(CAUSAL_MASK, x, -1e9))), "tanh"),
    "cap after bias": (lambda x: softmax(jnp.tanh(x + NOISE)), "tanh"),
    "mask by product": (lambda x: softmax(x * CAUSAL_MASK), "differs between keys"),
    "mask after softmax": (lambda x: softmax(x) * CAUSAL_MASK, "after the softmax"),
    "another mask after": (
        lambda x: jnp.where(CAUSAL_MASK.T, softmax(jnp.where(CAUSAL_MASK, x, -1e9)), 0),
        "after the softmax",
    ),
    "masks that tie": (
        lambda x: softmax(
            jnp.where(CAUSAL_MASK, x + jnp.where(PADDING_MASK, 0, FLOAT32_MIN), FLOAT32_MIN)
        ),
        "tie",
    ),
    "stop_gradient on logits": (lambda x: softmax(lax.stop_gradient(x)), "stop_gradient"),
    "stop_gradient on weights": (lambda x: lax.stop_gradient(softmax(x)), "stop_gradient"),
    "clipped logits": (lambda x: softmax(jnp.minimum(x, 1)), "min"),
    "squared weights": (lambda x: (w := softmax(x)) * w, "elsewhere"),
    "weights used twice": (lambda x: (w := softmax(x)) / w.max(), "elsewhere"),
    "logits used twice": (lambda x: softmax(x) * x.mean(), "elsewhere"),
    "logits as their own bias": (lambda x: softmax(x + x.mT), "elsewhere"),
    "weighted keys": (lambda x: softmax(x) * NOISE, "differs between keys"),
    "weights filled": (lambda x: jnp.where(CAUSAL_MASK, softmax(x), 0.1), "other than 0"),
    "quantised": (lambda x: softmax(x).astype(jnp.float8_e4m3fn).astype(x.dtype), "type"),
    "unstable with a mask": (
        lambda x: jnp.exp(
            (y := jnp.where(PADDING_MASK[:, None], x, -1e9))
            - jax.nn.logsumexp(y, -1, keepdims=True)
        ),
        "peak",
    ),
    "custom derivative": (straight_through_softmax, ""),
    "stop_gradient on row sum": (
        lambda x: compute_softmax(x, lambda e: lax.stop_gradient(e.sum(-1)[..., None])),
        "",
    ),
    "row sum plus one": (lambda x: compute_softmax(x, lambda e: e.sum(-1, keepdims=True) + 1), ""),
    "row sum on the wrong axis": (lambda x: compute_softmax(x, lambda e: e.sum(-1)[:, None]), ""),
    "partial row sum": (
        lambda x: compute_softmax(x, lambda e: e.sum(-1, keepdims=True, where=CAUSAL_MASK)),
        "",
    ),
    "column max": (
        lambda x: compute_softmax(x, compute_row_max=lambda x: x.max(-2, keepdims=True)),
        "peak",
    ),
    "row max on the wrong axis": (
        lambda x: compute_softmax(x, compute_row_max=lambda x: x.max(-1)[:, None]),
        "peak",
    ),
}


def make_attention(compute_weights):
    return lambda q, k, v: compute_weights(q @ k.mT) @ v


@pytest.mark.parametrize("name", REJECTED_PATTERNS)
def test_non_attention_pattern_is_rejected(name):
    compute_weights, reason = REJECTED_PATTERNS[name]
    assert not describe_replaced(make_attention(compute_weights), *ARRAYS)
    assert reason in describe_unreplaced(make_attention(compute_weights), *ARRAYS)
    assert_accelerate_preserves_results(make_attention(compute_weights), *ARRAYS, tolerance=1e-6)


def compute_unstable_softmax(x):
    exponentials = jnp.exp(x)
    return exponentials / exponentials.sum(-1, keepdims=True)


FUSED_PATTERNS = {
    "small additive mask": lambda x: softmax(x + jnp.where(CAUSAL_MASK, 0, -3.0)),
    "additive mask of -1e4": lambda x: softmax(x + (1.0 - CAUSAL_MASK) * -1e4),
    "two mask values": lambda x: softmax(
        jnp.where(PADDING_MASK, jnp.where(CAUSAL_MASK, x, -1e9), -1e30)
    ),
    "two additive masks": lambda x: softmax(x - 1e9 * ~CAUSAL_MASK - 1e9 * ~PADDING_MASK),
    "padding value below causal value": lambda x: softmax(
        jnp.where(CAUSAL_MASK, x - 1e30 * ~PADDING_MASK, -1e9)
    ),
    "padding value above causal value": lambda x: softmax(
        jnp.where(CAUSAL_MASK, x - 1e9 * ~PADDING_MASK, -1e30)
    ),
    "strictly causal": lambda x: softmax(jnp.where(np.tri(AXIS_SIZE, k=-1, dtype=bool), x, -1e9)),
    "anticausal": lambda x: softmax(jnp.where(CAUSAL_MASK.T, x, -1e9)),
    "causal over examples": lambda x: softmax(jnp.where(CAUSAL_MASK[:, None], x, -1e9)),
    "bias minus logits": lambda x: softmax(NOISE - x),
    "scaled bias": lambda x: softmax((x + NOISE) * 0.3),
    "negative cap": lambda x: softmax(-2 * jnp.tanh(x)),
    "no scale at all": lambda x: softmax(x * 0),
    "factor for each query": lambda x: softmax(x * NOISE[..., None]) / NOISE[..., None],
    "rows set to 0": lambda x: jnp.where(PADDING_MASK[:, None], softmax(x), 0),
    "no max subtraction": compute_unstable_softmax,
    "row max with a gradient": compute_softmax,
    "logsumexp": lambda x: jnp.exp(x - jax.nn.logsumexp(x, -1, keepdims=True)),
    "both transposed": lambda x: softmax(x, -2).mT,
}


@pytest.mark.parametrize("name", FUSED_PATTERNS)
def test_edge_case_is_fused_exactly(name):
    assert describe_replaced(make_attention(FUSED_PATTERNS[name]), *ARRAYS) == "attention"
    assert_accelerate_preserves_results(make_attention(FUSED_PATTERNS[name]), *ARRAYS)


@pytest.mark.parametrize("is_additive", [False, True])
def test_row_of_negative_infinity_stays_nan(is_additive):
    attention_mask = CAUSAL_MASK & PADDING_MASK

    def apply_mask(x):
        if is_additive:
            return x + jnp.where(attention_mask, 0, -np.inf)
        return jnp.where(attention_mask, x, -np.inf)

    fn = make_attention(lambda x: softmax(apply_mask(x)))
    assert describe_replaced(fn, *ARRAYS) == "attention" and np.isnan(fn(*ARRAYS)).any()
    assert_trees_close(jaxdrop.accelerate(fn)(*ARRAYS), fn(*ARRAYS))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("is_additive", [False, True])
def test_half_precision(dtype, is_additive):
    def compute_weights(x):
        attention_mask, dtype_min = CAUSAL_MASK & PADDING_MASK, jnp.finfo(dtype).min
        x = (
            x + jnp.where(attention_mask, 0, dtype_min).astype(dtype)
            if is_additive
            else jnp.where(attention_mask, x, dtype_min)
        )
        return softmax(x.astype(np.float32)).astype(dtype)

    arrays = [(0.7 * x).astype(dtype) for x in ARRAYS]
    assert describe_replaced(make_attention(compute_weights), *arrays) == "attention"
    assert_trees_close(
        jaxdrop.accelerate(make_attention(compute_weights))(*arrays),
        make_attention(compute_weights)(*arrays),
        0.02,
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True}, {"local_window_size": (2, 1)}, {"mask": CAUSAL_MASK & PADDING_MASK}],
)
def test_jax_dot_product_attention_is_fused(options):
    def fn(q, k, v):
        return jax.nn.dot_product_attention(q, k[:, :2], v[:, :2], **options)

    assert describe_replaced(fn, *ARRAYS) == "attention"
    assert_accelerate_preserves_results(fn, *ARRAYS)
