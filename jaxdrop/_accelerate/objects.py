"""Reads and copies a Python object that is no pytree.

A class may change or refuse what is put into it, so its own ways of access are never used.
"""

import contextlib
import copy
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from typing import Any, Literal

Place = tuple[Literal["item", "attribute", "slot"], Any]  # And its key, name or descriptor.

_BASES = (OrderedDict, defaultdict, dict, list, deque)


def children_of(value: Any, with_attributes: bool) -> dict[Place, Any]:
    """Returns an object's items. An attribute that repeats an item is always among them."""
    items = _items(value)
    if not (items or with_attributes):
        # A container that is not empty may keep its items in an attribute.
        return _attributes(value) if _base(value) and len(value) else {}
    held = set(map(id, items.values()))
    attributes = _attributes(value).items()
    return items | {place: x for place, x in attributes if with_attributes or id(x) in held}


def twin(value: Any) -> Any:
    """Returns a shallow copy of an object."""
    base = _base(value)
    own_copy = getattr(type(value), "__copy__", None)
    knows_best = base is None or own_copy is not getattr(base, "__copy__", None)
    new = copy.copy(value) if knows_best else value
    if new is value:
        if base is None:  # It is its own copy.
            return value
        new = _copied_container(base, value)
    if (attributes := _vars(value)) is value:
        object.__setattr__(new, "__dict__", new)
    elif attributes and _vars(new) is attributes:  # Its `__setstate__` kept what it was given.
        object.__setattr__(new, "__dict__", {})
    has = _attributes(new)
    return filled(new, [each for each in _attributes(value).items() if each[0] not in has])


def filled(value: Any, children: Iterable[tuple[Place, Any]]) -> Any:
    """Puts children into an object, and returns it."""
    for (kind, key), child in children:
        if kind == "item":
            _base(value).__setitem__(value, key, child)
        elif kind == "attribute":
            _vars(value)[key] = child
        else:
            key.__set__(value, child)
    return value


def _copied_container(base: Any, value: Any) -> Any:
    new, items = base.__new__(type(value)), _items(value)
    if base is deque:
        deque.__init__(new, items.values(), value.maxlen)
    elif base is list:
        list.__init__(new, items.values())
    elif base is defaultdict:
        defaultdict.__init__(new, value.default_factory)
    return filled(new, items.items())


def _base(value: Any) -> Any:
    return next((base for base in _BASES if issubclass(type(value), base)), None)


def _items(value: Any) -> dict[Place, Any]:
    if (base := _base(value)) is None:
        return {}
    pairs = base.items(value) if issubclass(base, dict) else enumerate(base.__iter__(value))
    return {("item", key): item for key, item in pairs}


def _attributes(value: Any) -> dict[Place, Any]:
    named = _vars(value)
    is_apart = isinstance(named, dict) and named is not value
    found: dict[Place, Any] = {("attribute", n): x for n, x in named.items()} if is_apart else {}
    for cls in type(value).__mro__:
        for slot in vars(cls).values() if "__slots__" in vars(cls) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # It is not set.
                    found["slot", slot] = slot.__get__(value)
    return found


def _vars(value: Any) -> Any:
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(value, "__dict__")
