"""Fast dropout and fused attention for JAX, and a transform that puts them into any model."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxdrop._accelerate.api import accelerate, acceleration_report
from jaxdrop._accelerate.report import AccelerationReport
from jaxdrop._attention.api import Attended, attention, attention_implementation
from jaxdrop._attention.dropout_mask import attention_keep_mask
from jaxdrop._core.backward import forward_mode
from jaxdrop._core.results import Masked, Noisy, Selected
from jaxdrop._variants.alpha import alpha_dropout
from jaxdrop._variants.concrete import concrete_dropout, concrete_regularizer
from jaxdrop._variants.depth.api import stochastic_depth
from jaxdrop._variants.dropout import apply_mask, dropout, keep_mask
from jaxdrop._variants.gaussian import gaussian_dropout, gaussian_noise
from jaxdrop._variants.structured import drop_block, drop_path, spatial_dropout
from jaxdrop._variants.tokens import token_dropout
from jaxdrop._variants.weights import drop_connect, weight_noise
from jaxdrop._variants.words import word_dropout
from jaxdrop._variants.zoneout import zoneout

if TYPE_CHECKING:
    from jaxdrop import dl4j as dl4j
    from jaxdrop import linen as linen
    from jaxdrop import mc as mc
    from jaxdrop import nnx as nnx
    from jaxdrop import plot as plot
    from jaxdrop import schedules as schedules
    from jaxdrop import typing as typing

__version__ = "0.2.0"

__all__ = [
    "AccelerationReport",
    "Attended",
    "Masked",
    "Noisy",
    "Selected",
    "accelerate",
    "acceleration_report",
    "alpha_dropout",
    "apply_mask",
    "attention",
    "attention_implementation",
    "attention_keep_mask",
    "concrete_dropout",
    "concrete_regularizer",
    "drop_block",
    "drop_connect",
    "drop_path",
    "dropout",
    "forward_mode",
    "gaussian_dropout",
    "gaussian_noise",
    "keep_mask",
    "spatial_dropout",
    "stochastic_depth",
    "token_dropout",
    "weight_noise",
    "word_dropout",
    "zoneout",
]

_SUBMODULES = ("dl4j", "linen", "mc", "nnx", "plot", "schedules", "typing")


def __getattr__(name: str) -> ModuleType:
    """Imports a submodule on first use, so that `import jaxdrop` needs JAX alone."""
    if name in _SUBMODULES:
        return importlib.import_module(f"jaxdrop.{name}")
    raise AttributeError(f"module 'jaxdrop' has no attribute {name!r}")
