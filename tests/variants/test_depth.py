"""`stochastic_depth`, against the masked formula on the whole batch."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jaxdrop
from jaxdrop._variants.depth.mask import compute_max_kept
from tests import reference
from tests.helpers import (
    assert_close,
    assert_same,
    find_collectives,
    get_temp_size_in_bytes,
    make_cpu_mesh,
    make_data,
    make_key,
    record_compilations,
)
from tests.variants.cases import also_optimized

W = make_data((2, 4, 4), seed=1) / 2
static_and_traced = pytest.mark.parametrize("traced", [False, True], ids=["static", "traced"])


def apply_mlp(w, x):
    return jnp.tanh(x @ w[0]) @ w[1]


def run_depth(k, w, x, rate, **options):
    return jaxdrop.stochastic_depth(k, functools.partial(apply_mlp, w), x, rate, **options)


def compute_reference(mask, w, x, rate):
    return x + jnp.where(mask, apply_mlp(w, x) / (1 - rate if rate < 1 else 1), 0)


def compute_output_and_gradients(function, w, x):
    output, vjp_fn = jax.vjp(function, w, x)
    return output, vjp_fn(jnp.cos(x))


@jax.jit
def compute_expected_vjp(mask, w, x, scale):
    return compute_output_and_gradients(
        lambda w, x: x + jnp.where(mask, apply_mlp(w, x) * scale, 0), w, x
    )


def jit_with_rate(function, traced):
    """Returns `function(rate, ...)` under jit, with the rate traced or static."""
    return jax.jit(function, static_argnums=() if traced else 0)


def draw_masks(size, rate, count):
    keys = jax.random.split(make_key(), count)
    draw = jax.vmap(lambda k: jaxdrop.stochastic_depth(k, jnp.sin, jnp.ones(size), rate).mask)
    return np.asarray(jax.jit(draw)(keys))


@also_optimized
def test_mask_matches_the_released_values():
    mask = jaxdrop.stochastic_depth(make_key(7), jnp.sin, jnp.ones(27), 0.4).mask
    assert "".join(str(int(kept)) for kept in mask) == "110001110010111111111000011"
    for seed, size, rate in [(0, 1, 0.5), (1, 5, 0.3), (2, 64, 0.1), (3, 203, 0.75)]:
        mask = jaxdrop.stochastic_depth(make_key(seed), jnp.sin, jnp.ones(size), rate).mask
        assert_same(mask, reference.draw_reference_depth_mask(make_key(seed), size, rate))


@pytest.mark.parametrize(("size", "rate"), [(1, 0.3), (3, 0.5), (9, 0.02), (20, 0.37), (32, 0.9)])
def test_keep_probability_matches_the_rate_and_the_count_is_rounded(size, rate):
    count = 40_000
    kept = draw_masks(size, rate, count)
    assert np.abs(kept.mean(0) - (1 - rate)).max() < 4.5 * np.sqrt(rate * (1 - rate) / count)
    assert set(kept.sum(1)) == {np.floor(size * (1 - rate)), np.ceil(size * (1 - rate))}


def test_mask_correlation_matches_sampling_without_replacement():
    kept = draw_masks(16, 0.5, 40_000)
    expected = np.kron(np.eye(2), np.full((8, 8), -1 / 7)) + np.eye(16) * 8 / 7
    assert np.abs(np.corrcoef(kept.T) - expected).max() < 0.025


@pytest.mark.parametrize("rate", [0.1, 0.45, 0.8, 0.97])
def test_kept_count_per_shard_is_within_the_upper_bound(rate):
    kept = draw_masks(60, rate, 4000)
    for shard_count in (1, 2, 3, 4, 5, 6, 10, 12, 20, 30, 60):
        assert kept.reshape(4000, shard_count, -1).sum(-1).max() <= compute_max_kept(
            60, shard_count, rate
        )


@static_and_traced
@pytest.mark.parametrize(("shape", "axis"), [((11, 4), 0), ((2, 3, 4), -2), ((5, 4), None)])
def test_output_and_gradients_match_the_reference(shape, axis, traced):
    def run(rate, k):
        call = functools.partial(run_depth, k, rate=rate, batch_axis=axis)
        return compute_output_and_gradients(lambda w, x: call(w, x).output, W, x), call(W, x).mask

    x, run = make_data(shape), jit_with_rate(run, traced)
    for rate in [0.0, 0.099999, 0.1, 0.25, 0.5, 0.7, 0.95, 1.0] if traced else [0.5, 0.95, 1.0]:
        for seed in range(4):
            results, mask = run(rate, make_key(seed))
            assert_same(
                mask.ravel(), reference.draw_reference_depth_mask(make_key(seed), mask.size, rate)
            )
            expected = compute_expected_vjp(mask, W, x, 1 / (1 - rate) if rate < 1 else 0.0)
            assert_close(results, expected, 5e-5)


@static_and_traced
@pytest.mark.parametrize(("axis", "size", "slack"), [(0, 100, 1), (None, 3, 0), (0, 1, 0)])
def test_dropped_examples_are_not_run(axis, size, slack, traced):
    def branch(x):
        jax.debug.callback(lambda x: batch_sizes.append(len(x)), x)
        return x

    def run(rate, k):
        return jaxdrop.stochastic_depth(k, branch, jnp.ones(size), rate, batch_axis=axis).mask

    run = jit_with_rate(run, traced)
    for rate, seed in [(0.2, 0), (0.375, 1), (0.9, 2), (0.9, 3), (1.0, 4)]:
        batch_sizes = []
        kept = np.broadcast_to(run(rate, make_key(seed)), size).sum()
        jax.effects_barrier()
        assert len(batch_sizes) <= 1 and kept <= sum(batch_sizes) <= kept + slack * (
            10 if traced else 1
        )


@pytest.mark.parametrize(("size", "width", "sizes"), [(2, 8, {1, 2}), (2, 64, {2}), (5, 128, None)])
def test_small_batch_with_large_weights_runs_without_a_switch(size, width, sizes):
    def branch(x):
        batch_sizes.add(len(x))
        return x @ w

    batch_sizes, w, x = set(), make_data((width, width)), make_data((size, width))
    output, mask = jax.jit(lambda rate: jaxdrop.stochastic_depth(make_key(), branch, x, rate))(0.5)
    assert batch_sizes == (sizes or {1, 2, 3, 4, 5})
    assert_close(output, x + jnp.where(mask, 2 * x @ w, 0), 1e-4)


@pytest.mark.lenient
@static_and_traced
@pytest.mark.parametrize("size", [2, 4])
def test_feature_vector_of_batch_length_is_rejected_in_batched(size, traced):
    def run(branch, rate):
        return jaxdrop.stochastic_depth(make_key(), branch, x, rate, batched=vector)

    x, vector, rate = make_data((size, size)), make_data((size,), seed=1), 1 - 1 / size
    with pytest.raises(ValueError, match="no array without such rows"):
        jit_with_rate(functools.partial(run, jnp.multiply), traced)(rate)
    output, mask = jit_with_rate(functools.partial(run, lambda x, v: x * v[:, None]), traced)(rate)
    assert_close(output, x + size * mask * x * vector[:, None], 1e-5)


@static_and_traced
def test_batched_arrays_are_gathered_with_their_examples(traced):
    def branch(x, attention_mask, extra, none, ids):
        assert none is None
        attended = jaxdrop.attention(None, x, x, x, 0.0, mask=attention_mask)
        scaled = getattr(attended, "output", attended) * extra["scale"] + extra["shared"]
        return scaled + ids.astype(x.dtype)[:, None, None, None]

    def compute_loss(rate, scale):
        batched = attention_mask, {"scale": scale, "shared": x[:1]}, None, [5, 4, 3, 2]
        output, mask = jaxdrop.stochastic_depth(make_key(), branch, x, rate, batched=batched)
        return jnp.sum(output**2), mask

    def compute_expected(scale):
        y = branch(
            x, attention_mask, {"scale": scale, "shared": x[:1]}, None, jnp.array([5, 4, 3, 2])
        )
        return jnp.sum((x + jnp.where(mask, 2 * y, 0)) ** 2)

    x, scale = make_data((4, 3, 1, 2)), make_data((4, 1, 1, 2), seed=1)
    attention_mask = np.asarray(make_data((4, 1, 3, 3), seed=2) > -0.5)
    run = jit_with_rate(jax.value_and_grad(compute_loss, 1, has_aux=True), traced)
    (value, mask), gradient = run(0.5, scale)
    assert_close((value, gradient), jax.jit(jax.value_and_grad(compute_expected))(scale), 1e-5)


@static_and_traced
def test_dropout_in_the_branch_differs_by_example_and_agrees_between_passes(traced):
    def run(rate, x):
        def branch(x):
            return jaxdrop.dropout(make_key(1), x, 0.5).output

        output, vjp_fn = jax.vjp(
            lambda x: jaxdrop.stochastic_depth(make_key(), branch, x, rate)[0], x
        )
        return output, vjp_fn(x)[0]

    output, gradient = jit_with_rate(run, traced)(0.5, jnp.ones((6, 64)))
    assert_same(gradient, output)
    assert len(np.unique(output, axis=0)) == 3 + 1


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_scanned_layers_with_a_depth_schedule_match_the_reference(wrap):
    rates = jaxdrop.schedules.by_depth(jaxdrop.schedules.early(0.8, 10), 3)
    keys, ws, x = jax.random.split(make_key(), 3), make_data((3, 2, 4, 4)) / 2, make_data((4, 4))

    def run_stack(step, ws, x):
        def layer(x, inputs):
            return run_depth(inputs[0], inputs[1], x, rates(inputs[2]), step=step).output, None

        return lax.scan(wrap(layer), x, (keys, ws, jnp.arange(3)))[0]

    def compute_expected(step, ws, x):
        for i in range(3):
            rate = float(rates(i)(step))
            x = compute_reference(
                reference.draw_reference_depth_mask(keys[i], 4, rate)[:, None], ws[i], x, rate
            )
        return x

    run = jax.jit(
        lambda step: compute_output_and_gradients(functools.partial(run_stack, step), ws, x)
    )
    assert_close(
        run(0), compute_output_and_gradients(functools.partial(compute_expected, 0), ws, x), 1e-4
    )
    with record_compilations() as compiled:
        results = run(5)
    assert not compiled
    assert_close(
        results, compute_output_and_gradients(functools.partial(compute_expected, 5), ws, x), 1e-4
    )


@pytest.mark.parametrize("policy", [None, jax.checkpoint_policies.dots_saveable])
@pytest.mark.slow
def test_traced_rate_needs_the_memory_of_one_switch_branch(policy):
    def measure_memory(drop):
        def compute_loss(ws, x, rate):
            def layer(x, w):
                return drop(w, x, rate), None

            step = jax.checkpoint(layer, policy=policy) if policy else layer
            return lax.scan(step, x, ws)[0].sum()

        return get_temp_size_in_bytes(
            jax.grad(compute_loss), jnp.ones((8, 2, 16, 16)), jnp.ones((5, 64, 16)), 0.4
        )

    actual = measure_memory(lambda w, x, rate: run_depth(make_key(), w, x, rate).output)
    assert actual < 1.2 * measure_memory(
        lambda w, x, r: x + jaxdrop.drop_path(make_key(), apply_mlp(w, x), r).output
    )


def test_checkpoint_in_the_branch_reduces_the_residuals():
    def wide_mlp(w, x):
        return jaxdrop.dropout(make_key(1), jnp.tanh(x @ w), 0.5).output @ w.T

    def run(branch, w, rate):
        branch = functools.partial(branch, w)
        return jaxdrop.stochastic_depth(
            make_key(), branch, make_data((2, 500, 2)), rate
        ).output.sum()

    def count_residuals(branch):
        shapes = jax.eval_shape(lambda r: jax.vjp(lambda w: run(branch, w, r), w)[1], 0.5)
        return sum(leaf.size for leaf in jax.tree.leaves(shapes))

    w = make_data((2, 64)) / 8
    assert count_residuals(jax.checkpoint(wide_mlp)) < count_residuals(wide_mlp) / 4
    gradient = jax.jit(jax.grad(run, 1), static_argnums=0)
    assert_close(gradient(jax.checkpoint(wide_mlp), w, 0.5), gradient(wide_mlp, w, 0.5), 1e-3)


@pytest.mark.parametrize("axis", [0, None])
def test_vmap_forward_mode_and_second_derivatives(axis):
    def compute_loss(k, rate, x):
        return jnp.sum(run_depth(k, W, x, rate, batch_axis=axis).output ** 2)

    def make_expected_loss(k, rate):
        mask = reference.draw_reference_depth_mask(k, 1 if axis is None else 2, rate)[:, None]
        return lambda x: jnp.sum(compute_reference(mask, W, x, rate) ** 2)

    x, keys, rates = make_data((2, 4)), jax.random.split(make_key(), 3), [0.25, 0.5, 0.75]
    mapped = jax.jit(jax.vmap(jax.grad(compute_loss, 2), (0, 0, None)))(keys, jnp.array(rates), x)
    expected = [jax.grad(make_expected_loss(*pair))(x) for pair in zip(keys, rates, strict=True)]
    assert_close(mapped, jnp.stack(expected), 1e-5)
    hessian = jax.jit(jax.hessian(compute_loss, 2))(keys[0], 0.5, x)
    assert_close(hessian, jax.jit(jax.hessian(make_expected_loss(keys[0], 0.5)))(x), 1e-4)
    with jaxdrop.forward_mode():
        assert_close(jax.jit(jax.jacfwd(compute_loss, 2))(keys[1], 0.5, x), expected[1], 1e-5)


@pytest.mark.parametrize(
    ("rescale", "in_training", "in_evaluation"),
    [("train", 4, 1), ("eval", 1, 0.25), ("none", 1, 1)],
)
def test_rescaling_and_evaluation(rescale, in_training, in_evaluation):
    def run(flag, k=None):
        return run_depth(k, W, x, 0.75, rescale=rescale, deterministic=flag)

    x = make_data((4, 4))
    mask = reference.draw_reference_depth_mask(make_key(), 4, 0.75)[:, None]
    trained = x + jnp.where(mask, in_training * apply_mlp(W, x), 0), mask
    evaluated = x + in_evaluation * apply_mlp(W, x), np.ones((4, 1), bool)
    traced = jax.jit(run)
    assert_close([run(False, make_key()), traced(False, make_key())], [trained] * 2)
    assert_close([run(True), traced(True, make_key())], [evaluated] * 2)
    assert "random" not in str(jax.make_jaxpr(lambda: run(True, make_key()))().eqns[1:])


@pytest.mark.parametrize("axis", [0, None])
@pytest.mark.parametrize("rate", [0.0, 1.0])
def test_static_rate_of_0_or_1_needs_no_key_with_a_traced_flag(rate, axis):
    x = make_data((2, 4))
    run = jax.jit(lambda flag: run_depth(None, W, x, rate, deterministic=flag, batch_axis=axis))
    assert run(True).mask.all() and (run(False).mask == (rate == 0)).all()
    assert_close(
        [run(True).output, run(False).output],
        [x + apply_mlp(W, x), x + (1 - rate) * apply_mlp(W, x)],
    )


def test_per_example_keys_work_under_checkpoint():
    @jax.checkpoint
    def branch(w, x, keys):
        return x @ w * jax.vmap(lambda k: jax.random.normal(k, (4,)))(keys)

    def compute_loss(w, rate):
        bound = functools.partial(branch, w)
        return jaxdrop.stochastic_depth(make_key(), bound, x, rate, batched=keys).output.sum()

    x, keys = make_data((2, 4)), jax.random.split(make_key(1), 2)
    mask = reference.draw_reference_depth_mask(make_key(), 2, 0.5)[:, None]
    expected = jax.grad(lambda w: jnp.where(mask, 2 * branch(w, x, keys), 0).sum())(W[0])
    assert_close(jax.jit(jax.grad(compute_loss))(W[0], 0.5), expected, 1e-5)


def test_branch_receives_the_same_rows_eagerly_and_under_transforms():
    def run(x):
        return jaxdrop.stochastic_depth(make_key(), lambda x: x - x.mean(), x, 0.2).output

    x = make_data((16, 2))
    assert_close([jax.jit(run)(x), jax.vjp(run, x)[0]], [run(x)] * 2, 1e-5)


@pytest.mark.parametrize("axis", [0, None])
def test_an_invalid_traced_rate_gives_nan(axis):
    run = jax.jit(
        lambda rate: run_depth(make_key(), W, make_data((2, 4)), rate, batch_axis=axis).output
    )
    assert all(jnp.isnan(run(rate)).all() for rate in (-0.1, 1.5, np.nan))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.complex64])
def test_the_output_has_the_dtype_of_x(dtype):
    x = make_data((4, 3), dtype)
    output, mask = jaxdrop.stochastic_depth(make_key(), lambda x: jnp.ones(x.shape), x, 0.5)
    assert output.dtype == dtype
    assert_close(output, np.asarray(x).astype(complex) + 2 * np.asarray(mask), 0.01)


def test_nan_from_the_branch_does_not_reach_dropped_examples():
    x = make_data((7, 4))
    output, mask = jaxdrop.stochastic_depth(make_key(), lambda x: x * jnp.nan, x, 0.5)
    assert_same(output[~mask[:, 0]], x[~mask[:, 0]])


def test_empty_batch_and_list_inputs_are_accepted():
    assert run_depth(make_key(), W, jnp.ones((0, 4)), 0.5).output.shape == (0, 4)
    assert sorted(jaxdrop.stochastic_depth(make_key(), jnp.abs, [1.0, 1.0], 0.5).output) == [1, 3]


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"branch": jnp.ones(4)}, TypeError, "branch must be a function"),
        ({"branch": lambda x: (x, x)}, ValueError, "one array like its input"),
        ({"branch": lambda x: x[:, :1]}, ValueError, "one array like its input"),
        ({"branch": lambda x: x + jnp.ones((4, 3))}, TypeError, "through `batched`"),
        ({"batched": [jnp.ones(3)]}, ValueError, "there are 4 examples"),
        ({"batched": [2.0]}, ValueError, "closure"),
        ({"key": None}, TypeError, "training needs one"),
        ({"batch_axis": 2}, ValueError, "out of range"),
        ({"rate": 40}, ValueError, "rate must be in"),
    ],
)
def test_invalid_arguments_raise(overrides, error, message):
    arguments = {"key": make_key(), "branch": jnp.sin, "x": jnp.ones((4, 3)), "rate": 0.5}
    with pytest.raises(error, match=message):
        jaxdrop.stochastic_depth(**arguments | overrides)


@static_and_traced
@pytest.mark.parametrize(
    ("kind", "size", "spec"),
    [
        ("Auto", 32, P(("a", "b"))),
        ("Auto", 32, P("a", "b")),
        ("Explicit", 32, P(("a", "b"))),
        ("Explicit", 6, P("a", "b")),
        ("in_shardings", 32, P(("a", "b"))),
    ],
)
def test_sharded_batch_needs_no_collective(kind, size, spec, traced):
    def run(rate, k, x):
        def call(x):
            return run_depth(k, W, x, rate if traced else 0.7)

        output, vjp_fn, mask = jax.vjp(lambda x: tuple(call(x)), x, has_aux=True)
        return output, vjp_fn(jnp.cos(x))[0], mask

    x, is_typed = make_data((size, 2, 4)), kind != "in_shardings"
    sharding = NamedSharding(make_cpu_mesh(kind if is_typed else "Auto"), spec)
    with jax.set_mesh(sharding.mesh) if is_typed else contextlib.nullcontext():
        arguments = 0.7, make_key(), jax.device_put(x, sharding) if is_typed else np.asarray(x)
        options = {} if is_typed else {"in_shardings": (None, None, sharding)}
        compiled = jax.jit(run, **options).lower(*arguments).compile()
        output, gradient, mask = compiled(*arguments)
    expected_mask = reference.draw_reference_depth_mask(make_key(), size, 0.7)[:, None, None]
    expected_output, (_, expected_gradient) = compute_expected_vjp(expected_mask, W, x, 1 / 0.3)
    assert_close(
        (output, gradient, mask), (expected_output, expected_gradient, expected_mask), 1e-5
    )
    assert output.sharding.is_equivalent_to(sharding, 3)
    assert not find_collectives(compiled)


def test_a_group_of_examples_that_spans_two_devices_needs_no_collective():
    x = jax.device_put(make_data((20, 2, 4)), NamedSharding(make_cpu_mesh("Auto"), P("a")))
    compiled = jax.jit(lambda k, x: run_depth(k, W, x, 0.1)).lower(make_key(), x).compile()
    assert_same(
        compiled(make_key(), x).mask,
        reference.draw_reference_depth_mask(make_key(), 20, 0.1)[:, None, None],
    )
    assert not find_collectives(compiled)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("axis", [0, None])
def test_collective_in_the_branch_works_with_different_masks_per_shard(axis, check_vma):
    def shard(rate, w, x):
        def branch(x):
            return apply_mlp(w, x) * lax.pmean(lax.axis_index("a").astype(x.dtype) + 1, "a")

        k = jax.random.fold_in(make_key(), lax.axis_index("a"))
        return jaxdrop.stochastic_depth(k, branch, x, rate, batch_axis=axis).output

    devices = jax.make_mesh((4,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu"))
    specs = {"in_specs": (P(), P(), P("a")), "out_specs": P("a"), "check_vma": check_vma}
    mapped, x = jax.shard_map(shard, mesh=devices, **specs), make_data((8, 4))
    keys, size = [jax.random.fold_in(make_key(), i) for i in range(4)], 1 if axis is None else 2
    mask = np.ravel(
        [np.broadcast_to(reference.draw_reference_depth_mask(k, size, 0.5), 2) for k in keys]
    )
    assert 0 < mask.sum() < 8
    results = jax.jit(
        lambda rate: compute_output_and_gradients(functools.partial(mapped, rate), W, x)
    )(0.5)
    expected = compute_expected_vjp(mask[:, None], W, x, 5.0)
    assert_close(results, expected, 1e-5)


def test_shard_map_rejects_a_replicated_key():
    specs = {"mesh": make_cpu_mesh("Auto"), "in_specs": P("a"), "out_specs": P("a")}
    with pytest.raises(ValueError, match="every shard would repeat one mask"):
        jax.shard_map(lambda x: run_depth(make_key(), W, x, 0.5).output, **specs)(make_data((8, 4)))
