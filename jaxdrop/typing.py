"""The type aliases that public signatures use, for annotating your own code.

| Alias | Values |
|---|---|
| `Rate` | A number, a traced scalar, an nnx variable or a `Schedule`. |
| `Schedule` | A function from the step to a rate, such as one of optax's. |
| `Step` | The scalar at which a schedule is evaluated, or None. |
| `Flag` | A boolean, which may be traced. |
| `Axes` | One axis, or a sequence of axes. |
| `NoiseShape` | A shape in which None stands for the data's size on that axis, or None. |
| `Rescale` | `"train"`, `"eval"` or `"none"`. |
| `Select` | A function `(path, leaf) -> bool`, a tree of booleans, or None for the default. |
| `Implementation` | `"xla"`, `"triton"`, `"cudnn"`, or None for the fastest. |
| `Progress` | True for a progress bar, or a function that gets each count of finished samples. |
"""

from jaxdrop._attention.api import Implementation
from jaxdrop._core.arguments import Flag
from jaxdrop._core.axes import Axes, NoiseShape
from jaxdrop._core.rate import Rate, Step
from jaxdrop._core.schedule import Schedule
from jaxdrop._variants.dropout import Rescale
from jaxdrop._variants.weights import Select
from jaxdrop.mc import Progress

__all__ = [
    "Axes",
    "Flag",
    "Implementation",
    "NoiseShape",
    "Progress",
    "Rate",
    "Rescale",
    "Schedule",
    "Select",
    "Step",
]
