"""`accelerate` rewrites code inside JAX's transforms, and composes with them."""

import collections
import dataclasses
import functools
import gc
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdrop
from jaxdrop import accelerate
from tests.accelerate.checks import (
    apply_attention,
    apply_dropout,
    assert_accelerate_preserves_results,
    assert_trees_close,
    compute_output_and_gradients,
    describe_replaced,
    describe_unreplaced,
    find_unreplaced_rng_calls,
)
from tests.helpers import find_collectives, make_cpu_mesh, make_data, make_key, record_compilations

pytestmark = pytest.mark.usefixtures("disable_size_thresholds")

X = 0.5 * make_data((4, 2, 16, 4))
EXPECTED_REPLACEMENTS = "attention with dropout; mask"


def apply_layer(key, x, keep_probability=0.75):
    attention_key, dropout_key = jax.random.split(key)
    x = apply_attention(attention_key, x, keep_probability)
    return apply_dropout(dropout_key, x, keep_probability)


def apply_shard_map(f, key, x):
    spec = jax.P("a", "b")
    return jax.shard_map(f, mesh=make_cpu_mesh("Auto"), in_specs=(jax.P(), spec), out_specs=spec)(
        key, x
    )


TRANSFORMS = {
    "jit": lambda f, k, x: jax.jit(f)(k, x) + 1,
    "scan": lambda f, k, x: lax.scan(lambda x, k: (f(k, x), x), x, jax.random.split(k))[0],
    "cond": lambda f, k, x: lax.cond(x.size * x.max() > 0, f, lambda k, x: x, k, x),
    "checkpoint": lambda f, k, x: jax.checkpoint(f)(k, x),
    "vmap": lambda f, k, x: jax.vmap(f, (0, 1))(jax.random.split(k), x),
    "vmap with one key": lambda f, k, x: jax.vmap(f, (None, 0))(k, x),
    "shard_map": apply_shard_map,
    "all nested": lambda f, k, x: apply_shard_map(
        functools.partial(TRANSFORMS["scan"], jax.checkpoint(jax.jit(f))), k, x
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_rewrites_inside_transform(name):
    def fn(x):
        return TRANSFORMS[name](functools.partial(apply_layer, keep_probability=1.0), make_key(), x)

    assert describe_replaced(fn, X) == EXPECTED_REPLACEMENTS and not find_unreplaced_rng_calls(
        accelerate(fn), X
    )
    assert_accelerate_preserves_results(fn, X)


def test_rewrites_inside_while_loop():
    def fn(x):
        step = lambda c: (c[0] + 1, apply_layer(jax.random.fold_in(make_key(), c[0]), c[1], 1.0))  # noqa: E731
        return lax.while_loop(lambda c: c[0] < 3, step, (0, x))

    assert describe_replaced(fn, X) == EXPECTED_REPLACEMENTS and not find_unreplaced_rng_calls(
        accelerate(fn), X
    )
    assert_trees_close(accelerate(fn)(X), fn(X))


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_unused_weights_output_is_not_materialized(wrap):
    @wrap
    def compute_output_and_weights(x):
        weights = jax.nn.softmax(x @ x.mT)
        return weights @ x, weights

    assert describe_replaced(
        lambda x: compute_output_and_weights(x)[0], X
    ) == "attention" and not describe_replaced(compute_output_and_weights, X)
    assert_accelerate_preserves_results(lambda x: compute_output_and_weights(x)[0], X)


def test_attention_split_across_jitted_functions():
    compute_weights = jax.jit(lambda k, x: apply_dropout(k, jax.nn.softmax(x @ x.mT), 1.0))

    def fn(x):
        return jax.jit(lambda w, v: w @ v)(compute_weights(make_key(), x), x)

    assert describe_replaced(fn, X) == "attention with dropout"
    assert_accelerate_preserves_results(fn, X)


def test_composes_with_vmap_jvp_and_grad():
    accelerated, keys = accelerate(apply_layer), jax.random.split(make_key(), len(X))
    assert_trees_close(jax.vmap(accelerated)(keys, X)[2], accelerated(keys[2], X[2]))
    tangent = make_data(X.shape, seed=1)
    with jaxdrop.forward_mode():
        derivative = jax.jvp(lambda x: accelerated(make_key(), x).sum(), (X,), (tangent,))[1]
    assert_trees_close(
        derivative, (jax.grad(lambda x: accelerated(make_key(), x).sum())(X) * tangent).sum()
    )


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_sharding_preserves_output_and_adds_no_collectives(axis_type):
    run = functools.partial(
        compute_output_and_gradients, lambda x: accelerate(apply_layer)(make_key(), x)
    )
    expected = run(X)[0]
    with jax.set_mesh(make_cpu_mesh(axis_type)):
        x = jax.device_put(X, jax.P("a", "b"))
        gradient = jax.jit(jax.grad(lambda x: accelerate(apply_layer)(make_key(), x).sum()))
        assert not find_collectives(gradient.lower(x).compile())
        assert_trees_close(jax.jit(accelerate(apply_layer))(make_key(), x), expected)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.checkpoint,
        lambda f: functools.partial(TRANSFORMS["scan"], jax.checkpoint(f)),
    ],
)
def test_already_differentiated_function_stays_consistent(wrap):
    def compute_loss(v):
        def apply_linear_map(key, v):
            return apply_dropout(key, jax.nn.softmax(X @ X.mT)) @ v

        return wrap(apply_linear_map)(make_key(), v).sum()

    value, gradient = accelerate(jax.value_and_grad(compute_loss))(X)
    assert_trees_close(value, (gradient * X).sum())
    assert "already differentiated" in describe_unreplaced(jax.grad(compute_loss), X)
    assert "differentiated" not in describe_unreplaced(compute_loss, X)


@dataclasses.dataclass(frozen=True)
class Box:
    array: object
    label: str


def test_arguments_and_results_may_be_any_python_values():
    def fn(box, flags, *, train):
        output = apply_layer(make_key(), box.array, 1.0) if train and "on" in flags else None
        return {"box": Box(output, box.label), "rest": [types.SimpleNamespace(y=-output), 3, print]}

    result = accelerate(fn)(Box(X, "a"), {"on"}, train=True)
    assert_trees_close(
        (result["box"].array, -result["rest"][0].y), (apply_layer(make_key(), X, 1.0),) * 2
    )
    assert (result["box"].label, result["rest"][1:]) == ("a", [3, print])


def test_dictionaries_preserve_order_with_mixed_key_types():
    argument = {"z": np.ones(2), 1: [{"b": np.zeros(2), "a": X}]}
    result = accelerate(lambda tree: {"seen": (*tree, *tree[1][0]), 0: -tree["z"]})(argument)
    assert list(result) == ["seen", 0] and result["seen"] == ("z", 1, "b", "a")
    assert_trees_close(result[0], -jnp.ones(2))


def test_results_may_be_unregistered_containers():
    class DictSubclass(dict):
        pass

    def fn(x):
        return collections.deque([-x]), DictSubclass(y=-x), collections.defaultdict(list, z=-x, a=0)

    queue, subclass_dict, default_dict = accelerate(fn)(X)
    assert_trees_close([queue[0] + 0, subclass_dict["y"] + 0, default_dict["z"] + 0], [-X] * 3)
    assert (
        type(subclass_dict) is DictSubclass
        and list(default_dict) == ["z", "a"]
        and default_dict["new"] == []
    )


def test_arrays_created_during_flattening_are_not_aliased():
    class LazyNode:
        def __init__(self, value):
            self.value = value

    jax.tree_util.register_pytree_node(
        LazyNode, lambda x: ([np.float32([1]) * x.value], None), lambda _, values: LazyNode(*values)
    )
    values = accelerate(lambda *lazy: [x.value[0] for x in lazy])(*map(LazyNode, range(6)))
    assert list(map(float, values)) == list(range(6))


def test_numpy_arguments_may_be_indexed_as_under_jit():
    table = np.asarray(X)
    assert_trees_close(accelerate(lambda table: table[jnp.arange(2) + 1])(table), X[1:3])


def test_effects_run_once_and_in_order():
    calls = []

    def fn(x):
        jax.debug.callback(lambda: calls.append(1), ordered=True)
        x = apply_layer(make_key(), x)
        jax.debug.callback(lambda _: calls.append(2), x, ordered=True)

    accelerate(jax.jit(fn))(X)
    jax.effects_barrier()
    assert calls == [1, 2]


def test_array_may_be_donated_inside_attention():
    def fn(x):
        doubled = 2 * x
        logits = doubled @ doubled.mT
        return jax.nn.softmax(logits) @ jax.jit(jnp.sin, donate_argnums=0)(doubled)

    assert describe_replaced(fn, X) == "attention"
    assert_trees_close(accelerate(fn)(X), fn(X))


def _scan_body(x, key):
    return apply_layer(key, x), None


def _scan_layers(key, x):
    return lax.scan(_scan_body, x, jax.random.split(key))[0]


@pytest.mark.parametrize("fn", [apply_layer, jax.jit(apply_layer), _scan_layers])
def test_repeated_eager_call_does_not_recompile(fn):
    accelerated, keys = accelerate(fn), [make_key(0), make_key(1)]
    accelerated(keys[0], X)
    gc.collect()
    with record_compilations() as compilation_events:
        accelerated(keys[1], X)
    assert not compilation_events


def test_closure_mutation_takes_effect():
    settings = {"scale": 1.0}
    accelerated = accelerate(lambda x: jax.nn.softmax(x @ x.mT * settings["scale"]) @ x)
    accelerated(X)
    settings["scale"] = 0.0
    assert_trees_close(accelerated(X), jnp.broadcast_to(X.mean(2, keepdims=True), X.shape))


def test_float64_with_key_reuse_checking():
    with jax.enable_x64(), jax.debug_key_reuse(True):
        x = X.astype(np.float64)
        assert_accelerate_preserves_results(
            lambda x: apply_layer(make_key(), x, 1.0), x, tolerance=1e-12
        )


def test_accelerate_is_idempotent():
    assert_trees_close(
        accelerate(accelerate(apply_layer))(make_key(), X),
        accelerate(apply_layer)(make_key(), X),
        0,
    )


def test_report_lists_files_lines_and_counts():
    def fn(key, x):
        for i in range(3):
            x = x * jax.random.bernoulli(jax.random.fold_in(key, i), 0.5, x.shape).astype(x.dtype)
        return x + jax.random.normal(key, x.shape)

    line, report = fn.__code__.co_firstlineno, jaxdrop.acceleration_report(fn, make_key(), X)
    assert report.replaced == {f"{__file__}:{line + 2}": "mask (3 times)"}
    assert list(report.left) == [f"{__file__}:{line + 3}"] and "normal in fn" in repr(report)


def test_non_callable_raises_type_error():
    with pytest.raises(TypeError, match="fn must be a function, got 3"):
        accelerate(3)


@pytest.mark.parametrize("batch_axis", [0, None])
def test_stochastic_depth_branch_may_be_accelerated(batch_axis):
    def apply_residual_layer(transform, x):
        branch = transform(lambda x: apply_attention(make_key(1), x, 1.0))
        return jaxdrop.stochastic_depth(make_key(3), branch, x, 0.25, batch_axis=batch_axis).output

    x = make_data((4, 8, 4))
    accelerated, original = (
        functools.partial(apply_residual_layer, f) for f in (jaxdrop.accelerate, lambda f: f)
    )
    assert (
        not find_unreplaced_rng_calls(accelerated, x)
        and find_unreplaced_rng_calls(original, x)
        and (original(x) != x).any()
    )
    assert_trees_close(
        compute_output_and_gradients(accelerated, x), compute_output_and_gradients(original, x)
    )


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class ScaledDict(dict):
    """An immutable dict that scales the values that it returns."""

    __setitem__ = None

    def __getitem__(self, name):
        return super().__getitem__(name) / 4


def test_dict_subclass_round_trips():
    def fn(scaled, attributes):
        attributes["scale"] = 3.0
        y = X * scaled["a"] * attributes.scale
        result = ScaledDict(y=y)
        result.extra = -y
        return result, AttributeDict(y=y)

    result, attributes = accelerate(fn)(ScaledDict(a=np.full((), 8.0)), AttributeDict(w=np.ones(2)))
    assert_trees_close([result["y"], result.extra + 0, attributes.y + 0], [1.5 * X, -6 * X, 6 * X])
    assert vars(attributes) is attributes


def test_aliasing_is_preserved_and_no_tracer_leaks():
    def fn(first_argument, second_argument):
        assert first_argument is second_argument
        metrics = {"y": X * first_argument["a"]}
        holder = types.SimpleNamespace(metrics=metrics, pair=(metrics["y"], [-X]))
        return metrics, holder

    argument = {"a": np.full((), 2.0)}
    with jax.checking_leaks():
        metrics, holder = accelerate(fn)(argument, argument)
    assert holder.metrics is metrics
    assert_trees_close(
        [metrics["y"] + 0, holder.pair[0] + 0, holder.pair[1][0] + 0], [2 * X, 2 * X, -X]
    )
    assert isinstance(argument["a"], np.ndarray)


def test_report_does_not_mutate_pass_through_object():
    def outer(x):
        holder = types.SimpleNamespace(x=x)
        jaxdrop.acceleration_report(lambda holder: (holder, -holder.x), holder)
        return holder.x

    assert_trees_close(jax.jit(outer)(X), X)


def test_container_subclasses_preserve_attributes_and_accept_traced_indices():
    class OrderedDictSubclass(collections.OrderedDict):
        pass

    class DequeSubclass(collections.deque):
        pass

    def fn(ordered, queue, i):
        return ordered, queue, ordered["a"][i + 1] + queue[0][i + 2]

    ordered = OrderedDictSubclass(a=np.arange(4.0), z=0)
    ordered.move_to_end("a")
    ordered, queue, total = accelerate(fn)(
        ordered, DequeSubclass([np.arange(4.0)], 3), jnp.int32(1)
    )
    assert (type(ordered), list(ordered)) == (OrderedDictSubclass, ["z", "a"])
    assert (type(queue), queue.maxlen, total) == (DequeSubclass, 3, 5)


def test_list_is_returned_with_its_parent_pytree():
    class Cache:
        def __init__(self, *layers):
            self.layers = list(layers)

    jax.tree_util.register_pytree_node(Cache, lambda x: (x.layers, None), lambda _, xs: Cache(*xs))

    def fn(x):
        cache = Cache(2 * x, -x)
        return cache.layers, cache

    layers, cache = accelerate(fn)(X)
    assert_trees_close([layers, cache.layers], [[2 * X, -X]] * 2)


def test_object_with_custom_getstate():
    class CustomState:
        def __getstate__(self):
            return self.__dict__

        def __setstate__(self, state):
            self.__dict__ = state

    class SortedState:
        def __getstate__(self):
            return dict(sorted(vars(self).items()))

    def fn(x):
        results = CustomState(), SortedState(), collections.UserDict(y=x + 1)
        for result in results:
            result.z, result.a = 2 * x, -x
        return results

    assert_trees_close(
        [(result.z + 0, result.a + 0) for result in accelerate(fn)(X)], [(2 * X, -X)] * 3
    )


def test_slots_and_mapping_proxies_are_traversed_and_preserved():
    @dataclasses.dataclass(slots=True, frozen=True)
    class Result:
        view: object

    class Batch(dict):
        __slots__ = ("stamp",)
        __getattr__ = dict.__getitem__

    def fn(batch):
        return Result(types.MappingProxyType({"y": batch.x * int(batch.stamp[0] // 10**12)}))

    batch = Batch(x=np.asarray(X))
    batch.stamp = np.array([3 * 10**12])  # As a JAX array, it would overflow.
    assert_trees_close(accelerate(fn)(batch).view["y"] + 0, 3 * X)


def test_containers_with_custom_setattr_or_copy():
    class RedirectingDict(collections.defaultdict):
        __setattr__ = collections.defaultdict.__setitem__

    class IndexedDict(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.index = list(items)

        def __copy__(self):
            return IndexedDict(**self)

    argument = IndexedDict(a=np.ones(2))
    redirecting, indexed = accelerate(lambda x: (RedirectingDict(float, a=-x["a"]), x))(argument)
    assert list(redirecting) == ["a"] and redirecting.default_factory is float
    assert indexed.index == argument.index and indexed.index is not argument.index


def test_object_whose_copy_returns_self_preserves_attributes():
    class Immutable:
        scale = 1

        def __init__(self, y, scale):
            self.y, self.scale = y, scale

        def __copy__(self):
            return self

    result = accelerate(lambda x: Immutable(-x, 3))(X)
    assert_trees_close(result.y * result.scale, -3 * X)
