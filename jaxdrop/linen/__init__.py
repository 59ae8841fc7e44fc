"""Modules for Flax linen."""

from typing import TYPE_CHECKING

from jaxdrop._flax.conversion import ConversionReport
from jaxdrop._flax.rnn import make_missing_attribute_error
from jaxdrop.linen._attention import AttentionFn, attention_fn
from jaxdrop.linen._cell import DropoutCell
from jaxdrop.linen._convert import convert
from jaxdrop.linen._depth import StochasticDepth
from jaxdrop.linen._modules import (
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
from jaxdrop.linen._report import conversion_report
from jaxdrop.linen._rnn import RNN
from jaxdrop.linen._sampler import sampler
from jaxdrop.linen._step import STEP_COLLECTION, set_step
from jaxdrop.linen._wrappers import DropConnect, InputDropout, WeightNoise

__all__ = [
    "RNN",
    "STEP_COLLECTION",
    "AlphaDropout",
    "AttentionFn",
    "ConcreteDropout",
    "ConversionReport",
    "DropBlock",
    "DropConnect",
    "DropPath",
    "Dropout",
    "DropoutCell",
    "GaussianDropout",
    "GaussianNoise",
    "InputDropout",
    "SpatialDropout",
    "StochasticDepth",
    "TokenDropout",
    "WeightNoise",
    "WordDropout",
    "Zoneout",
    "attention_fn",
    "conversion_report",
    "convert",
    "sampler",
    "set_step",
]

if not TYPE_CHECKING:  # A type checker would otherwise accept any name.

    def __getattr__(name: str) -> None:
        raise make_missing_attribute_error(__name__, name)
