"""Deals a site's axes out to the examples, heads, queries and keys of `attention`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from jaxdrop._accelerate.graph import Unproven
from jaxdrop._accelerate.layout import Group, Placed, flat, size_of


class Roles(NamedTuple):
    mapped: tuple[Group, ...]  # One for each dimension of a batch of dropout keys.
    batch: Group
    heads: Group
    key_heads: Group  # The first of `heads`. The others share their keys and values.
    queries: Group
    keys: Group

    @property
    def of_weights(self) -> tuple[Group, ...]:
        return *self.mapped, self.batch, self.heads, self.queries, self.keys

    @property
    def of_queries(self) -> tuple[Group, ...]:
        return *self.mapped, self.batch, self.queries, self.heads

    @property
    def of_keys(self) -> tuple[Group, ...]:
        return *self.mapped, self.batch, self.keys, self.key_heads


def deal(
    axes: Group,
    keys: Group,
    by_key: Sequence[Placed],
    others: Sequence[Placed],
    mask: Placed | None,
    mapped: tuple[Group, ...],
) -> Roles:
    """Returns roles in which every group wholly shares the dropout mask, or wholly does not.

    Args:
        axes: Those of the weights.
        keys: Those of the softmax.
        by_key: The keys and the values.
        others: The biases and conditions, which stay smallest if they too span whole groups.
        mask: The dropout mask.
        mapped: The mask's axes along which each element has a PRNG key of its own.
    """
    keys, drawn = flat(keys), set(mask.axes if mask else ())
    if mask and (not drawn >= set(keys) or set(keys) & set(flat(*mapped))):
        raise Unproven("its dropout mask is not drawn for all of a query's keys at once")
    rest = [axis for axis in flat(axes) if axis not in (*keys, *flat(*mapped))]
    shared = [axis for axis in rest if any(axis in x.axes for x in by_key)]
    alike = defaultdict(list)
    for axis in rest:
        if axis not in shared:
            alike[axis in drawn, *(axis in x.axes for x in others)].append(axis)
    queries = max(alike.values(), key=size_of, default=[])
    outer = shared + [axis for axis in rest if axis not in (*shared, *queries)]
    batch = [axis for axis in outer if (axis in drawn) != (outer[-1] in drawn)]
    batch = batch or (shared[:1] if len(outer) > 1 else [])
    heads = [axis for axis in outer if axis not in batch]
    key_heads = [axis for axis in heads if axis in shared]
    return Roles(mapped, tuple(batch), tuple(heads), tuple(key_heads), tuple(queries), keys)
