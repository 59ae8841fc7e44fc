"""What the linen and nnx modules share. Both import this package before they import Flax."""

import importlib.util

if importlib.util.find_spec("flax") is None:
    raise ModuleNotFoundError(
        "jaxdrop.linen and jaxdrop.nnx need Flax, which is not installed. "
        'Install the `flax` extra of jaxdrop: in a clone, pip install ".[flax]".',
        name="flax",
    )
