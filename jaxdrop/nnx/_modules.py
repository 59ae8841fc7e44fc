"""The nnx module of each function on arrays."""

from collections.abc import Sequence
from typing import Literal, overload

from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxdrop._core.arguments import Flag
from jaxdrop._core.axes import Axes, NoiseShape
from jaxdrop._core.rate import Rate, Step
from jaxdrop._core.results import Masked, Noisy, Selected
from jaxdrop._flax import call as _layers
from jaxdrop._variants.alpha import SELU_SATURATION
from jaxdrop._variants.dropout import Rescale
from jaxdrop.nnx._layer import Layer, RngSource, UnaryLayer


class Dropout(UnaryLayer[Masked[Array]], nnx.Dropout):
    """Sets each element to 0 with probability `rate`. A subclass of Flax's `Dropout`.

    It calls `jaxdrop.dropout`.

    Args:
        rate: The probability of dropping, or a schedule: see `set_step`.
        broadcast_dims: Axes along which one draw is shared.
        noise_shape: The draw's shape, as another way to share it. None stands for a whole axis.
        rescale: "train" divides by `1 - rate` in training, "eval" multiplies by it in evaluation,
            and "none" does neither.
        deterministic: True to evaluate. `train()`, `eval()` and `nnx.view` set it.
        rng_collection: The stream that keys come from.
        rngs: Where the layer forks its own stream from. Give it here or on the call.

    >>> import jax.numpy as jnp, jaxdrop
    >>> from flax import nnx
    >>> layer = jaxdrop.nnx.Dropout(0.2, rngs=nnx.Rngs(0))
    >>> x = jnp.ones(100)
    >>> jnp.unique(layer(x)).tolist()
    [0.0, 1.25]
    """

    spec = _layers.DROPOUT

    def __init__(
        self,
        rate: Rate,
        *,
        broadcast_dims: Axes = (),
        noise_shape: NoiseShape = None,
        rescale: Rescale = "train",
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: RngSource | None = None,
    ) -> None:
        options = {"broadcast_dims": broadcast_dims, "noise_shape": noise_shape, "rescale": rescale}
        super().__init__(rate, options, deterministic, rng_collection, rngs)


class AlphaDropout(UnaryLayer[Masked[Array]]):
    """Dropout that keeps mean 0 and variance 1, for self-normalising networks.

    It calls `jaxdrop.alpha_dropout`.

    Args:
        rate: The probability of dropping, below 1, or a schedule.
        broadcast_dims: Axes along which one draw is shared.
        noise_shape: The draw's shape, as another way to share it. None stands for a whole axis.
        saturation: What a dropped element becomes. By default, SELU's lower limit.
        deterministic, rng_collection, rngs: As for `Dropout`.

    >>> import jax, jax.numpy as jnp, jaxdrop
    >>> from flax import nnx
    >>> layer = jaxdrop.nnx.AlphaDropout(0.3, rngs=nnx.Rngs(0))
    >>> x = jax.random.normal(jax.random.key(1), (100, 100))
    >>> round(float(layer(x).std()), 1)
    1.0
    """

    spec = _layers.ALPHA_DROPOUT

    def __init__(
        self,
        rate: Rate,
        *,
        broadcast_dims: Axes = (),
        noise_shape: NoiseShape = None,
        saturation: float = SELU_SATURATION,
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: RngSource | None = None,
    ) -> None:
        options = {
            "broadcast_dims": broadcast_dims,
            "noise_shape": noise_shape,
            "saturation": saturation,
        }
        super().__init__(rate, options, deterministic, rng_collection, rngs)


class GaussianDropout(UnaryLayer[Noisy[Array]]):
    """Multiplies by normal noise of mean 1 and variance `rate / (1 - rate)`.

    It calls `jaxdrop.gaussian_dropout`.

    Args:
        rate: A number below 1, or a schedule.
        broadcast_dims: Axes along which one draw is shared.
        noise_shape: The draw's shape, as another way to share it. None stands for a whole axis.
        deterministic, rng_collection, rngs: As for `Dropout`.

    >>> import jax.numpy as jnp, jaxdrop
    >>> from flax import nnx
    >>> layer = jaxdrop.nnx.GaussianDropout(0.2, rngs=nnx.Rngs(0))
    >>> x = jnp.ones((100, 100))
    >>> round(float(layer(x).std()), 1)
    0.5
    """

    spec = _layers.GAUSSIAN_DROPOUT

    def __init__(
        self,
        rate: Rate,
        *,
        broadcast_dims: Axes = (),
        noise_shape: NoiseShape = None,
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: RngSource | None = None,
    ) -> None:
        options = {"broadcast_dims": broadcast_dims, "noise_shape": noise_shape}
        super().__init__(rate, options, deterministic, rng_collection, rngs)


class GaussianNoise(UnaryLayer[Noisy[Array]]):
    """Adds normal noise of mean 0.

    It calls `jaxdrop.gaussian_noise`.

    Args:
        stddev: The standard deviation, or a schedule. On a call, `rate=` replaces it.
        broadcast_dims: Axes along which one draw is shared.
        noise_shape: The draw's shape, as another way to share it. None stands for a whole axis.
        deterministic, rng_collection, rngs: As for `Dropout`.

    >>> import jax.numpy as jnp, jaxdrop
    >>> from flax import nnx
    >>> layer = jaxdrop.nnx.GaussianNoise(3.0, rngs=nnx.Rngs(0))
    >>> x = jnp.ones((100, 100))
    >>> round(float(layer(x).std()))
    3
    """

    spec = _layers.GAUSSIAN_NOISE

    def __init__(
        self,
        stddev: Rate,
        *,
        broadcast_dims: Axes = (),
        noise_shape: NoiseShape = None,
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: RngSource | None = None,
    ) -> None:
        options = {"broadcast_dims": broadcast_dims, "noise_shape": noise_shape}
        super().__init__(stddev, options, deterministic, rng_collection, rngs)


class SpatialDropout(UnaryLayer[Masked[Array]]):
    """Drops whole channels: one draw for each example and channel.

    It calls `jaxdrop.spatial_dropout`.

    Args:
        rate: The probability of dropping, or a schedule: see `set_step`.
        channel_axis: Where the channels are.
        batch_axis: Where the examples are, or None for one example.
        rescale: "train" divides by `1 - rate` in training, "eval" multiplies by it in evaluation,
            and "none" does neither.
        deterministic, rng_collection, rngs: As for `Dropout`.

    >>> import jax.numpy as jnp, jaxdrop
    >>> from flax import nnx
    >>> layer = jaxdrop.nnx.SpatialDropout(0.5, rngs=nnx.Rngs(0))
    >>> x = jnp.ones((16, 3, 3, 8))
    >>> jnp.unique(layer(x).sum((1, 2))).tolist()
    [0.0, 18.0]
    """

    spec = _layers.SPATIAL_DROPOUT

    def __init__(
        self,
        rate: Rate,
        *,
        channel_axis: int = -1,
        batch_axis: int | None = 0,
        rescale: Rescale = "train",
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: RngSource | None = None,
    ) -> None:
        options = {"channel_axis": channel_axis, "batch_axis": batch_axis, "rescale": rescale}
        super().__init__(rate, options, deterministic, rng_collection, rngs)


class DropPath(UnaryLayer[Masked[Array]]):
    """Drops whole examples from a residual branch.

    It calls `jaxdrop.drop_path`.

    Args:
        rate: The probability of dropping, or a schedule: see `set_step`.
        batch_axis: Where the examples are, or None for one draw in all.
        rescale: "train" divides by `1 - rate` in training, "eval" multiplies by it in evaluation,
            and "none" does neither.
        deterministic, rng_collection, rngs: As for `Dropout`.

    >>> import jax.numpy as jnp, jaxdrop
    >>> from flax import nnx
    >>> layer = jaxdrop.nnx.DropPath(0.5, rngs=nnx.Rngs(0))
    >>> x = jnp.ones((100, 8))
    >>> jnp.unique(layer(x).sum(1)).tolist()
    [0.0, 16.0]
    """

    spec = _layers.DROP_PATH

    def __init__(
        self,
        rate: Rate,
        *,
        batch_axis: int | None = 0,
        rescale: Rescale = "train",
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: RngSource | None = None,
    ) -> None:
        options = {"batch_axis": batch_axis, "rescale": rescale}
        super().__init__(rate, options, deterministic, rng_collection, rngs)


class DropBlock(UnaryLayer[Masked[Array]]):
    """Drops whole blocks inside each feature map.

    It calls `jaxdrop.drop_block`.

    Args:
        rate: The fraction of each map that is dropped on average, or a schedule.
        block_size: One size, or one for each spatial axis.
        channel_axis: Where the channels are.
        batch_axis: Where the examples are, or None for one example.
        deterministic, rng_collection, rngs: As for `Dropout`.

    >>> import jax.numpy as jnp, jaxdrop
    >>> from flax import nnx
    >>> layer = jaxdrop.nnx.DropBlock(0.2, block_size=5, rngs=nnx.Rngs(0))
    >>> x = jnp.ones((16, 14, 14, 32))
    >>> round(float((layer(x) == 0).mean()), 1)
    0.2
    """

    spec = _layers.DROP_BLOCK

    def __init__(
        self,
        rate: Rate,
        *,
        block_size: int | Sequence[int],
        channel_axis: int = -1,
        batch_axis: int | None = 0,
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: RngSource | None = None,
    ) -> None:
        options = {"block_size": block_size, "channel_axis": channel_axis, "batch_axis": batch_axis}
        super().__init__(rate, options, deterministic, rng_collection, rngs)


class TokenDropout(UnaryLayer[Selected]):
    """Keeps a random subset of each example's tokens, in order and unscaled.

    It calls `jaxdrop.token_dropout`.

    Args:
        rate: The fraction of tokens to drop. Under jit, a schedule needs a static `step=`.
        axis: Where the tokens are.
        num_prefix: How many leading tokens, such as a class token, are always kept.
        deterministic, rng_collection, rngs: As for `Dropout`.

    >>> import jax.numpy as jnp, jaxdrop
    >>> from flax import nnx
    >>> layer = jaxdrop.nnx.TokenDropout(0.5, num_prefix=1, rngs=nnx.Rngs(0))
    >>> x = jnp.ones((2, 197, 8))
    >>> layer(x).shape
    (2, 99, 8)
    """

    spec = _layers.TOKEN_DROPOUT

    def __init__(
        self,
        rate: Rate,
        *,
        axis: int = 1,
        num_prefix: int = 0,
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: RngSource | None = None,
    ) -> None:
        options = {"axis": axis, "num_prefix": num_prefix}
        super().__init__(rate, options, deterministic, rng_collection, rngs)


class ConcreteDropout(UnaryLayer[Masked[Array]]):
    """Dropout with a soft mask, so that the rate has a gradient.

    It calls `jaxdrop.concrete_dropout`.

    Args:
        rate: The probability of dropping. A learned one is an `nnx.Param`, or `rate=` on the call.
        temperature: The lower it is, the nearer the mask is to 0 or 1.
        broadcast_dims: Axes along which one draw is shared.
        deterministic, rng_collection, rngs: As for `Dropout`.

    >>> import jax.numpy as jnp, jaxdrop
    >>> from flax import nnx
    >>> layer = jaxdrop.nnx.ConcreteDropout(0.3, rngs=nnx.Rngs(0))
    >>> x = jnp.ones((100, 100))
    >>> round(float(layer(x).mean()), 1)
    1.0
    """

    spec = _layers.CONCRETE_DROPOUT

    def __init__(
        self,
        rate: Rate,
        *,
        temperature: float = 0.1,
        broadcast_dims: Axes = (),
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: RngSource | None = None,
    ) -> None:
        options = {"temperature": temperature, "broadcast_dims": broadcast_dims}
        super().__init__(rate, options, deterministic, rng_collection, rngs)


class Zoneout(Layer):
    """Keeps a recurrent state's old value where dropped. For a whole cell, see `DropoutCell`.

    It calls `jaxdrop.zoneout`.

    Args:
        rate: The probability of keeping the old value, or a schedule.
        broadcast_dims: Axes along which one draw is shared.
        deterministic, rng_collection, rngs: As for `Dropout`.

    >>> import jax.numpy as jnp, jaxdrop
    >>> from flax import nnx
    >>> layer = jaxdrop.nnx.Zoneout(0.25, rngs=nnx.Rngs(0))
    >>> new, old = jnp.ones(100), jnp.zeros(100)
    >>> jnp.unique(layer(new, old)).tolist()
    [0.0, 1.0]
    """

    spec = _layers.ZONEOUT

    def __init__(
        self,
        rate: Rate,
        *,
        broadcast_dims: Axes = (),
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: RngSource | None = None,
    ) -> None:
        options = {"broadcast_dims": broadcast_dims}
        super().__init__(rate, options, deterministic, rng_collection, rngs)

    @overload
    def __call__(
        self,
        new: ArrayLike,
        old: ArrayLike,
        *,
        deterministic: Flag | None = None,
        rngs: RngSource | Array | None = None,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: Literal[False] = False,
    ) -> Array: ...

    @overload
    def __call__(
        self,
        new: ArrayLike,
        old: ArrayLike,
        *,
        deterministic: Flag | None = None,
        rngs: RngSource | Array | None = None,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: Literal[True],
    ) -> Masked[Array]: ...

    @overload
    def __call__(
        self,
        new: ArrayLike,
        old: ArrayLike,
        *,
        deterministic: Flag | None = None,
        rngs: RngSource | Array | None = None,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: bool,
    ) -> Array | Masked[Array]: ...

    def __call__(
        self,
        new: ArrayLike,
        old: ArrayLike,
        *,
        deterministic: Flag | None = None,
        rngs: RngSource | Array | None = None,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: bool = False,
    ) -> Array | Masked[Array]:
        """Returns `new` where kept and `old` where dropped. The rest is as for `Dropout`."""
        return self._call((new, old), deterministic, rngs, rate, step, return_mask)


class WordDropout(Layer):
    """Replaces each integer, such as a word or a class label, with probability `rate`.

    It calls `jaxdrop.word_dropout`.

    Args:
        rate: The probability of replacing, or a schedule.
        replacement: The id of the unknown token or of the null label.
        broadcast_dims, deterministic, rng_collection, rngs: As for `Dropout`.

    >>> import jax.numpy as jnp, jaxdrop
    >>> from flax import nnx
    >>> layer = jaxdrop.nnx.WordDropout(0.5, replacement=1, rngs=nnx.Rngs(0))
    >>> jnp.unique(layer(jnp.full(100, 7))).tolist()
    [1, 7]
    """

    spec = _layers.WORD_DROPOUT

    def __init__(
        self,
        rate: Rate,
        *,
        replacement: int,
        broadcast_dims: Axes = (),
        deterministic: bool | None = False,
        rng_collection: str = "dropout",
        rngs: RngSource | None = None,
    ) -> None:
        options = {"replacement": replacement, "broadcast_dims": broadcast_dims}
        super().__init__(rate, options, deterministic, rng_collection, rngs)

    @overload
    def __call__(
        self,
        inputs: ArrayLike,
        *,
        protect: ArrayLike | None = None,
        deterministic: Flag | None = None,
        rngs: RngSource | Array | None = None,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: Literal[False] = False,
    ) -> Array: ...

    @overload
    def __call__(
        self,
        inputs: ArrayLike,
        *,
        protect: ArrayLike | None = None,
        deterministic: Flag | None = None,
        rngs: RngSource | Array | None = None,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: Literal[True],
    ) -> Masked[Array]: ...

    @overload
    def __call__(
        self,
        inputs: ArrayLike,
        *,
        protect: ArrayLike | None = None,
        deterministic: Flag | None = None,
        rngs: RngSource | Array | None = None,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: bool,
    ) -> Array | Masked[Array]: ...

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        protect: ArrayLike | None = None,
        deterministic: Flag | None = None,
        rngs: RngSource | Array | None = None,
        rate: Rate | None = None,
        step: Step = None,
        return_mask: bool = False,
    ) -> Array | Masked[Array]:
        """Returns the ids, with some replaced.

        Args:
            inputs: An array of integers.
            protect: Booleans that are True where nothing may be dropped, such as `ids == pad_id`.
            deterministic, rngs, rate, step, return_mask: As for `Dropout`.
        """
        return self._call((inputs,), deterministic, rngs, rate, step, return_mask, protect=protect)
