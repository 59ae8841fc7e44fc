"""Generates handwritten attention in one of many equivalent patterns, selected by a seed."""

import random

import jax
import jax.numpy as jnp
import numpy as np

from tests.helpers import make_data

KEEP_PROBABILITY = 0.75


class AttentionPattern:
    """Attention on `q` (b, t, k, g, d), `k` (b, s, k, d) and `v` (b, s, k, e)."""

    def __init__(self, seed):
        rng = random.Random(seed)
        choose = rng.choice
        self.sizes = {"b": choose([1, 2, 3]), "k": choose([1, 2, 3]), "g": choose([1, 1, 2])}
        self.sizes |= dict(zip("ts", choose([(9, 9), (9, 9), (6, 11), (12, 7)]), strict=True))
        self.sizes |= {"d": 4, "e": self.sizes["s"]}
        self.layout = "".join(rng.sample("bkgts", 5)) if choose([0, 1]) else "bkgts"
        self.swap_operands = choose([0, 1]), choose([0, 1])
        self.scale_style = choose(
            ["queries", "multiply", "divide", "negative", "heads", "after masking"]
        )
        self.soft_cap = choose([None, None, None, 3.0])
        self.bias_axes = choose([None, None, "bkgts", "kgts", "bs", "ts"])
        self.mask_kind = choose([None, "causal", "window", "bs", "bts", "bkgts", "bt"])
        self.mask_style = choose(
            ["where", "negated", "add", "subtract", "infinite", "argument", "before and after"]
        )
        self.mask_value = choose([-1e9, -1e30, float(np.finfo(np.float32).min)])
        self.is_bias_after_mask = choose([0, 1])
        self.softmax_style = choose(
            ["jax", "jax", "manual", "reciprocal", "log", "merged", "jitted"]
        )
        self.broadcast_axes = choose([None, "", "", "bkg", "b", "kg", "g", "t"])
        self.dropout_style = choose(["where", "multiply", "multiplier", "complement", "one minus"])
        self.factor_axes = choose([None, None, "kg", "bt"])
        if self.scale_style == "after masking":
            self.soft_cap, self.mask_value = None, -1e9
        if self.mask_style == "before and after" or (
            self.is_bias_after_mask and self.mask_value < -1e38
        ):
            self.bias_axes = None

    def __repr__(self):
        return repr(vars(self))

    def make_inputs(self):
        """Returns q, k, v, the bias and the factors, which all get gradients."""
        input_axes = "btkgd", "bskd", "bske", self.bias_axes or "", self.factor_axes or "", "kg"
        return [
            make_data([self.sizes[x] for x in axes], seed=i) for i, axes in enumerate(input_axes)
        ]

    def make_mask_input(self):
        """Returns a mask with some fully masked rows, unless those rows would be NaN."""
        if self.mask_kind in (None, "causal", "window"):
            return None
        attention_mask = np.array(make_data([self.sizes[x] for x in self.mask_kind], seed=7) > -0.5)
        if self.mask_style == "infinite":
            attention_mask[..., 0 if "s" in self.mask_kind else slice(None)] = True
        else:
            attention_mask[(-1, 2) if "t" in self.mask_kind[:2] else -1] = False
        return attention_mask

    def to_weights_layout(self, x, axes):
        """Transposes `x` to the layout of the weights, with size 1 on the axes not in `axes`."""
        x = jnp.einsum(f"{axes}->{''.join(a for a in self.layout if a in axes)}", x)
        return x.reshape([self.sizes[a] if a in axes else 1 for a in self.layout])

    def __call__(self, sample_mask, mask_input, q, k, v, bias, factor, head_scales):
        """`sample_mask(probability, shape)` returns the dropout mask."""
        q = q * 0.5 if self.scale_style == "queries" else q
        x = _contract("btkgd", q, "bskd", k, self.layout, self.swap_operands[0])
        scales = {"multiply": lambda: 0.5 * x, "divide": lambda: x / jnp.sqrt(4.0)}
        scales |= {
            "negative": lambda: -x * 0.5,
            "heads": lambda: x * self.to_weights_layout(head_scales, "kg"),
        }
        x = scales.get(self.scale_style, lambda: x)()
        x = x if self.soft_cap is None else self.soft_cap * jnp.tanh(x / self.soft_cap)
        attention_mask = self._build_attention_mask(mask_input)
        transforms = (
            [lambda x: x + self.to_weights_layout(bias, self.bias_axes)] if self.bias_axes else []
        )
        transforms.insert(
            1 - self.is_bias_after_mask, lambda x: self._apply_attention_mask(x, attention_mask)
        )
        for transform in transforms:
            x = transform(x)
        weights = self._apply_softmax(
            x / 2 if self.scale_style == "after masking" else x, attention_mask
        )
        if self.mask_style == "before and after" and attention_mask is not None:
            weights = jnp.where(attention_mask, weights, 0)
        weights = self._apply_dropout(sample_mask, weights)
        if self.factor_axes:
            weights = weights * self.to_weights_layout(factor, self.factor_axes)
        return _contract(self.layout, weights, "bske", v, "btkge", self.swap_operands[1])

    def _build_attention_mask(self, mask_input):
        if self.mask_kind not in ("causal", "window"):
            return self.mask_kind and self.to_weights_layout(mask_input, self.mask_kind)
        distance = jnp.arange(self.sizes["t"])[:, None] - jnp.arange(self.sizes["s"])[None]
        return self.to_weights_layout(
            distance >= 0 if self.mask_kind == "causal" else abs(distance) < 7, "ts"
        )

    def _apply_attention_mask(self, x, attention_mask):
        if attention_mask is None or self._uses_softmax_where():
            return x
        return {
            "negated": lambda: jnp.where(~attention_mask, self.mask_value, x),
            "add": lambda: x + jnp.where(attention_mask, 0.0, self.mask_value),
            "subtract": lambda: x - (1 - attention_mask.astype(x.dtype)) * -self.mask_value,
            "infinite": lambda: jnp.where(attention_mask, x, -jnp.inf),
        }.get(self.mask_style, lambda: jnp.where(attention_mask, x, self.mask_value))()

    def _uses_softmax_where(self):
        return (
            self.mask_style == "argument" and self.softmax_style == "jax" and self.mask_kind != "bt"
        )

    def _apply_softmax(self, x, attention_mask):
        axis = self.layout.index("s")
        if attention_mask is not None and self._uses_softmax_where():
            return jax.nn.softmax(x, axis, where=attention_mask)
        if self.softmax_style == "merged" and axis > 1:
            return jax.nn.softmax(x.reshape(-1, *x.shape[2:]), axis - 1).reshape(x.shape)
        if self.softmax_style == "jitted":
            return jax.jit(lambda x: jax.nn.softmax(x, axis))(x)
        if self.softmax_style == "log":
            return jnp.exp(jax.nn.log_softmax(x, axis))
        if self.softmax_style not in ("manual", "reciprocal"):
            return jax.nn.softmax(x, axis)
        exponentials = jnp.exp(x - jnp.expand_dims(jax.lax.stop_gradient(x.max(axis)), axis))
        row_sum = exponentials.sum(axis, keepdims=True)
        return (
            exponentials / row_sum
            if self.softmax_style == "manual"
            else (1 / row_sum) * exponentials
        )

    def _apply_dropout(self, sample_mask, weights):
        if self.broadcast_axes is None:
            return weights
        shape = [1 if a in self.broadcast_axes else self.sizes[a] for a in self.layout]
        if self.dropout_style == "complement":
            return (
                jnp.where(sample_mask(1 - KEEP_PROBABILITY, shape), 0, weights) / KEEP_PROBABILITY
            )
        if self.dropout_style == "one minus":
            return (
                weights
                * (1 - sample_mask(1 - KEEP_PROBABILITY, shape).astype(weights.dtype))
                / KEEP_PROBABILITY
            )
        mask = sample_mask(KEEP_PROBABILITY, shape)
        if self.dropout_style == "where":
            return jnp.where(mask, weights / KEEP_PROBABILITY, 0)
        mask = mask.astype(weights.dtype)
        return (
            mask * weights / KEEP_PROBABILITY
            if self.dropout_style == "multiply"
            else weights * (mask / KEEP_PROBABILITY)
        )


def _contract(x_axes, x, y_axes, y, output_axes, is_swapped):
    if is_swapped:
        return jnp.einsum(f"{y_axes},{x_axes}->{output_axes}", y, x)
    return jnp.einsum(f"{x_axes},{y_axes}->{output_axes}", x, y)
