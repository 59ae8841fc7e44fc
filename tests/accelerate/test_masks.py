"""Masks keep their distribution and their equality under a shared key, and are not stored."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.random import bernoulli, fold_in, split, uniform

import jaxdrop
from jaxdrop import accelerate
from tests.accelerate.checks import (
    apply_attention,
    apply_dropout,
    assert_trees_close,
    describe_replaced,
    describe_unreplaced,
    find_unreplaced_rng_calls,
)
from tests.helpers import PRNG_IMPLEMENTATIONS, assert_same, make_data, make_key

pytestmark = [pytest.mark.usefixtures("disable_size_thresholds"), pytest.mark.lenient]

N = 32
IDENTITY = jnp.eye(N)


def assert_independent(masks, keep_probability):
    """Checks the mean of each mask of a stack, and that no two are correlated."""
    masks = np.asarray(masks, float).reshape(len(masks), -1)
    tolerance = 5 / np.sqrt(masks.shape[1])
    assert abs(masks.mean(1) - keep_probability).max() < tolerance / 2
    assert abs(np.corrcoef(masks) - np.eye(len(masks))).max() < tolerance


def sample_attention_mask(key, keep_probability=0.75, batch_shape=()):
    """Returns the mask that attention applied, recovered from its output."""
    # The dependence on `key` makes `vmap` batch the inputs whenever it batches the key.
    zeros = jnp.zeros((*batch_shape, N, 2)) * jax.random.key_data(key)[0]
    return apply_dropout(key, jax.nn.softmax(zeros @ zeros.mT), keep_probability) @ IDENTITY != 0


def sample_bernoulli_mask(key, keep_probability=0.75):
    return bernoulli(key, keep_probability, (N, N))


@pytest.mark.parametrize("sample_mask", [sample_bernoulli_mask, sample_attention_mask])
def test_vmapped_masks_match_unbatched_masks(sample_mask):
    keys = split(make_key(), (2, 3))
    mapped = jax.vmap(jax.vmap(sample_mask), 1, 1)
    assert not find_unreplaced_rng_calls(accelerate(mapped), keys)
    masks = accelerate(mapped)(keys)
    assert_same(masks[1, 2], accelerate(sample_mask)(keys[1, 2]))
    assert_independent(masks.reshape(6, N, N), 0.75)


def test_examples_and_heads_get_independent_masks():
    assert_independent(
        accelerate(sample_attention_mask)(make_key(), 0.6, (2, 3)).reshape(6, -1), 0.6
    )


@pytest.mark.parametrize("sample_mask", [sample_bernoulli_mask, sample_attention_mask])
def test_traced_probability(sample_mask):
    accelerated = jax.jit(accelerate(sample_mask))
    assert [float(accelerated(make_key(), p).mean()) for p in (0.0, 1.0)] == [0, 1]
    assert abs(accelerated(make_key(), 0.3).mean() - 0.3) < 0.06


def test_array_and_out_of_range_probabilities():
    probabilities = jnp.array([-1, 0, 0.2, 0.9, 1, 2, np.nan])
    for fn in (
        lambda p: bernoulli(make_key(), p, (4000, 7)).mean(0),
        jax.vmap(lambda p: bernoulli(make_key(), p, (4000,)).mean()),
    ):
        assert describe_replaced(fn, probabilities) == "mask"
        assert_trees_close(
            accelerate(fn)(probabilities), jnp.array([0, 0, 0.2, 0.9, 1, 1, 0]), 0.03
        )


def test_gradient_of_traced_probability():
    x = make_data((N, 4))
    value, derivative = jax.value_and_grad(
        lambda p: accelerate(apply_attention)(make_key(), x, p).sum()
    )(0.8)
    assert_trees_close(derivative, -value / 0.8)


@pytest.mark.parametrize("key_impl", ["raw", *PRNG_IMPLEMENTATIONS])
def test_all_prng_implementations(key_impl):
    def fn(key):
        key1, key2 = split(key)
        return jnp.stack([sample_bernoulli_mask(key1), sample_attention_mask(key2)])

    input_key = jax.random.PRNGKey(0) if key_impl == "raw" else jax.random.key(0, impl=key_impl)
    assert describe_replaced(fn, input_key) == "mask; attention with dropout"
    assert_independent(jax.jit(accelerate(fn))(input_key), 0.75)


def test_masks_are_independent_of_jaxdrop_masks_with_same_key():
    jaxdrop_masks = (
        jaxdrop.keep_mask(make_key(), (N, N), 0.25),
        jaxdrop.attention_keep_mask(make_key(), (1, N, N), 0.25)[0],
    )
    assert_independent(
        [
            *jaxdrop_masks,
            *(accelerate(f)(make_key()) for f in (sample_bernoulli_mask, sample_attention_mask)),
        ],
        0.75,
    )


def scan_over_keys(sample_mask, keys):
    return lax.scan(lambda _, key: (None, sample_mask(key)), None, keys)[1]


def scan_with_split(sample_mask, key):
    def step(key, _):
        key, subkey = split(key)
        return key, sample_mask(subkey)

    return lax.scan(step, key, length=3)[1]


def scan_with_fold_in(sample_mask, key):
    return scan_over_keys(lambda i: sample_mask(fold_in(key, i)), jnp.arange(4))


@jax.custom_vjp
def mask_cotangent(key, x):
    return x


mask_cotangent.defvjp(
    lambda key, x: (x, key), lambda key, g: (None, g * sample_bernoulli_mask(key))
)


def scan_with_rotating_keys(sample_mask, keys):
    return lax.scan(lambda c, _: ((*c[1:], c[0]), sample_mask(c[0])), tuple(keys), length=3)[1]


def sample_in_adjacent_iterations(sample_mask, key):
    def step(_, i):
        return None, (sample_mask(fold_in(key, i)), uniform(fold_in(key, i + 1), (N, N)) < 0.75)

    current_masks, next_masks = lax.scan(step, None, jnp.arange(2))[1]
    return current_masks[1], next_masks[0]


# Each entry samples the same mask twice.
KEY_REUSE_CASES = {
    "directly": lambda sample_mask, k: (sample_mask(k), sample_bernoulli_mask(k)),
    "in another shape": lambda sample_mask, k: (
        sample_mask(k),
        bernoulli(k, 0.75, (N * N,)).reshape(N, N),
    ),
    "from uniform numbers": lambda sample_mask, k: (sample_mask(k), uniform(k, (N, N)) < 0.75),
    "derived twice": lambda sample_mask, k: (
        sample_mask(fold_in(split(k)[1], 3)),
        sample_bernoulli_mask(fold_in(split(k)[1], 3)),
    ),
    "from one seed": lambda sample_mask, _: (
        sample_mask(make_key(3)),
        uniform(make_key(3), (N, N)) < 0.75,
    ),
    "by a counter": lambda sample_mask, k: (
        sample_mask(fold_in(k, jnp.add(1, 2))),
        sample_bernoulli_mask(fold_in(k, 3)),
    ),
    "through its data": lambda sample_mask, k: (
        sample_mask(k),
        sample_bernoulli_mask(jax.random.key_data(k)),
    ),
    "in a checkpoint": lambda sample_mask, k: (
        jax.checkpoint(sample_mask)(k),
        uniform(k, (N, N)) < 0.75,
    ),
    "in a branch": lambda sample_mask, k: (
        lax.cond(IDENTITY[0, 0] > 0, sample_mask, sample_bernoulli_mask, k),
        sample_bernoulli_mask(k),
    ),
    "in a scan": lambda sample_mask, k: (
        scan_over_keys(sample_mask, split(k, 3))[2],
        sample_bernoulli_mask(split(k, 3)[2]),
    ),
    "in a split chain": lambda sample_mask, k: (
        scan_with_split(sample_mask, k)[0],
        sample_bernoulli_mask(split(k)[1]),
    ),
    "by index": lambda sample_mask, k: (
        scan_with_fold_in(sample_mask, k)[3],
        uniform(fold_in(k, 3), (N, N)) < 0.75,
    ),
    "in a batch": lambda sample_mask, k: (
        jax.vmap(sample_mask)(split(k))[1],
        sample_bernoulli_mask(split(k)[1]),
    ),
    "from a stack": lambda sample_mask, k: (
        sample_mask(jnp.stack([make_key(5), k])[1]),
        sample_bernoulli_mask(k),
    ),
    "by split and by fold_in": lambda sample_mask, k: (
        sample_mask(split(k)[1]),
        sample_bernoulli_mask(fold_in(k, 1)),
    ),
    "by a stride": lambda sample_mask, k: (
        sample_mask(split(k, 4)[:3:2][1]),
        sample_bernoulli_mask(split(k, 4)[:3][2]),
    ),
    "from splits of two shapes": lambda sample_mask, k: (
        sample_mask(split(k, (2, 3))[1][0]),
        sample_bernoulli_mask(split(k, (3, 2))[1][1]),
    ),
    "in a rotating carry": lambda sample_mask, k: (
        scan_with_rotating_keys(sample_mask, split(k, 3))[2],
        sample_bernoulli_mask(split(k, 3)[2]),
    ),
    "in the next iteration": sample_in_adjacent_iterations,
    "late in a split chain": lambda sample_mask, k: (
        scan_with_split(sample_mask, k)[2],
        sample_bernoulli_mask(split(split(split(k)[0])[0])[1]),
    ),
    "by other arithmetic": lambda sample_mask, _: (
        sample_mask(make_key(jnp.add(3, 3))),
        sample_bernoulli_mask(make_key(jnp.square(2) + 2)),
    ),
}


@pytest.mark.parametrize("sample_mask", [sample_bernoulli_mask, sample_attention_mask])
@pytest.mark.parametrize("name", KEY_REUSE_CASES)
def test_samples_with_same_key_stay_equal(name, sample_mask):
    assert_same(
        *jax.jit(accelerate(lambda key: KEY_REUSE_CASES[name](sample_mask, key)))(make_key())
    )


def sample_transposed_attention_mask(key):
    zeros = jnp.zeros((N, 2))
    return apply_dropout(key, jax.nn.softmax(zeros @ zeros.T, 0)).T @ IDENTITY != 0


OTHER_SAMPLERS = {
    "a mask": sample_bernoulli_mask,
    "uniform numbers": lambda k: uniform(k, (N, N)) < 0.75,
    "attention": sample_attention_mask,
    "attention in another layout": lambda k: sample_transposed_attention_mask(k).T,
}


@pytest.mark.parametrize("name", OTHER_SAMPLERS)
def test_two_arguments_with_same_key(name):
    def fn(key1, key2):
        return sample_attention_mask(key1), OTHER_SAMPLERS[name](key2)

    assert_same(*jax.jit(accelerate(fn))(make_key(), make_key()))
    assert_same(*jax.jit(accelerate(lambda keys: fn(*keys)))(jnp.stack([make_key(), make_key()])))
    assert ("attention with" in describe_replaced(fn, make_key(0), make_key(1))) == (
        name == "attention"
    )


def test_mask_matches_mask_sampled_in_custom_vjp():
    def fn(key, x):
        return mask_cotangent(key, x).sum(), sample_bernoulli_mask(key)

    gradient, mask = jax.grad(accelerate(fn), 1, has_aux=True)(make_key(), IDENTITY)
    assert_same(gradient != 0, mask)
    assert "split the key" in describe_unreplaced(fn, make_key(), IDENTITY)


@pytest.mark.parametrize(
    "loop", [lambda f, k: scan_over_keys(f, split(k, 3)), scan_with_split, scan_with_fold_in]
)
def test_distinct_keys_give_independent_masks(loop):
    def sample_masks(key):
        key1, key2, key3 = split(key, 3)
        return jnp.stack(
            [sample_attention_mask(key1), sample_bernoulli_mask(key2), uniform(key3, (N, N)) < 0.75]
        )

    assert (
        describe_replaced(lambda key: loop(sample_masks, key), make_key())
        == "attention with dropout; mask"
    )
    assert_independent(accelerate(loop)(sample_masks, make_key()).reshape(-1, N, N), 0.75)


@pytest.mark.parametrize("returned", ["weights", "mask"])
def test_returned_weights_or_mask_match_output(returned):
    def fn(key, x):
        mask = sample_bernoulli_mask(key)
        weights = jax.nn.softmax(x @ x.T) * mask
        return weights @ IDENTITY, weights if returned == "weights" else mask

    output, returned_array = accelerate(fn)(make_key(), 0.1 * make_data((N, 4)))
    assert_same(output != 0, returned_array != 0)
    assert (
        "must be built" in describe_unreplaced(fn, make_key(), IDENTITY)
        and describe_replaced(fn, make_key(), IDENTITY) == "mask"
    )


DROPOUT_PATTERNS = {
    "where": apply_dropout,
    "select": lambda k, x: lax.select(bernoulli(k, 0.75, x.shape), x / 0.75, jnp.zeros_like(x)),
    "product": lambda k, x: bernoulli(k, 0.75, x.shape) * x / 0.75,
    "multiplier": lambda k, x: x * (bernoulli(k, 0.75, x.shape).astype(x.dtype) / 0.75),
    "complement": lambda k, x: x * (1 - bernoulli(k, 0.25, x.shape)) / 0.75,
    "jitted": lambda k, x: jax.jit(apply_dropout)(k, x) + 0,
    "mapped": lambda k, x: jax.vmap(apply_dropout)(split(k, len(x)), x),
}


@pytest.mark.parametrize("name", DROPOUT_PATTERNS)
def test_backward_pass_rematerializes_mask(name):
    x = jnp.ones((N, N))
    output, vjp_fn = jax.vjp(lambda x: accelerate(DROPOUT_PATTERNS[name])(make_key(), x), x)
    assert_trees_close(vjp_fn(x)[0], output)
    assert abs(output.mean() - 1) < 0.1
    assert max(residual.size for residual in jax.tree.leaves(vjp_fn)) < x.size / 4


@pytest.mark.parametrize(
    ("sample_mask", "reason"),
    [
        (lambda k: bernoulli(k, jnp.bfloat16(0.9), (N,)), "bfloat16"),
        (lambda k: bernoulli(k, 1e-9, (N,), mode="high"), "mode='high'"),
        (lambda k: jax.random.normal(k, (N,)), "no bernoulli mask"),
    ],
)
def test_unsupported_rng_calls_are_not_replaced(sample_mask, reason):
    assert reason in describe_unreplaced(sample_mask, make_key())
    assert_same(accelerate(sample_mask)(make_key()), sample_mask(make_key()))
