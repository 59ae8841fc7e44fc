"""Attention on meshes of CPU devices.

The kernels run in the emulator, through a callback that XLA cannot place inside a partitioning
rule. So on automatic meshes that rule is tested with the XLA back end.
"""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jaxdrop
from jaxdrop._attention.backends import table
from jaxdrop._attention.backends.xla import XLA
from tests.attention.reference import (
    ON_GPU,
    assert_close_in_norm,
    attend_reference,
    compute_output_and_gradients,
    make_qkv,
)
from tests.helpers import find_collectives, make_cpu_mesh, make_data, make_key

pytestmark = pytest.mark.skipif(ON_GPU, reason="The meshes are of CPU devices.")


@pytest.fixture
def opaque(monkeypatch):
    """Replaces "triton" with the XLA back end, still partitioned as an opaque kernel."""
    monkeypatch.setitem(table.BACKENDS, "triton", dataclasses.replace(XLA, name="triton"))
    jax.clear_caches()
    yield "triton"
    jax.clear_caches()


@pytest.fixture(
    params=[
        "Auto-xla",
        "Auto-opaque",
        "Explicit-xla",
        pytest.param("Explicit-triton", marks=pytest.mark.kernels),
    ]
)
def sharded(request):
    """Returns a mesh, and attention with an implementation to run on it."""
    axis_type, name = request.param.split("-")
    name = name if name == "xla" else request.getfixturevalue(name)
    return make_cpu_mesh(axis_type), functools.partial(jaxdrop.attention, implementation=name)


def compute_passes(function, options, arrays, learned):
    def attend(arrays, learned):
        return function(make_key(), *arrays, 0.3, **options, **learned)

    results, vjp_fn = jax.vjp(attend, arrays, learned)
    return results, vjp_fn(jax.tree.map(jnp.tanh, results))


def check_sharded(sharded, specs, arrays, learned, **options):
    """Checks both passes against the reference, and returns the program and its results."""
    device_mesh, function = sharded
    expected = jax.jit(functools.partial(compute_passes, attend_reference, options))(
        arrays, learned
    )
    with jax.set_mesh(device_mesh):
        inputs = jax.device_put((arrays, learned), specs)
        compiled = (
            jax.jit(functools.partial(compute_passes, function, options)).lower(*inputs).compile()
        )
        actual = compiled(*inputs)
    assert_close_in_norm(actual, expected)
    return compiled, actual


def has_sharding(x, spec):
    return x.sharding.is_equivalent_to(NamedSharding(x.sharding.mesh, spec), x.ndim)


@pytest.mark.parametrize("kv_heads", [4, 2, 1])
def test_batch_and_heads_shard_without_gathering(sharded, kv_heads):
    spec = P("a", None, "b")
    specs = (spec, *[spec if kv_heads > 1 else P("a")] * 2), P(None, "b")
    arrays, bias = (
        make_qkv(2, 100, heads=4, kv_heads=kv_heads),
        {"bias": make_data((1, 4, 100, 100))},
    )
    compiled, (output, _) = check_sharded(sharded, specs, arrays, bias, is_causal=True)
    assert find_collectives(compiled) == {"all-reduce"}  # For the gradient of the shared bias.
    assert has_sharding(output, spec)


def test_fewer_key_heads_than_devices_gather_no_queries(sharded):
    spec = P(None, None, ("a", "b"))
    compiled, (output, _) = check_sharded(
        sharded, ((spec, P(), P()), P()), make_qkv(1, heads=8, kv_heads=2), {}
    )
    assert has_sharding(output, spec)
    assert "all-gather" not in find_collectives(compiled) or "custom" not in compiled.as_text()


def get_loop_bodies(compiled):
    """Returns the text of all computations except the entry, which includes all loop bodies."""
    return compiled.as_text().split("\nENTRY")[0]


@pytest.mark.parametrize("length", [128, 640])
def test_queries_stay_sharded(sharded, length):
    if length > 128 and sharded[0].explicit_axes:
        pytest.skip("Only on an automatic mesh does a long sequence use a different code path.")
    spec = P(None, ("a", "b"))
    learned = {"relative_bias": make_data((2, 2 * length - 1)), "scale": jnp.float32(0.3)}
    options = {
        "is_causal": True,
        "local_window_size": length // 2,
        "prefix_lengths": [3],
        "query_offset": 2,
        "query_seq_lengths": [length - 9],
        "segment_ids": np.arange(length) // 100,
        "mask": np.asarray(make_data((length, length))) > -1,
        "return_residual": True,
    }
    compiled, (results, (gradients, _)) = check_sharded(
        sharded, (spec, P()), make_qkv(1, length), learned, **options
    )
    assert [has_sharding(x, spec) for x in (*results, *gradients)] == [True] * 5
    assert "all-gather" not in get_loop_bodies(compiled)
    assert len(re.findall(r"16\]\S* all-gather\(", compiled.as_text())) <= 4  # Keys and values.


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_sharded_offsets_select_from_a_sharded_relative_bias(axis_type):
    def attend(function, offsets, q, k, v, table):
        return function(make_key(), q, k, v, 0.3, query_offset=offsets, relative_bias=table)

    def compute_passes(function, offsets, *arrays):
        return compute_output_and_gradients(functools.partial(attend, function, offsets), *arrays)

    arguments = np.int32([3, 20]), *make_qkv(queries=8, keys=30), make_data((2, 59))
    expected = compute_passes(attend_reference, *arguments)
    with jax.set_mesh(make_cpu_mesh(axis_type)):
        arguments = jax.device_put(arguments, (P("a"), *[P("a", None, "b")] * 3, P("b")))
        assert_close_in_norm(
            jax.jit(compute_passes, static_argnums=0)(jaxdrop.attention, *arguments), expected
        )


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_work_per_device_scales_inversely_with_device_count(axis_type):
    def count_matmul_elements(spec):
        """Returns the largest matmul output size on a device, times the loops' trip counts."""
        x = jax.ShapeDtypeStruct(
            (1, 2048, 1, 16), np.float32, sharding=NamedSharding(make_cpu_mesh(axis_type), spec)
        )
        attend = jax.jit(lambda x: jaxdrop.attention(make_key(), x, x, x, 0.1))
        text = attend.lower(x).compile().as_text()
        trip_count = np.prod([int(n) for n in re.findall(r'known_trip_count":\{"n":"(\d+)', text)])
        shapes = re.findall(r"f32\[([\d,]+)\]\S* dot\(", text)
        return trip_count * max(np.prod(list(map(int, shape.split(",")))) for shape in shapes)

    assert count_matmul_elements(P(None, ("a", "b"))) == count_matmul_elements(P()) / 4 > 0


def test_vmap_over_a_sharded_axis(sharded):
    device_mesh, function = sharded
    arrays = [x.reshape(2, 2, *x.shape[1:]) for x in make_qkv(4, 40)]

    def attend_mapped(function, *arrays):
        return jax.vmap(lambda *arrays: function(make_key(), *arrays, 0.3, is_causal=True))(*arrays)

    expected = compute_output_and_gradients(
        functools.partial(attend_mapped, attend_reference), *arrays
    )
    with jax.set_mesh(device_mesh):
        inputs = jax.device_put(arrays, P("a", "b"))
        attend = functools.partial(attend_mapped, function)
        assert_close_in_norm(compute_output_and_gradients(attend, *inputs), expected)
        assert not find_collectives(jax.jit(attend).lower(*inputs).compile())
        assert_close_in_norm(attend(*inputs), expected[0])


def test_numpy_inputs_under_a_mesh(sharded):
    device_mesh, function = sharded
    arrays = [np.asarray(x) for x in make_qkv(queries=40)]
    expected = compute_output_and_gradients(
        functools.partial(attend_reference, make_key(), rate=0.3), *arrays
    )
    with jax.set_mesh(device_mesh):
        assert_close_in_norm(
            compute_output_and_gradients(
                functools.partial(function, make_key(), rate=0.3), *arrays
            ),
            expected,
        )
        assert_close_in_norm(function(make_key(), *arrays, 0.3), expected[0])


def attend_per_shard(*arrays):
    shards = [(jax.random.fold_in(make_key(), i), *(x[i : i + 1] for x in arrays)) for i in (0, 1)]
    return jnp.concatenate([attend_reference(*shard, 0.3, is_causal=True) for shard in shards])


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(implementation, check_vma):
    def attend_mapped(fold_key, *arrays):
        def attend_shard(*arrays):
            options = {"mask": np.tri(150) > 0, "implementation": implementation}
            return jaxdrop.attention(fold_key(make_key()), *arrays, 0.3, **options)

        specs = {"in_specs": P("a"), "out_specs": P("a")}
        return jax.shard_map(
            attend_shard, mesh=make_cpu_mesh("Auto"), check_vma=check_vma, **specs
        )(*arrays)

    folded = functools.partial(attend_mapped, lambda k: jax.random.fold_in(k, lax.axis_index("a")))
    assert_close_in_norm(
        compute_output_and_gradients(folded, *make_qkv(2, 150, heads=1)),
        compute_output_and_gradients(attend_per_shard, *make_qkv(2, 150, heads=1)),
    )
    if check_vma:
        with pytest.raises(ValueError, match="fold_in"):
            attend_mapped(lambda k: k, *make_qkv(2, 150, heads=1))


@pytest.mark.parametrize("spec", [P("a", None, "b"), P("a", "b")], ids=["heads", "length"])
def test_a_partly_manual_shard_map(sharded, spec):
    device_mesh, function = sharded

    map_over_a = functools.partial(
        jax.shard_map, in_specs=P("a"), out_specs=P("a"), axis_names={"a"}
    )

    @map_over_a
    def attend_mapped(*arrays):
        shard_key = jax.random.fold_in(make_key(), lax.axis_index("a"))
        return function(shard_key, *arrays, 0.3, is_causal=True)

    expected = compute_output_and_gradients(attend_per_shard, *make_qkv())
    with jax.set_mesh(device_mesh):
        inputs = jax.device_put(make_qkv(), spec)
        assert_close_in_norm(compute_output_and_gradients(attend_mapped, *inputs), expected)
        compiled = jax.jit(attend_mapped).lower(*inputs).compile()
        # Older JAX gathers the other axes at the boundary of any such `shard_map`.
        baseline = find_collectives(jax.jit(map_over_a(jnp.sin)).lower(inputs[0]).compile())
    assert spec[1] or find_collectives(compiled) == baseline


def test_a_mesh_of_explicit_and_automatic_axes(opaque):
    device_mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit, AxisType.Auto))
    function = functools.partial(jaxdrop.attention, implementation=opaque)
    compiled, _ = check_sharded(
        (device_mesh, function), (P("a", None, "b"), P()), make_qkv(), {}, is_causal=True
    )
    assert not find_collectives(compiled)


def test_16_bit_gradients_are_summed_over_a_mixed_mesh():
    arrays = make_qkv(dtype=jnp.bfloat16)
    expected = compute_output_and_gradients(
        functools.partial(attend_reference, make_key(), rate=0.3), *arrays
    )
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit, AxisType.Auto))):
        attend = functools.partial(jaxdrop.attention, make_key(), rate=0.3)
        actual = compute_output_and_gradients(attend, *jax.device_put(arrays, P(None, "a")))
    assert_close_in_norm(actual, expected, jnp.bfloat16)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_forward_mode(axis_type):
    def compute_tangent(function, *arrays):
        with jaxdrop.forward_mode():
            return jax.jvp(functools.partial(function, make_key(), rate=0.3), arrays, arrays)

    expected = compute_tangent(attend_reference, *make_qkv())
    with jax.set_mesh(make_cpu_mesh(axis_type)):
        inputs = jax.device_put(make_qkv(), P("a", "b"))
        assert_close_in_norm(
            jax.jit(functools.partial(compute_tangent, jaxdrop.attention))(*inputs), expected
        )


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_export_uses_the_xla_backend(triton, axis_type):
    arrays = jax.device_put(make_qkv(queries=600), NamedSharding(make_cpu_mesh(axis_type), P("a")))
    attend = jax.jit(functools.partial(jaxdrop.attention, rate=0.3))
    exported = jax.export.export(attend, platforms=["cpu", "cuda", "tpu"])(make_key(), *arrays)
    assert "callback" not in exported.mlir_module()
    assert_close_in_norm(
        jax.jit(exported.call)(make_key(), *arrays),
        attend_reference(make_key(), *make_qkv(queries=600), 0.3),
    )


@pytest.fixture
def cache_hits(tmp_path):
    """Enables the persistent compilation cache, and yields a list of its hit events."""
    from jax.experimental.compilation_cache import compilation_cache

    settings = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_remove_custom_partitioning_ptr_from_cache_key": False,
    }
    original, hits = {name: getattr(jax.config, name) for name in settings}, []

    def apply_settings(settings):
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        jax.clear_caches()

    def record_hit(event, **_):
        hits.extend([event] * event.endswith("cache_hits"))

    apply_settings(settings)
    jax.monitoring.register_event_listener(record_hit)
    yield hits
    jax.monitoring.unregister_event_listener(record_hit)
    apply_settings(original)


@pytest.mark.parametrize(
    ("axis_type", "name", "remove_pointer"),
    [("Explicit", "triton", False), ("Auto", "xla", False), ("Auto", "triton", True)],
)
def test_the_persistent_cache_hits_only_for_the_same_program(
    opaque, cache_hits, axis_type, name, remove_pointer
):
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", remove_pointer)
    x = jax.ShapeDtypeStruct(
        (2, 600, 2, 16), np.float32, sharding=NamedSharding(make_cpu_mesh(axis_type), P("a"))
    )
    programs = []  # Keeps each callback alive, so that no address is reused.
    for window, hits in ((5, 0), (6, 0), (5, 1)):
        jax.clear_caches()
        options = {"rate": 0.0, "local_window_size": window, "implementation": name}
        programs.append(
            jax.jit(functools.partial(jaxdrop.attention, None, **options)).lower(x, x, x)
        )
        programs[-1].compile()
        assert len(cache_hits) == hits


@pytest.mark.parametrize("transform", ["shard_map", "vmap"])
def test_a_learned_relative_bias_with_offsets_over_a_mapped_batch(transform):
    def attend(function, table, q, k, offsets):
        return function(make_key(), q, k, k, 0.0, relative_bias=table, query_offset=offsets)

    def compute_passes(function, offsets, *arrays):
        return compute_output_and_gradients(lambda *xs: function(*xs, offsets), *arrays)

    table, (q, k, _), offsets = make_data((2, 59)), make_qkv(queries=8, keys=30), np.int32([3, 20])
    expected = compute_passes(functools.partial(attend, attend_reference), offsets, table, q, k)
    function = functools.partial(attend, jaxdrop.attention)
    if transform == "vmap":
        function = jax.vmap(function, (None, 0, 0, 0))
    else:
        function = jax.shard_map(function, in_specs=(P(), *[P("a")] * 3), out_specs=P("a"))
    with jax.set_mesh(make_cpu_mesh("Explicit")):
        offsets, table, q, k = jax.device_put((offsets, table, q, k), (P("a"), P(), P("a"), P("a")))
        actual = jax.jit(compute_passes, static_argnums=0)(function, offsets, table, q, k)
    assert_close_in_norm(actual, expected)
