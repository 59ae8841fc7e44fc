"""The modules that put dropout on another layer's input or weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import jaxdrop
from tests.helpers import assert_close, assert_same, make_data, make_key

pytestmark = pytest.mark.lenient
SCHEDULE = optax.linear_schedule(0.0, 0.5, 2)
X = np.asarray(make_data((4, 6, 6, 8)))


def test_input_dropout():
    dropped = jaxdrop.drop_path(make_key(), X, 0.5).output
    linen = jaxdrop.linen.InputDropout(nn.Dense(3), jaxdrop.linen.DropPath(0.5))
    variables = linen.init(make_key(), X, deterministic=True)
    expected = nn.Dense(3).apply({"params": variables["params"]["layer"]}, dropped)
    assert_same(linen.apply(variables, X, deterministic=False, rng=make_key()), expected)
    layer = jaxdrop.nnx.InputDropout(nnx.Linear(8, 3, rngs=nnx.Rngs(0)), jaxdrop.nnx.DropPath(0.5))
    assert_same(layer(X, rngs=make_key()), layer.layer(dropped))


def test_linen_drop_connect_masks_weights_and_their_gradient():
    model = jaxdrop.linen.DropConnect(nn.Dense(30), SCHEDULE, deterministic=False)
    variables = jaxdrop.linen.set_step(model.init(make_key(), X), 2)
    kernel = variables["params"]["layer"]["kernel"]

    def loss(params):
        output, masks = model.apply(
            variables | {"params": params}, X, rngs=make_key(), return_mask=True
        )
        return output.sum(), (output, masks[0]["kernel"])

    gradient, (output, mask) = jax.jit(jax.grad(loss, has_aux=True))(variables["params"])
    assert_close(output, X @ jnp.where(mask, 2 * kernel, 0), 1e-2)
    assert_same(gradient["layer"]["kernel"] != 0, mask)
    assert 0.3 < mask.mean() < 0.7


def test_linen_weight_noise_reaches_layers_bound_by_the_parent():
    class Parent(nn.Module):
        @nn.compact
        def __call__(self, x):
            inner = nn.Sequential([nn.Dense(8), nn.Dense(8)])
            return jaxdrop.linen.WeightNoise(inner, 0.1)(
                x, deterministic=False, rng=make_key(), return_mask=True
            )

    first, second = jax.tree.leaves(Parent().apply(Parent().init(make_key(), X), X).noise)
    assert not np.allclose(first, second)


def test_nnx_drop_connect_masks_weights_and_keeps_other_state():
    rngs = nnx.Rngs(0)
    inner = nnx.Sequential(nnx.Linear(8, 30, rngs=rngs), nnx.BatchNorm(30, rngs=rngs))
    model, before = jaxdrop.nnx.DropConnect(inner, 0.5, rngs=rngs), inner.layers[0].kernel[...]

    def loss(model):
        output, masks = model(X, return_mask=True)
        return jnp.sin(output).sum(), masks["layers"][0]["kernel"]

    gradient, mask = nnx.jit(nnx.grad(loss, has_aux=True))(model)
    assert not gradient["layer"]["layers"][0]["kernel"][...][~mask].any()
    assert gradient["layer"]["layers"][0]["kernel"][...][mask].all()
    assert_same(inner.layers[0].kernel[...], before)
    assert inner.layers[1].mean[...].any()
    model.eval()
    assert_same(model(X), inner(X))
    noisy = jaxdrop.nnx.WeightNoise(inner.layers[0], 0.1)
    output, noise = noisy(X, rngs=make_key(), return_mask=True)
    assert_close(output, X @ (before + noise["kernel"]), 1e-2)


def test_select_unboxes_flax_variables():
    params = [
        {"kernel": nn.Partitioned(jnp.ones(9), ("a",))},
        nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(0))),
    ]
    masks = jaxdrop.drop_connect(
        make_key(), params, 0.5, select=lambda path, _: path.endswith("kernel")
    ).mask
    assert len(jax.tree.leaves(masks)) == 2


def make_nnx_wrappers(layer, rate=0.5):
    rngs = nnx.Rngs(1)
    return [
        jaxdrop.nnx.InputDropout(layer, jaxdrop.nnx.Dropout(rate, rngs=rngs)),
        jaxdrop.nnx.DropConnect(layer, rate, rngs=rngs),
        jaxdrop.nnx.WeightNoise(layer, rate, rngs=rngs),
    ]


def make_linen_wrappers(layer, rate=0.5):
    return [
        jaxdrop.linen.InputDropout(layer, jaxdrop.linen.Dropout(rate)),
        jaxdrop.linen.DropConnect(layer, rate),
        jaxdrop.linen.WeightNoise(layer, rate),
    ]


def linear():
    return nnx.Linear(8, 8, rngs=nnx.Rngs(0))


class AnyKeywords(nnx.Module):
    def __init__(self):
        self.linear = linear()

    def __call__(self, x, **kwargs):
        return self.linear(x) + (not kwargs.get("deterministic"))


def test_the_flag_of_an_nnx_call_reaches_everything_inside():
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    inner = [*make_nnx_wrappers(linear()), nnx.Sequential(linear(), dropout), AnyKeywords()]
    inner.append(nnx.Sequential(lambda x: x, inner[1]))
    for model in (outer for layer in inner for outer in make_nnx_wrappers(layer)):
        assert_same(model(X, deterministic=True), linear()(X))
    assert dropout.deterministic is False


def test_a_traced_flag_reaches_everything_inside():
    model = make_nnx_wrappers(nnx.Sequential(linear(), jaxdrop.nnx.Dropout(0.5, rngs=nnx.Rngs(0))))[
        1
    ]
    call = nnx.jit(lambda model, flag: model(X, deterministic=flag))
    assert_close(call(model, True), linear()(X), 1e-5)
    assert np.mean(call(model, False) == 0) == pytest.approx(0.5, abs=0.1)


class LinenKeywords(nn.Module):
    @nn.compact
    def __call__(self, x, **kwargs):
        return nn.Dense(8)(x) + (not kwargs.get("deterministic"))


def test_the_flag_of_a_linen_call_reaches_everything_inside():
    frozen = jaxdrop.linen.DropConnect(nn.Dense(8), 0.5, deterministic=True)
    inner = [
        *make_linen_wrappers(nn.Dense(8)),
        LinenKeywords(),
        frozen,
        nn.Sequential([nn.Dense(8)]),
    ]
    for model in (outer for layer in inner for outer in make_linen_wrappers(layer)):
        variables = model.init(make_key(), X, deterministic=True)
        bias, kernel = jax.tree.leaves(variables)
        assert_close(model.apply(variables, X, deterministic=True), X @ kernel + bias, 1e-5)
    training_layer = frozen.clone(deterministic=False)
    rnn = jaxdrop.linen.RNN(
        jaxdrop.linen.DropoutCell(nn.GRUCell(8), input_rate=0.5, deterministic=False)
    )
    for model in [
        *make_linen_wrappers(training_layer),
        *make_linen_wrappers(nn.Sequential([nn.Dense(8), rnn])),
    ]:
        with pytest.raises(ValueError, match="made with deterministic=False"):
            model.init(make_key(), X, deterministic=True)


def test_one_key_gives_nested_layers_independent_masks():
    ones = jnp.ones(4000)
    linen = jaxdrop.linen.InputDropout(nn.Dropout(0.5), jaxdrop.linen.Dropout(0.5))
    outputs = [linen.apply({}, ones, deterministic=False, rng=make_key())]
    for inner in (jaxdrop.nnx.Dropout(0.5), nnx.Dropout(0.5)):
        model = jaxdrop.nnx.InputDropout(inner, jaxdrop.nnx.Dropout(0.5))
        outputs += [model(ones, rngs=make_key()), model(ones, rngs=nnx.Rngs(0))]
    assert_close([np.mean(output == 4) for output in outputs], [0.25] * 5, 0.02)


class StepRateLayer(nnx.Module):
    def __init__(self):
        self.linear = linear()

    def __call__(self, x, step=0, *, rate=1):
        return self.linear(x) * rate + step


class LinenStepRateLayer(nn.Module):
    @nn.compact
    def __call__(self, x, step=0, *, rate=1):
        return nn.Dense(8)(x) * rate + step


def test_a_layer_keeps_its_own_step_and_rate():
    for layer in (
        StepRateLayer(),
        nnx.Sequential(StepRateLayer()),
        make_nnx_wrappers(StepRateLayer(), 0.0)[1],
    ):
        for model in make_nnx_wrappers(layer, SCHEDULE):
            jaxdrop.nnx.set_step(model, 0)  # The rate is then 0.
            assert_same(model(X, step=100, rate=0.5), StepRateLayer()(X, 100, rate=0.5))
    for model in make_linen_wrappers(LinenStepRateLayer(), SCHEDULE):
        variables = jaxdrop.linen.set_step(model.init(make_key(), X, deterministic=True), 0)
        expected = LinenStepRateLayer().apply(
            {"params": variables["params"]["layer"]}, X, 100, rate=0.5
        )
        actual = model.apply(variables, X, deterministic=False, step=100, rate=0.5, rngs=make_key())
        assert_same(actual, expected)


def test_nested_wrappers_share_a_step_but_not_a_rate():
    def nested(outer, inner):
        return make_nnx_wrappers(make_nnx_wrappers(linear(), inner)[1], outer)[0]

    assert_same(nested(SCHEDULE, SCHEDULE)(X, step=1), nested(0.25, 0.25)(X))
    assert_same(nested(0.1, 0.25)(X, rate=0.5), nested(0.5, 0.25)(X))
    assert_same(
        make_nnx_wrappers(StepRateLayer(), SCHEDULE)[1](X, 100, step=0), StepRateLayer()(X, 100)
    )


class Sowing(nnx.Module):
    def __init__(self):
        self.linear, self.calls = linear(), jnp.zeros(())

    def __call__(self, x):
        self.calls += 1
        self.sow(nnx.Intermediate, "output", output := self.linear(x))
        return output


@pytest.mark.filterwarnings("ignore:Using 'Module.sow:DeprecationWarning")
@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_what_an_nnx_layer_sows_or_stores_is_kept(transform):
    model = jaxdrop.nnx.DropConnect(nnx.Sequential(Sowing()), 0.5, rngs=nnx.Rngs(0))
    outputs = [transform(lambda model: model(X))(model) for _ in range(2)]
    assert_same(nnx.pop(model, nnx.Intermediate), outputs)
    assert model.layer.layers[0].calls == 2
    assert_same(model.layer.layers[0].linear.kernel[...], linear().kernel[...])
    output, captured = nnx.capture(model, nnx.Intermediate)(X)
    assert_same(captured, output)


def test_what_a_linen_layer_sows_is_kept():
    model = jaxdrop.linen.DropConnect(nn.Dense(8), 0.5, deterministic=False)
    output, state = model.apply(
        model.init(make_key(), X), X, rngs=make_key(), capture_intermediates=True
    )
    assert_same(state["intermediates"]["layer"], output)


def test_selecting_nothing_is_an_error():
    def kernels(path, leaf):
        return path.endswith("kernel")

    ids, rngs = jnp.arange(4), nnx.Rngs(0)
    with pytest.raises(ValueError, match=r"chooses none.*'embedding'"):
        jaxdrop.nnx.DropConnect(nnx.Embed(4, 8, rngs=rngs), 0.5, select=kernels, rngs=rngs)(ids)
    with pytest.raises(ValueError, match="chooses none"):
        jaxdrop.nnx.WeightNoise(nnx.Dropout(0.1), 0.5, rngs=rngs)(X)
    model = jaxdrop.linen.DropConnect(nn.Embed(4, 8), 0.5, select=kernels, deterministic=False)
    with pytest.raises(ValueError, match=r"chooses none.*'embedding'"):
        model.apply(model.init(make_key(), ids), ids, rngs=make_key())


def test_stacked_layers_and_attention_keep_their_biases_and_norms():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.LayerNorm()(nn.MultiHeadAttention(2)(x)), None

    stack = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)()
    model, x = jaxdrop.linen.DropConnect(stack, 0.5, deterministic=False), X[0]
    variables = jax.eval_shape(model.init, make_key(), x, None)
    result = jax.eval_shape(
        lambda v: model.apply(v, x, None, rngs=make_key(), return_mask=True), variables
    )
    assert [path[-1].key for path, _ in jax.tree.leaves_with_path(result.mask)] == ["kernel"] * 4


def test_a_wrapped_cell_names_the_remedy():
    for cell in make_nnx_wrappers(nnx.GRUCell(8, 8, rngs=nnx.Rngs(0))):
        with pytest.raises(TypeError, match="Wrap the whole RNN"):
            nnx.RNN(cell)(X[0])
    for cell in make_linen_wrappers(nn.GRUCell(8)):
        with pytest.raises(TypeError, match="Wrap the whole RNN"):
            nn.RNN(cell).init(make_key(), X[0])


class StoredFunctionLayer(nnx.Module):
    """A layer that calls a stored function."""

    def __init__(self, store):
        self.linear, self.dropout = linear(), nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        self.functions = {"project": store(self.linear)}

    def __call__(self, x):
        return self.functions["project"](x)


@pytest.mark.parametrize(
    "store",
    [
        lambda linear: linear.__call__,
        lambda linear: functools.partial(nnx.Linear.__call__, linear),
        lambda linear: jax.jit(linear.__call__),
    ],
)
def test_nnx_wrappers_refuse_a_stored_method_that_would_call_the_original(store):
    for wrapper in make_nnx_wrappers(StoredFunctionLayer(store)):
        with pytest.raises(TypeError, match="the attribute functions is a function bound"):
            wrapper(X, deterministic=True)


def test_a_matrix_named_b_is_a_weight():
    def select_paths(**shapes):
        params = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
        masks = jax.eval_shape(lambda: jaxdrop.drop_connect(make_key(), params, 0.5).mask)
        return {name for name, mask in masks.items() if mask is not None}

    assert select_paths(w=(16, 16), a=(16, 4), b=(4, 16)) == {"w", "a", "b"}
    assert select_paths(w=(3, 16, 16), b=(3, 4, 16)) == {"w", "b"}
    assert select_paths(w=(3, 16, 16), b=(3, 16)) == select_paths(w=(8, 8), b=(1, 8)) == {"w"}


def test_stacked_biases_and_norms_are_excluded_under_common_names():
    excluded = (
        "b1 b_q attn_norm ln2 ln_1/g ln_1/b norm/w norm_q/weight norms/0/weight bn/mean bn/var"
    )
    excluded += " relative_position_bias_table"
    weights = "W1 w_q lora_b lora/b norm_proj/weight bias_proj/kernel PreNorm_0/linear/weight"
    params = dict.fromkeys(f"{excluded} {weights}".split(), X[0, 0])
    params |= dict.fromkeys(["W1", "w_q"], X[0])
    masks = jax.eval_shape(lambda: jaxdrop.drop_connect(make_key(), params, 0.5).mask)
    assert {path for path, mask in masks.items() if mask is not None} == set(weights.split())


def test_a_wrapped_nnx_layer_still_calls_its_parent():
    class Parent(nnx.Module):
        def __init__(self):
            self.wrapper = jaxdrop.nnx.DropConnect(StoredFunctionLayer(lambda _: self.note), 0.5)

        def note(self, x):
            self.seen = nnx.Intermediate(x)

    parent = Parent()
    parent.wrapper(X, rngs=make_key())
    assert_same(parent.seen[...], X)


def test_a_function_that_is_bound_to_weights_from_nnx_is_refused():
    linear = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match="InputDropout: layer is a function that holds a Linear"):
        jaxdrop.nnx.InputDropout(linear.__call__, jaxdrop.nnx.Dropout(0.1))
