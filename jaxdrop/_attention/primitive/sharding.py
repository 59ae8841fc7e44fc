"""Runs a pass shard by shard, on the explicit and the automatic axes of a mesh."""

import functools
import hashlib
import itertools
import pathlib
from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding

from jaxdrop._attention.backends.table import select_backend
from jaxdrop._attention.backends.xla import XLA
from jaxdrop._attention.backends.xla.tiling import MAX_UNTILED_QUERIES
from jaxdrop._attention.primitive.partition import Partitioner
from jaxdrop._attention.problem import (
    Operands,
    Pass,
    Settings,
    get_mesh,
    get_result_types,
    get_sharding,
    is_symbolic,
    map_with_layout,
    select_differentiated,
)
from jaxdrop._core.jax_compat import to_hlo_sharding


def get_result_shardings(settings: Settings, operands: Operands, *rest: Any) -> Any:
    """Returns the shardings of a pass's result types, which follow those of the operands."""
    mesh, q = get_mesh(operands), get_sharding(operands.q)
    if rest:
        inputs = select_differentiated(settings, operands)
        return jax.tree.map(lambda x: NamedSharding(mesh, get_sharding(x).spec), inputs)
    axes = dict(zip(map_with_layout(lambda layout, _: layout, operands).q, q.spec, strict=False))  # pyright: ignore
    return map_with_layout(
        lambda layout, _: NamedSharding(
            mesh, jax.P(*(None if name in "d." else axes.get(name) for name in layout))
        ),
        get_result_types(settings, operands),
    )


def run_on_explicit_axes(pass_fn: Pass, settings: Settings, *arrays: Any) -> Any:
    """Runs a pass inside a `shard_map`, with the shardings in the arrays' types."""
    mesh = get_mesh(arrays[0])
    partitioner = Partitioner(settings, arrays, mesh.shape, tuple(get_sharding(arrays[0].q).spec))
    specs = partitioner.get_specs(arrays)
    function = jax.shard_map(
        functools.partial(partitioner.run_on_shard, pass_fn),
        mesh=mesh,
        in_specs=specs,
        out_specs=partitioner.result_specs,
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    results = function(*jax.sharding.reshard(arrays, shardings))
    return jax.sharding.reshard(results, get_result_shardings(settings, *arrays))


def needs_custom_partitioning(settings: Settings, operands: Operands) -> bool:
    """Returns whether to partition the pass with a Python callback, instead of leaving it to XLA.

    A kernel needs the callback. The XLA back end needs it only to keep a long sequence sharded, and
    omits it if the callback's address would change the keys of the persistent compilation cache.
    """
    mesh, q_len = get_mesh(operands), operands.weights_shape[2]
    is_sharded = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
    if select_backend(settings, operands, "cuda") is not XLA:
        # Even with no mesh in the context, `jax.jit` may receive sharded arguments.
        return mesh.empty or (mesh.size > 1 and bool(mesh.auto_axes))
    config: Any = jax.config
    breaks_cache = (
        config.jax_enable_compilation_cache
        and config.jax_compilation_cache_dir
        and not config.jax_remove_custom_partitioning_ptr_from_cache_key
    )
    is_static = not is_symbolic(*operands.q.shape, *operands.k.shape)
    return is_sharded and is_static and q_len > MAX_UNTILED_QUERIES and not breaks_cache


def run_on_auto_axes(pass_fn: Pass, settings: Settings, *arrays: Any) -> Any:
    """Runs a pass under `custom_partitioning`, which XLA calls after sharding propagation."""
    inputs, tree = jax.tree.flatten(arrays)
    types = jax.tree.map(lambda x: ShapeDtypeStruct(x.shape, x.dtype), arrays)
    results, jax_mesh = get_result_types(settings, *types), get_mesh(arrays[0])

    def partition(mesh: Any, input_types: Any, _: Any) -> Any:
        sharding = input_types[0].sharding
        if isinstance(sharding, NamedSharding):
            auto_mesh, spec = mesh, tuple(sharding.spec)
        else:
            mesh = AbstractMesh((sharding.num_devices,), ("all",)) if jax_mesh.empty else jax_mesh
            # XLA's shardings then omit the manual axes, although its collectives include them.
            sizes = {axis: n for axis, n in mesh.shape.items() if axis not in mesh.manual_axes}
            auto_mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes))
            spec = _decode_sharding(sharding, auto_mesh, types[0].q.ndim)
        partitioner = Partitioner(settings, types, mesh.shape, spec)

        def run_on_shard(*inputs: Array) -> list[Array]:
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):  # Not the caller's.
                return jax.tree.leaves(partitioner.run_on_shard(pass_fn, *tree.unflatten(inputs)))

        def to_shardings(specs: Any) -> list[NamedSharding]:
            return [NamedSharding(auto_mesh, spec) for spec in jax.tree.leaves(specs)]

        input_shardings = tuple(to_shardings(partitioner.get_specs(types)))
        return mesh, run_on_shard, to_shardings(partitioner.result_specs), input_shardings

    function = custom_partitioning(
        lambda *inputs: jax.tree.leaves(pass_fn(settings, *tree.unflatten(inputs)))
    )
    function.def_partition(partition, **_make_sharding_rule(types, results))

    def call_partitioned(*inputs: Array) -> list[Array]:
        return function(*inputs)

    # A cache key that omits the callback's address still contains this function's name.
    call_partitioned.__name__ = f"attention_{_compute_fingerprint(settings, tree)}"
    with jax.disable_jit(False):
        return jax.tree.structure(results).unflatten(jax.jit(call_partitioned)(*inputs))


def _compute_fingerprint(*values: Any) -> str:
    """Returns a digest of `values`, and of the source code that will compile the shards."""
    return hashlib.sha256(repr((values, _hash_source_code())).encode()).hexdigest()[:32]


@functools.cache
def _hash_source_code() -> str:
    package = pathlib.Path(__file__).parents[2]
    code = b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))
    return hashlib.sha256(code).hexdigest()


def _decode_sharding(sharding: Any, mesh: AbstractMesh, rank: int) -> tuple[Any, ...]:
    """Returns the partition spec of a sharding that JAX left as an `HloSharding`.

    JAX does so in a partly manual `shard_map`, and if no argument of the program has a mesh.
    """
    tiles = to_hlo_sharding(sharding, rank)
    if not tiles.is_tiled():
        return ()
    indices = np.unravel_index(
        np.argsort(tiles.tile_assignment_devices()), tiles.tile_assignment_dimensions()
    )
    indices = np.stack(indices, -1).reshape(*mesh.axis_sizes, -1)
    # An increment along a mesh axis changes the tile index along the array axis that it shards.
    strides = {
        axis: indices[tuple(int(other == axis) for other in mesh.axis_names)]
        for axis in mesh.axis_names
        if mesh.shape[axis] > 1
    }
    return tuple(
        tuple(
            sorted(
                (axis for axis in strides if strides[axis][i]), key=lambda axis: -strides[axis][i]
            )
        )
        for i in range(rank)
    )


def _make_sharding_rule(arrays: Any, results: Any) -> dict[str, Any]:
    """Returns the einsum-like rule by which shardings propagate between a pass's arrays."""
    heads, key_heads = arrays[0].q.shape[-2], arrays[0].k.shape[-2]
    is_grouped = 1 < key_heads < heads
    unique = (f"x{n}" for n in itertools.count())  # Factors that no other array has.

    def format_term(layout: str, _: Any) -> str:
        factors = {"b": "b", "t": "t", "k": "h", "h": "(h g)" if is_grouped else "h"}
        factors |= {"s": "s"} if "d" in layout else {}
        return " ".join(f"m{n}" if n.isdigit() else factors.get(n) or next(unique) for n in layout)

    terms = (", ".join(jax.tree.leaves(map_with_layout(format_term, x))) for x in (arrays, results))
    return {"sharding_rule": " -> ".join(terms)} | ({"g": heads // key_heads} if is_grouped else {})
