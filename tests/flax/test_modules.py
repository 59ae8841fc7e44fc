"""The linen and nnx Dropout modules, side by side with each other and with Flax's."""

import flax.core
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx

import jaxdrop
from jaxdrop.linen import STEP_COLLECTION
from tests.helpers import assert_close, assert_same, make_key, record_compilations

SCHEDULE = optax.linear_schedule(0.0, 0.75, 3)  # Scales by 1, 4/3, 2 and 4.
X = np.ones((4, 256), np.float32)


def call_linen(rate, options, /, seed=0, deterministic=False, **call):
    layer = jaxdrop.linen.Dropout(rate, **options)
    return layer.apply({}, X, deterministic, None if seed is None else make_key(seed), **call)


def call_nnx(rate, options, /, seed=0, deterministic=False, **call):
    layer = jaxdrop.nnx.Dropout(rate, **options)
    return layer(
        X, deterministic=deterministic, rngs=None if seed is None else make_key(seed), **call
    )


both_libraries = pytest.mark.parametrize("call", [call_linen, call_nnx])


@both_libraries
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"broadcast_dims": [0]}, {"noise_shape": [None, 1]}, {"rescale": "eval"}]
)
def test_modules_equal_the_function(call, options, deterministic):
    expected = jaxdrop.dropout(make_key(), X, 0.5, deterministic=deterministic, **options)
    assert_same(call(0.5, options, deterministic=deterministic), expected.output)
    assert_same(call(0.5, options, deterministic=deterministic, return_mask=True), expected)


@both_libraries
def test_a_call_can_give_the_rate_or_the_step(call):
    expected = jaxdrop.dropout(make_key(), X, 0.5).output
    assert_same(call(0.0, {}, rate=0.5), expected)
    assert_same(call(SCHEDULE, {}, rate=0.5), expected)
    assert_close(call(SCHEDULE, {}, step=2), expected)
    assert_close(call(0.1, {}, rate=SCHEDULE, step=2), expected)
    traced = jax.jit(lambda rate, flag: call(0.1, {}, rate=rate, deterministic=flag))
    assert_same((traced(0.5, False), traced(0.5, True)), (expected, X))


@both_libraries
def test_evaluation_and_rate_0_need_no_key_and_no_step(call):
    assert call(0.0, {}, seed=None) is X
    assert call(SCHEDULE, {}, seed=None, deterministic=True) is X


@both_libraries
def test_rate_1_needs_no_key(call):
    assert_same(call(1.0, {}, seed=None, return_mask=True), (0 * X, X == 0))


def test_nnx_view_info_describes_the_mode():
    layers = jaxdrop.nnx.Dropout(0.1), jaxdrop.nnx.DropPath(0.1)
    assert nnx.view_info(nnx.Sequential(*layers)).count("True to evaluate.") == 2


@both_libraries
def test_errors(call):
    with pytest.raises(ValueError, match=r"step is not set.*set_step"):
        call(SCHEDULE, {})
    with pytest.raises(ValueError, match=r"Dropout: rate must be in \[0, 1\], got 50"):
        call(50, {}, deterministic=True)
    with pytest.raises(Exception, match=r"rngs is None|needs PRNG"):
        call(0.5, {}, seed=None)
    with pytest.raises(ValueError, match="deterministic"):
        call(0.5, {"deterministic": None}, deterministic=None)


class LinenNet(nn.Module):
    dropout: type
    rate: object

    @nn.compact
    def __call__(self, x, train=True):
        x = self.dropout(self.rate, deterministic=not train)(nn.Dense(256)(x))
        return self.dropout(self.rate, (0,), None, "dropout")(x, not train)


class NnxNet(nnx.Module):
    def __init__(self, dropout, rate, seed=0):
        rngs = nnx.Rngs(seed)
        self.linear = nnx.Linear(256, 256, rngs=rngs)
        self.first, self.second = dropout(rate, rngs=rngs), dropout(rate, rngs=rngs)

    def __call__(self, x):
        return self.second(self.first(self.linear(x)))


def save_and_restore(path, saved, template):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path / "checkpoint", saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path / "checkpoint", template)


def test_linen_variables_are_flaxs_at_a_constant_rate():
    jaxdrop_model, flax_model = (
        LinenNet(d, 0.5).init(make_key(), X) for d in (jaxdrop.linen.Dropout, nn.Dropout)
    )
    assert jax.tree.structure(jaxdrop_model) == jax.tree.structure(flax_model)
    assert_same(jaxdrop_model, flax_model)


@pytest.mark.lenient
def test_a_checkpoint_of_flaxs_nnx_dropout_restores(tmp_path):
    flax_model, jaxdrop_model = NnxNet(nnx.Dropout, 0.5), NnxNet(jaxdrop.nnx.Dropout, 0.5, seed=1)
    flax_model(X)
    nnx.update(
        jaxdrop_model, save_and_restore(tmp_path, nnx.state(flax_model), nnx.state(jaxdrop_model))
    )
    assert jaxdrop_model.first.rngs() == flax_model.first.rngs()
    assert_same(
        nnx.view(jaxdrop_model, deterministic=True)(X), nnx.view(flax_model, deterministic=True)(X)
    )


@pytest.mark.lenient
def test_a_checkpoint_from_before_a_schedule_restores(tmp_path):
    old, new = NnxNet(nnx.Dropout, 0.5), NnxNet(jaxdrop.nnx.Dropout, SCHEDULE, seed=1)
    template = nnx.state(new, nnx.Not(jaxdrop.nnx.DropoutStep))
    nnx.update(new, save_and_restore(tmp_path, nnx.state(old), template))
    jaxdrop.nnx.set_step(new, 2)
    assert_close(new(X), jaxdrop.nnx.convert(old)(X), 1e-5)


def test_nnx_modes_and_streams():
    layer = jaxdrop.nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    assert not np.array_equal(layer(X), layer(X))
    assert nnx.view(layer, deterministic=True)(X) is X
    layer.eval()
    assert layer(X) is X
    layer.train()
    named = jaxdrop.nnx.Dropout(0.5, rng_collection="noise")
    expected = jaxdrop.dropout(nnx.Rngs(noise=3).noise(), X, 0.5).output
    assert_same(named(X, rngs=nnx.Rngs(0, noise=3)), expected)
    assert_same(layer(X, rngs=nnx.Rngs(noise=3).noise), expected)


def test_stored_steps_keep_their_released_layout():
    variables = LinenNet(jaxdrop.linen.Dropout, SCHEDULE).init(make_key(), X)
    assert variables["dropout_step"] == {"Dropout_0": {"step": -1}, "Dropout_1": {"step": -1}}
    steps = nnx.state(NnxNet(jaxdrop.nnx.Dropout, SCHEDULE), jaxdrop.nnx.DropoutStep)
    assert nnx.to_pure_dict(steps) == {"first": {"step": -1}, "second": {"step": -1}}
    leaves = jax.tree.leaves((variables["dropout_step"], steps))
    assert {(leaf.dtype.name, leaf.shape) for leaf in leaves} == {("int32", ())}


def test_an_unset_step_raises_or_gives_nan():
    model = LinenNet(jaxdrop.linen.Dropout, SCHEDULE)
    variables = model.init(make_key(), X, train=False)
    with pytest.raises(ValueError, match="set_step"):
        model.apply(variables, X, rngs=make_key())
    assert np.isnan(jax.jit(model.apply)(variables, X, rngs=make_key())).all()
    assert np.isnan(nnx.jit(lambda model: model(X))(NnxNet(jaxdrop.nnx.Dropout, SCHEDULE))).all()


@pytest.mark.parametrize("step", [-1, 1.5, 2**31, [1], None])
def test_set_step_refuses_an_invalid_step(step):
    with pytest.raises((TypeError, ValueError), match="set_step: step must be"):
        jaxdrop.linen.set_step({}, step)
    with pytest.raises((TypeError, ValueError), match="set_step: step must be"):
        jaxdrop.nnx.set_step(jaxdrop.nnx.Dropout(0.1), step)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return x, jaxdrop.linen.Dropout(SCHEDULE, deterministic=False)(x)


def make_scanned_layer(**carried):
    return nn.scan(Layer, split_rngs={"dropout": True}, length=3, **carried)()


@pytest.mark.parametrize(
    "lift",
    [
        lambda: nn.jit(Layer)(),
        lambda: nn.remat(Layer)(),
        lambda: make_scanned_layer(variable_axes={STEP_COLLECTION: 0}),
        lambda: make_scanned_layer(variable_broadcast=STEP_COLLECTION),
        lambda: nn.vmap(Layer, {STEP_COLLECTION: 0}, {"dropout": True})(),
    ],
    ids=["jit", "remat", "scan", "broadcast", "vmap"],
)
def test_linen_set_step_reaches_lifted_layers_without_recompiling(lift):
    model, k = lift(), make_key()
    variables = model.init({"dropout": k}, X)
    apply = jax.jit(lambda variables: model.apply(variables, X, rngs={"dropout": k})[1])
    assert_same(np.unique(apply(jaxdrop.linen.set_step(variables, 0))), np.ones(1))
    with record_compilations() as compiled_programs:
        updated = jaxdrop.linen.set_step(variables, 3)
        output = np.asarray(apply(updated))
    assert not compiled_programs
    assert_close(np.unique(output), np.array([0, 4]))
    assert not np.array_equal(output[0], output[1])
    assert jax.tree.map(jnp.shape, updated) == jax.tree.map(jnp.shape, variables)


def test_a_lifted_transform_that_leaves_the_step_out_is_an_error():
    with pytest.raises(ValueError, match=r"variable_axes=\{'params': 0, 'dropout_step': 0\}"):
        make_scanned_layer().init({"dropout": make_key()}, X)


def test_linen_set_step_keeps_the_container_and_its_input():
    variables = flax.core.freeze(Layer().init({"dropout": make_key()}, X))
    updated = jax.jit(jaxdrop.linen.set_step)(variables, jnp.uint32(2))
    assert isinstance(updated, flax.core.FrozenDict)
    assert jax.tree.leaves((variables, updated)) == [-1, 2]
    assert jaxdrop.linen.set_step({"params": {}}, 2) == {"params": {}}


def test_nnx_set_step_reaches_scanned_layers_without_recompiling():
    layers = nnx.vmap(lambda k: jaxdrop.nnx.Dropout(SCHEDULE, rngs=nnx.Rngs(k)))(
        jax.random.split(make_key(), 3)
    )
    apply = nnx.jit(nnx.scan(lambda layer: nnx.remat(lambda m: m(X))(layer), in_axes=0, out_axes=0))
    jaxdrop.nnx.set_step(layers, 0)
    assert_same(np.unique(apply(layers)), np.ones(1))
    with record_compilations() as compiled_programs:
        jaxdrop.nnx.set_step(layers, 3)
        output = np.asarray(apply(layers))
    assert not compiled_programs
    assert_close(np.unique(output), np.array([0, 4]))
    assert not np.array_equal(output[0], output[1])


def test_each_step_has_its_own_buffer():
    model, step = NnxNet(jaxdrop.nnx.Dropout, SCHEDULE), jnp.int32(2)
    jaxdrop.nnx.set_step(model, step)
    steps = [step, model.first.step[...], model.second.step[...]]
    assert len({step.unsafe_buffer_pointer() for step in steps}) == 3


@pytest.mark.lenient
def test_an_nnx_run_continues_exactly_from_a_checkpoint(tmp_path):
    def start(seed):
        model = NnxNet(jaxdrop.nnx.Dropout, SCHEDULE, seed)
        return model, nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param)

    @nnx.jit
    def train(model, optimizer):
        jaxdrop.nnx.set_step(model, optimizer.step)
        loss, gradients = nnx.value_and_grad(lambda model: jnp.mean(model(X) ** 2))(model)
        optimizer.update(model, gradients)
        return loss

    first, second = start(0), start(1)
    train(*first), train(*first)
    nnx.update(second, save_and_restore(tmp_path, nnx.state(first), nnx.state(second)))
    assert_same(second[0](X), first[0](X))
    assert_same([train(*second) for _ in range(2)], [train(*first) for _ in range(2)])


@pytest.mark.lenient
def test_a_linen_run_continues_exactly_from_a_checkpoint(tmp_path):
    model = LinenNet(jaxdrop.linen.Dropout, SCHEDULE)
    saved = jaxdrop.linen.set_step(model.init(make_key(), X), 2)
    restored = save_and_restore(tmp_path, saved, model.init(make_key(1), X))
    assert_same(model.apply(restored, X, rngs=make_key()), model.apply(saved, X, rngs=make_key()))


@pytest.mark.parametrize("rate", [0.0, 1.0])
def test_a_certain_rate_with_a_traced_flag_needs_no_key(rate):
    layer = jaxdrop.linen.Dropout(rate)
    call = jax.jit(lambda flag: layer.apply({}, jnp.ones(3), flag, return_mask=True).output)
    assert call(True).tolist() == [1] * 3 and call(False).tolist() == [1 - rate] * 3


@pytest.mark.parametrize("library", [jaxdrop.linen, jaxdrop.nnx])
@pytest.mark.parametrize("argument", ["mask", "bias"])
def test_attention_fn_refuses_a_tuple_of_arrays(library, argument):
    x, array = jnp.ones((2, 4, 1, 8)), jnp.ones((1, 4, 4))
    with pytest.raises(TypeError, match=f"{argument} must be one array, got a tuple of 2"):
        library.attention_fn(x, x, x, **{argument: (array, array)})
