"""Modules for Flax nnx."""

from typing import TYPE_CHECKING

from jaxdrop._flax.conversion import ConversionReport
from jaxdrop._flax.rnn import make_missing_attribute_error
from jaxdrop.nnx._accelerate import accelerate
from jaxdrop.nnx._attention import AttentionFn, attention_fn
from jaxdrop.nnx._cell import DropoutCell
from jaxdrop.nnx._convert import conversion_report, convert
from jaxdrop.nnx._depth import StochasticDepth
from jaxdrop.nnx._layer import RngSource
from jaxdrop.nnx._modules import (
    AlphaDropout,
    ConcreteDropout,
    DropBlock,
    Dropout,
    DropPath,
    GaussianDropout,
    GaussianNoise,
    SpatialDropout,
    TokenDropout,
    WordDropout,
    Zoneout,
)
from jaxdrop.nnx._rnn import RNN
from jaxdrop.nnx._sampler import sampler
from jaxdrop.nnx._step import DropoutStep, set_step
from jaxdrop.nnx._wrappers import DropConnect, InputDropout, WeightNoise

__all__ = [
    "RNN",
    "AlphaDropout",
    "AttentionFn",
    "ConcreteDropout",
    "ConversionReport",
    "DropBlock",
    "DropConnect",
    "DropPath",
    "Dropout",
    "DropoutCell",
    "DropoutStep",
    "GaussianDropout",
    "GaussianNoise",
    "InputDropout",
    "RngSource",
    "SpatialDropout",
    "StochasticDepth",
    "TokenDropout",
    "WeightNoise",
    "WordDropout",
    "Zoneout",
    "accelerate",
    "attention_fn",
    "conversion_report",
    "convert",
    "sampler",
    "set_step",
]

if not TYPE_CHECKING:  # A type checker would otherwise accept any name.

    def __getattr__(name: str) -> None:
        raise make_missing_attribute_error(__name__, name)
