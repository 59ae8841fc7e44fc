"""The linen module of each function on arrays."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import ClassVar, Literal, overload

from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike

from jaxdrop._core.arguments import Flag
from jaxdrop._core.axes import Axes, NoiseShape
from jaxdrop._core.rate import Rate, Step
from jaxdrop._core.results import Masked, Noisy, Selected
from jaxdrop._flax import call as _layers
from jaxdrop._variants.alpha import SELU_SATURATION
from jaxdrop._variants.dropout import Rescale
from jaxdrop.linen._layer import Stochastic, UnaryLayer, call


class Dropout(UnaryLayer[Masked[Array]], nn.Dropout):
    """Sets each element to 0 with probability `rate`. A subclass of Flax's `Dropout`.

    It calls `jaxdrop.dropout`.

    Attributes:
        rate: The probability of dropping, or a schedule: see `set_step`.
        broadcast_dims: Axes along which one draw is shared.
        noise_shape: The draw's shape, as another way to share it. None stands for a whole axis.
        rescale: "train" divides by `1 - rate` in training, "eval" multiplies by it in evaluation,
            and "none" does neither.
        deterministic: True to evaluate. Give it here or on the call.
        rng_collection: The stream that keys come from.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> layer = jaxdrop.linen.Dropout(0.2, deterministic=False)
    >>> x = jnp.ones(100)
    >>> output = layer.apply({}, x, rngs={"dropout": jax.random.key(0)})
    >>> jnp.unique(output).tolist()
    [0.0, 1.25]
    """

    spec = _layers.DROPOUT
    rate: Rate  # pyright: ignore[reportIncompatibleVariableOverride]
    _: KW_ONLY
    noise_shape: NoiseShape = None
    rescale: Rescale = "train"


class AlphaDropout(UnaryLayer[Masked[Array]], Stochastic):
    """Dropout that keeps mean 0 and variance 1, for self-normalising networks.

    It calls `jaxdrop.alpha_dropout`.

    Attributes:
        rate: The probability of dropping, below 1, or a schedule.
        broadcast_dims: Axes along which one draw is shared.
        noise_shape: The draw's shape, as another way to share it. None stands for a whole axis.
        saturation: What a dropped element becomes. By default, SELU's lower limit.
        deterministic, rng_collection: As for `Dropout`.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> layer = jaxdrop.linen.AlphaDropout(0.3, deterministic=False)
    >>> x = jax.random.normal(jax.random.key(1), (100, 100))
    >>> output = layer.apply({}, x, rngs={"dropout": jax.random.key(0)})
    >>> round(float(output.std()), 1)
    1.0
    """

    spec = _layers.ALPHA_DROPOUT
    rate: Rate
    _: KW_ONLY
    broadcast_dims: Axes = ()
    noise_shape: NoiseShape = None
    saturation: float = SELU_SATURATION


class GaussianDropout(UnaryLayer[Noisy[Array]], Stochastic):
    """Multiplies by normal noise of mean 1 and variance `rate / (1 - rate)`.

    It calls `jaxdrop.gaussian_dropout`.

    Attributes:
        rate: A number below 1, or a schedule.
        broadcast_dims: Axes along which one draw is shared.
        noise_shape: The draw's shape, as another way to share it. None stands for a whole axis.
        deterministic, rng_collection: As for `Dropout`.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> layer = jaxdrop.linen.GaussianDropout(0.2, deterministic=False)
    >>> x = jnp.ones((100, 100))
    >>> output = layer.apply({}, x, rngs={"dropout": jax.random.key(0)})
    >>> round(float(output.std()), 1)
    0.5
    """

    spec = _layers.GAUSSIAN_DROPOUT
    rate: Rate
    _: KW_ONLY
    broadcast_dims: Axes = ()
    noise_shape: NoiseShape = None


class GaussianNoise(UnaryLayer[Noisy[Array]], Stochastic):
    """Adds normal noise of mean 0.

    It calls `jaxdrop.gaussian_noise`.

    Attributes:
        stddev: The standard deviation, or a schedule. On a call, `rate=` replaces it.
        broadcast_dims: Axes along which one draw is shared.
        noise_shape: The draw's shape, as another way to share it. None stands for a whole axis.
        deterministic, rng_collection: As for `Dropout`.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> layer = jaxdrop.linen.GaussianNoise(3.0, deterministic=False)
    >>> x = jnp.ones((100, 100))
    >>> output = layer.apply({}, x, rngs={"dropout": jax.random.key(0)})
    >>> round(float(output.std()))
    3
    """

    spec = _layers.GAUSSIAN_NOISE
    stddev: Rate
    _: KW_ONLY
    broadcast_dims: Axes = ()
    noise_shape: NoiseShape = None


class SpatialDropout(UnaryLayer[Masked[Array]], Stochastic):
    """Drops whole channels: one draw for each example and channel.

    It calls `jaxdrop.spatial_dropout`.

    Attributes:
        rate: The probability of dropping, or a schedule: see `set_step`.
        channel_axis: Where the channels are.
        batch_axis: Where the examples are, or None for one example.
        rescale: "train" divides by `1 - rate` in training, "eval" multiplies by it in evaluation,
            and "none" does neither.
        deterministic, rng_collection: As for `Dropout`.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> layer = jaxdrop.linen.SpatialDropout(0.5, deterministic=False)
    >>> x = jnp.ones((16, 3, 3, 8))
    >>> output = layer.apply({}, x, rngs={"dropout": jax.random.key(0)})
    >>> jnp.unique(output.sum((1, 2))).tolist()
    [0.0, 18.0]
    """

    spec = _layers.SPATIAL_DROPOUT
    rate: Rate
    _: KW_ONLY
    channel_axis: int = -1
    batch_axis: int | None = 0
    rescale: Rescale = "train"


class DropPath(UnaryLayer[Masked[Array]], Stochastic):
    """Drops whole examples from a residual branch.

    It calls `jaxdrop.drop_path`.

    Attributes:
        rate: The probability of dropping, or a schedule: see `set_step`.
        batch_axis: Where the examples are, or None for one draw in all.
        rescale: "train" divides by `1 - rate` in training, "eval" multiplies by it in evaluation,
            and "none" does neither.
        deterministic, rng_collection: As for `Dropout`.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> layer = jaxdrop.linen.DropPath(0.5, deterministic=False)
    >>> x = jnp.ones((100, 8))
    >>> output = layer.apply({}, x, rngs={"dropout": jax.random.key(0)})
    >>> jnp.unique(output.sum(1)).tolist()
    [0.0, 16.0]
    """

    spec = _layers.DROP_PATH
    rate: Rate
    _: KW_ONLY
    batch_axis: int | None = 0
    rescale: Rescale = "train"


class DropBlock(UnaryLayer[Masked[Array]], Stochastic):
    """Drops whole blocks inside each feature map.

    It calls `jaxdrop.drop_block`.

    Attributes:
        rate: The fraction of each map that is dropped on average, or a schedule.
        block_size: One size, or one for each spatial axis.
        channel_axis: Where the channels are.
        batch_axis: Where the examples are, or None for one example.
        deterministic, rng_collection: As for `Dropout`.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> layer = jaxdrop.linen.DropBlock(0.2, block_size=5, deterministic=False)
    >>> x = jnp.ones((16, 14, 14, 32))
    >>> output = layer.apply({}, x, rngs={"dropout": jax.random.key(0)})
    >>> round(float((output == 0).mean()), 1)
    0.2
    """

    spec = _layers.DROP_BLOCK
    rate: Rate
    _: KW_ONLY
    block_size: int | Sequence[int]
    channel_axis: int = -1
    batch_axis: int | None = 0


class TokenDropout(UnaryLayer[Selected], Stochastic):
    """Keeps a random subset of each example's tokens, in order and unscaled.

    It calls `jaxdrop.token_dropout`.

    Attributes:
        rate: The fraction of tokens to drop. Under jit, a schedule needs a static `step=`.
        axis: Where the tokens are.
        num_prefix: How many leading tokens, such as a class token, are always kept.
        deterministic, rng_collection: As for `Dropout`.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> layer = jaxdrop.linen.TokenDropout(0.5, num_prefix=1, deterministic=False)
    >>> x = jnp.ones((2, 197, 8))
    >>> output = layer.apply({}, x, rngs={"dropout": jax.random.key(0)})
    >>> output.shape
    (2, 99, 8)
    """

    spec = _layers.TOKEN_DROPOUT
    rate: Rate
    _: KW_ONLY
    axis: int = 1
    num_prefix: int = 0


class ConcreteDropout(UnaryLayer[Masked[Array]], Stochastic):
    """Dropout with a soft mask, so that the rate has a gradient.

    It calls `jaxdrop.concrete_dropout`.

    Attributes:
        rate: The probability of dropping. Pass a learned one as `rate=` on the call.
        temperature: The lower it is, the nearer the mask is to 0 or 1.
        broadcast_dims: Axes along which one draw is shared.
        deterministic, rng_collection: As for `Dropout`.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> layer = jaxdrop.linen.ConcreteDropout(0.3, deterministic=False)
    >>> x = jnp.ones((100, 100))
    >>> output = layer.apply({}, x, rngs={"dropout": jax.random.key(0)})
    >>> round(float(output.mean()), 1)
    1.0
    """

    spec = _layers.CONCRETE_DROPOUT
    rate: Rate
    _: KW_ONLY
    temperature: float = 0.1
    broadcast_dims: Axes = ()


class Zoneout(Stochastic):
    """Keeps a recurrent state's old value where dropped. For a whole cell, see `DropoutCell`.

    It calls `jaxdrop.zoneout`.

    Attributes:
        rate: The probability of keeping the old value, or a schedule.
        broadcast_dims: Axes along which one draw is shared.
        deterministic, rng_collection: As for `Dropout`.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> layer = jaxdrop.linen.Zoneout(0.25, deterministic=False)
    >>> new, old = jnp.ones(100), jnp.zeros(100)
    >>> output = layer.apply({}, new, old, rngs={"dropout": jax.random.key(0)})
    >>> jnp.unique(output).tolist()
    [0.0, 1.0]
    """

    spec: ClassVar[_layers.LayerSpec] = _layers.ZONEOUT
    rate: Rate
    _: KW_ONLY
    broadcast_dims: Axes = ()

    @overload
    def __call__(
        self,
        new: ArrayLike,
        old: ArrayLike,
        deterministic: Flag | None = None,
        rng: Array | None = None,
        *,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: Literal[False] = False,
    ) -> Array: ...

    @overload
    def __call__(
        self,
        new: ArrayLike,
        old: ArrayLike,
        deterministic: Flag | None = None,
        rng: Array | None = None,
        *,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: Literal[True],
    ) -> Masked[Array]: ...

    @overload
    def __call__(
        self,
        new: ArrayLike,
        old: ArrayLike,
        deterministic: Flag | None = None,
        rng: Array | None = None,
        *,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: bool,
    ) -> Array | Masked[Array]: ...

    def __call__(
        self,
        new: ArrayLike,
        old: ArrayLike,
        deterministic: Flag | None = None,
        rng: Array | None = None,
        *,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: bool = False,
    ) -> Array | Masked[Array]:
        """Returns `new` where kept and `old` where dropped. The rest is as for `Dropout`."""
        return call(self.spec, self, (new, old), deterministic, rng, rate, step, return_mask)


class WordDropout(Stochastic):
    """Replaces each integer, such as a word or a class label, with probability `rate`.

    It calls `jaxdrop.word_dropout`.

    Attributes:
        rate: The probability of replacing, or a schedule.
        replacement: The id of the unknown token or of the null label.
        broadcast_dims, deterministic, rng_collection: As for `Dropout`.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> layer = jaxdrop.linen.WordDropout(0.5, replacement=1, deterministic=False)
    >>> jnp.unique(layer.apply({}, jnp.full(100, 7), rngs=jax.random.key(0))).tolist()
    [1, 7]
    """

    spec: ClassVar[_layers.LayerSpec] = _layers.WORD_DROPOUT
    rate: Rate
    _: KW_ONLY
    replacement: int
    broadcast_dims: Axes = ()

    @overload
    def __call__(
        self,
        inputs: ArrayLike,
        deterministic: Flag | None = None,
        rng: Array | None = None,
        *,
        protect: ArrayLike | None = None,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: Literal[False] = False,
    ) -> Array: ...

    @overload
    def __call__(
        self,
        inputs: ArrayLike,
        deterministic: Flag | None = None,
        rng: Array | None = None,
        *,
        protect: ArrayLike | None = None,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: Literal[True],
    ) -> Masked[Array]: ...

    @overload
    def __call__(
        self,
        inputs: ArrayLike,
        deterministic: Flag | None = None,
        rng: Array | None = None,
        *,
        protect: ArrayLike | None = None,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: bool,
    ) -> Array | Masked[Array]: ...

    def __call__(
        self,
        inputs: ArrayLike,
        deterministic: Flag | None = None,
        rng: Array | None = None,
        *,
        protect: ArrayLike | None = None,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: bool = False,
    ) -> Array | Masked[Array]:
        """Returns the ids, with some replaced.

        Args:
            inputs: An array of integers.
            protect: Booleans that are True where nothing may be dropped, such as `ids == pad_id`.
            deterministic, rng, rate, step, return_mask: As for `Dropout`.
        """
        return call(
            self.spec, self, (inputs,), deterministic, rng, rate, step, return_mask, protect=protect
        )
