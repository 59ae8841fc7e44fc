"""Converts jaxdrop's docstrings and classes to the format that mkdocstrings parses."""

import re
from typing import Any

import griffe

# An entry for several arguments, such as "key, rate: As for `dropout`.", with continuation lines.
_SHARED_ENTRY = re.compile(r"^    ((?:\**\w+, )+\**\w+):(.*(?:\n        .*)*)", re.MULTILINE)
_DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
# Flax's source is not parsed, so these are the fields that its linen Dropout has after `rate`.
_FLAX_DROPOUT_FIELDS = [
    ("broadcast_dims", "Axes", "()"),
    ("deterministic", "bool | None", "None"),
    ("rng_collection", "str", '"dropout"'),
]


class DocstringExtension(griffe.Extension):
    """Splits entries that document several arguments, and wraps each doctest in a code block."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text = _SHARED_ENTRY.sub(_split_shared_entry, obj.docstring.value)
            obj.docstring.value = _DOCTEST.sub(r"```pycon\n\g<0>\n```", text)


class ConstructorExtension(griffe.Extension):
    """Gives named tuples and linen modules a signature, by marking them as dataclasses."""

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        bases = set(map(str, cls.bases))
        if "nn.Dropout" in bases:
            inherited_fields = {
                name: griffe.Attribute(name, parent=cls, annotation=annotation, value=default)
                for name, annotation, default in _FLAX_DROPOUT_FIELDS
            }
            cls.members = {"rate": cls.members["rate"]} | inherited_fields | cls.members
        if cls.path.startswith("jaxdrop.linen.") or "NamedTuple" in bases:
            name = griffe.ExprName("dataclasses.dataclass")
            cls.decorators.append(griffe.Decorator(name, lineno=None, endlineno=None))


def _split_shared_entry(entry: re.Match[str]) -> str:
    return "\n".join(f"    {name}:{entry[2]}" for name in entry[1].split(", "))
