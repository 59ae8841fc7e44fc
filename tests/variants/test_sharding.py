"""Every variant on meshes and inside shard_map."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import NamedSharding

import jaxdrop
from tests.helpers import (
    assert_close,
    assert_same,
    find_collectives,
    make_cpu_mesh,
    make_data,
    make_key,
    to_double_precision,
)
from tests.variants.cases import SHAPE, parametrize_cases

SPEC = P("a", None, None, "b")


@pytest.fixture(autouse=True)
def use_cpu_device():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@parametrize_cases()
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_mesh_changes_no_value_and_adds_no_collective(case, kind):
    def compute_vjp(k, x, rate):
        output, vjp_fn, noise = jax.vjp(lambda x: case.call(k, x, rate), x, has_aux=True)
        return output, vjp_fn(x)[0], noise

    x = make_data(SHAPE)
    noise = to_double_precision(case.call(make_key(), x, 0.3)[1])
    expected = (
        case.train(to_double_precision(x), noise, 0.3),
        case.compute_slope(noise, 0.3) * to_double_precision(x),
        noise,
    )
    sharding = NamedSharding(make_cpu_mesh(kind), SPEC)
    with jax.set_mesh(sharding.mesh):
        arguments = make_key(), jax.device_put(x, sharding), 0.3
        compiled = jax.jit(compute_vjp).lower(*arguments).compile()
        results = compiled(*arguments)
    assert_close(results, expected)
    assert all(result.sharding.is_equivalent_to(sharding, x.ndim) for result in results[:2])
    assert_sharded_like_the_data(results[2])
    assert not find_collectives(compiled)


def assert_sharded_like_the_data(noise):
    spec = P(*(axes if size > 1 else None for axes, size in zip(SPEC, noise.shape, strict=True)))
    assert noise.sharding.is_equivalent_to(NamedSharding(make_cpu_mesh("Auto"), spec), noise.ndim)


@parametrize_cases(lambda case: case.noise_shape == SHAPE)
def test_the_mask_of_evaluation_is_sharded_like_the_data(case):
    x = jax.device_put(make_data(SHAPE), NamedSharding(make_cpu_mesh("Auto"), SPEC))
    compiled = jax.jit(lambda x: case.call(None, x, 0.3, deterministic=True)[1]).lower(x).compile()
    assert_sharded_like_the_data(compiled(x))
    assert not find_collectives(compiled)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_spatial_and_token_axes_may_be_sharded(kind):
    def compute_results(x):
        blocks = jaxdrop.drop_block(make_key(), x, 0.3, block_size=3)
        tokens = jaxdrop.token_dropout(make_key(), x, 0.5)
        return (
            blocks,
            tokens,
            jax.grad(lambda x: jaxdrop.token_dropout(make_key(), x, 0.5)[0].sum())(x),
        )

    x = make_data((4, 8, 6, 2))
    expected = jax.jit(compute_results)(x)
    with jax.set_mesh(make_cpu_mesh(kind)):
        actual = jax.jit(compute_results)(jax.device_put(x, P("a", "b")))
    assert_same(actual, expected)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("context", [jax.set_mesh, contextlib.nullcontext])
def test_eager_calls_preserve_values_and_sharding(kind, context):
    sharding = NamedSharding(make_cpu_mesh(kind), SPEC)
    x = jax.device_put(make_data(SHAPE), sharding)
    with context(sharding.mesh):
        result = jaxdrop.dropout(make_key(), x, 0.3, broadcast_dims=0)
        evaluated = jaxdrop.dropout(None, x, 0.3, broadcast_dims=0, deterministic=True)
        applied = jaxdrop.apply_mask(x, result.mask, 0.3)
    assert_same(result, jaxdrop.dropout(make_key(), make_data(SHAPE), 0.3, broadcast_dims=0))
    assert_same(applied, result.output)
    assert result.output.sharding.is_equivalent_to(sharding, x.ndim)
    assert_sharded_like_the_data(result.mask)
    assert jax.typeof(evaluated.mask) == jax.typeof(result.mask)


def test_keep_mask_takes_a_sharding():
    with jax.set_mesh(make_cpu_mesh("Explicit")):
        mask = jaxdrop.keep_mask(make_key(), SHAPE, 0.3, out_sharding=SPEC)
    assert mask.sharding.spec == SPEC
    assert_same(mask, jaxdrop.keep_mask(make_key(), SHAPE, 0.3))


def map_over_shards(function, in_spec=P("a")):  # noqa: B008
    return jax.jit(
        jax.shard_map(
            function, mesh=make_cpu_mesh("Auto"), in_specs=(P(), in_spec), out_specs=P("a")
        )
    )


@parametrize_cases()
def test_shard_map_rejects_a_replicated_key(case):
    x = make_data((8, *SHAPE[1:]))
    with pytest.raises(ValueError, match=r"fold_in\(key, jax.lax.axis_index\('a'\)\).*pcast"):
        map_over_shards(lambda k, x: case.call(k, x, 0.3)[0])(make_key(), x)
    evaluated = map_over_shards(lambda k, x: case.call(k, x, 0.3, deterministic=True)[0])(
        make_key(), x
    )
    assert_close(evaluated, case.call(None, x, 0.3, deterministic=True)[0])


@parametrize_cases()
@pytest.mark.parametrize("in_spec", [P("a"), P()], ids=["sharded", "replicated"])
def test_shard_map_with_per_shard_keys_matches_the_reference(case, in_spec):
    def shard(k, x):
        index = lax.axis_index("a")
        return case.call(jax.random.fold_in(k, index), x, 0.1 + 0.2 * index.astype(float))[0]

    is_sharded = in_spec == P("a")
    x = make_data((8, *SHAPE[1:]) if is_sharded else SHAPE)
    shards = jnp.split(x, 2) if is_sharded else (x, x)
    keys = [jax.random.fold_in(make_key(), i) for i in range(2)]
    losses, gradients = zip(
        *map(case.compute_loss_and_gradient, keys, shards, (0.1, 0.3)), strict=True
    )
    expected = sum(losses), np.concatenate(gradients) if is_sharded else sum(gradients)
    mapped = map_over_shards(shard, in_spec)
    results = jax.jit(jax.value_and_grad(lambda x, k: jnp.sin(mapped(k, x)).sum()))(x, make_key())
    assert_close(results, expected, 1e-4)


def test_shard_map_rejects_a_replicated_mask():
    def run(key_for_shard, rate=0.5):
        def shard(k, x):
            return jaxdrop.apply_mask(x, jaxdrop.keep_mask(key_for_shard(k), x.shape, rate), rate)

        return map_over_shards(shard)(make_key(), jnp.ones(100))

    with pytest.raises(ValueError, match=r"mask does not.*fold_in.*pcast\(mask, 'a'"):
        run(lambda k: k)
    halves = [
        jaxdrop.dropout(jax.random.fold_in(make_key(), i), jnp.ones(50), 0.5)[0] for i in (0, 1)
    ]
    assert_same(run(lambda k: jax.random.fold_in(k, lax.axis_index("a"))), np.concatenate(halves))
    assert_same(run(lambda k: k, 0.0), np.ones(100))


def test_shard_map_accepts_a_replicated_key_if_nothing_is_drawn():
    def shard(k, x):
        mask = jaxdrop.dropout(k, x, 0.5, deterministic=True).mask
        return jaxdrop.apply_mask(x, mask, 0.5) + jaxdrop.dropout(None, x, 1.0).output

    output, gradient = jax.value_and_grad(lambda x: map_over_shards(shard)(make_key(), x).sum())(
        jnp.ones(4)
    )
    assert_same((output, gradient), (8, np.full(4, 2)))


def test_shard_map_shares_a_mask_after_pcast():
    def apply_shared_mask(k, x):
        return jaxdrop.dropout(lax.pcast(k, "a", to="varying"), x, 0.5).output

    output = map_over_shards(apply_shared_mask)(make_key(), jnp.ones(100))
    assert_same(output, np.tile(jaxdrop.dropout(make_key(), jnp.ones(50), 0.5).output, 2))
