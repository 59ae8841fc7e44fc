"""The samplers give the samples of a model in training with batch norm frozen, or refuse."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import errors, nnx
from flax import linen as nn

import jaxdrop
from jaxdrop import mc
from tests.helpers import assert_close, assert_same, make_data, make_key

pytestmark = pytest.mark.lenient
X = np.full((4, 64), 3.0, np.float32)  # Batch statistics would turn this into zeros.


def apply_manual_dropout(key, x):
    return x * jax.random.bernoulli(key, 0.5, x.shape) * 2


def assert_drops(sample, layers=1):
    """Checks the mean and variance that this many independent layers of rate 0.5 give `X`."""
    mean, variance = jax.jit(lambda: mc.predict(make_key(), sample, 1000, chunk_size=1000))()
    assert_close((mean.mean(), variance.mean()), (3, 9 * (2**layers - 1)), 0.03)


def make_linen_model(function, **fields):
    """Returns a module that runs `function`, which takes the module first."""
    members = {"__call__": nn.compact(function), "__annotations__": dict.fromkeys(fields, object)}
    return type("Model", (nn.Module,), members)(**fields)


def make_linen_sampler(function, *args, **options):
    model = make_linen_model(function)
    return jaxdrop.linen.sampler(model, model.init(make_key(), *args), *args, **options)


def make_nnx_model(function, **attributes):
    model = type("Model", (nnx.Module,), {"__call__": function})()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def dropout(seed=0, **options):
    return nnx.Dropout(0.5, rngs=nnx.Rngs(seed), **options)


def make_linen_norm_sampler(uses_jaxdrop, train, **options):
    def call(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(x)
        x = nn.jit(nn.BatchNorm, static_argnums=2)()(x, not train)
        return (jaxdrop.linen.Dropout if uses_jaxdrop else nn.Dropout)(0.5)(x, not train)

    return make_linen_sampler(call, X, train, **options)


def make_nnx_norm_sampler(uses_jaxdrop, train, **options):
    rngs = nnx.Rngs(0)
    model = make_nnx_model(
        lambda self, x, train: self.drop(self.b(self.a(x), not train), deterministic=not train),
        a=nnx.BatchNorm(64, rngs=rngs),
        b=nnx.BatchNorm(64, rngs=rngs),
        drop=(jaxdrop.nnx.Dropout if uses_jaxdrop else nnx.Dropout)(0.5, rngs=rngs),
    )
    return jaxdrop.nnx.sampler(model, X, train, **options)


@pytest.mark.parametrize("uses_jaxdrop", [True, False])
@pytest.mark.parametrize("sampler", [make_linen_norm_sampler, make_nnx_norm_sampler])
def test_dropout_is_on_and_batch_norm_frozen(sampler, uses_jaxdrop):
    sample = sampler(uses_jaxdrop, True)
    assert_drops(sample)
    independent, shared = (
        sample(make_key()),
        sampler(uses_jaxdrop, True, shared_mask=True)(make_key()),
    )
    assert (shared == shared[:1]).all() and not (independent == independent[:1]).all()
    assert_same(sample(make_key()), independent)
    with pytest.raises(ValueError, match=r"has deterministic=True.*as you do in training"):
        sampler(uses_jaxdrop, False)


def test_linen_dropout_that_is_skipped_or_custom():
    def call(self, x, train):
        x = nn.Dropout(0.5, deterministic=False)(x) if train else x
        x = nn.Dropout(0.5 if train else 0.0, deterministic=False)(x)
        return apply_manual_dropout(self.make_rng("noise"), x) if train else x

    assert_drops(make_linen_sampler(call, X, True), 3)


def test_keys_among_the_arguments_differ_for_each_sample():
    assert_drops(
        make_linen_sampler(lambda self, x, key: apply_manual_dropout(key, x), X, make_key())
    )
    model = make_nnx_model(
        lambda self, x, key, rngs: apply_manual_dropout(
            key, apply_manual_dropout(rngs.dropout(), x)
        )
    )
    assert_drops(jaxdrop.nnx.sampler(model, X, make_key(), rngs=nnx.Rngs(0), shared_mask=True), 2)
    with pytest.raises(TypeError, match=r"key holds uint32\[2\].*jax.random.key"):
        jaxdrop.nnx.sampler(model, X, jax.random.PRNGKey(0), nnx.Rngs(0))
    model = make_nnx_model(
        lambda self, x: apply_manual_dropout(self.key[...], x), key=nnx.Variable(make_key())
    )
    with pytest.raises(ValueError, match=r"holds a key at key.*nnx.Rngs"):
        jaxdrop.nnx.sampler(model, X)


@pytest.mark.parametrize("new_key", [jax.random.key, jax.random.PRNGKey])
def test_a_key_in_the_models_state_is_refused_unless_it_is_frozen(new_key):
    def call(self, x):
        return apply_flax_dropout(
            apply_manual_dropout(self.variable("keys", "noise", new_key, 0).value, x)
        )

    with pytest.raises(ValueError, match=r"holds a key at noise.*make_rng"):
        make_linen_sampler(call, X)
    assert_same(
        np.unique(make_linen_sampler(call, X, frozen=["noise"])(make_key())), np.float32([0, 12])
    )
    model = make_nnx_model(
        lambda self, x: apply_manual_dropout(self.key[...], x), key=nnx.Variable(new_key(0))
    )
    with pytest.raises(ValueError, match=r"holds a key at key.*nnx.Rngs"):
        jaxdrop.nnx.sampler(model, X)


def test_the_streams_of_an_nnx_layer_inside_a_linen_model_differ_for_each_sample():
    model = nnx.bridge.to_linen(nnx.Dropout, 0.5)
    assert_drops(jaxdrop.linen.sampler(model, model.init({"dropout": make_key()}, X), X))


def apply_flax_dropout(x):
    return nn.Dropout(0.5, deterministic=False)(x)


def test_a_model_that_draws_nothing_is_refused():
    with pytest.raises(ValueError, match="draws no random"):
        make_linen_sampler(lambda self, x: x, X)


def test_the_model_is_called_only_with_the_given_arguments():
    calls = set()

    def call(self, x, augment=False, split="val", key=None):
        calls.add((augment, split, key))
        return self.drop(self.drop(x) if augment else x)

    linen = make_linen_model(call, drop=nn.Dropout(0.5, deterministic=False))
    model = make_nnx_model(call, drop=dropout())
    for sample in (jaxdrop.linen.sampler(linen, {}, X), jaxdrop.nnx.sampler(model, X)):
        assert_same(np.unique(sample(make_key())), np.float32([0, 6]))
    jaxdrop.linen.conversion_report(linen, X), jaxdrop.nnx.conversion_report(model, X)
    assert calls == {(False, "val", None)}


def test_a_traced_mode_is_refused():
    layer = jaxdrop.linen.Dropout(0.5)
    with pytest.raises(ValueError, match="a traced deterministic flag"):
        jax.jit(lambda flag: jaxdrop.linen.sampler(layer, {}, X, flag))(False)


def test_nnx_layers_in_mixed_modes_are_refused_unless_frozen():
    unused = nnx.Dropout(0.0, deterministic=True)
    model = nnx.Sequential(dropout(deterministic=True), unused, dropout(1))
    with pytest.raises(ValueError, match=r"pass frozen=\['layers/0'\]"):
        jaxdrop.nnx.sampler(model, X)
    assert_drops(jaxdrop.nnx.sampler(model, X, frozen=["layers/0"]))


@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "update",
    [lambda old, x: old + 1, lambda old, x: jnp.maximum(old, x), lambda old, x: x],
    ids=["count", "maximum", "overwrite"],
)
def test_any_update_of_state_is_refused_unless_frozen(update, transform):
    @transform
    def run(self, x):
        self.updated[...] = update(self.updated[...], x)
        self.cache[...] += 1
        return self.drop(x) + self.constant[...]

    state = {name: nnx.Variable(jnp.zeros(X.shape)) for name in ("updated", "constant")}
    model = make_nnx_model(
        lambda self, x: run(self, x), drop=dropout(), cache=nnx.Cache(jnp.zeros(2)), **state
    )
    with pytest.raises(ValueError, match=r"updates the state \['updated'\].*frozen=\['updated'\]"):
        jaxdrop.nnx.sampler(model, X)
    sample = jaxdrop.nnx.sampler(model, X, frozen=["updated"])
    assert_same(np.unique(sample(make_key())), np.float32([0, 6]))
    assert not model.updated[...].any()


def test_frozen_submodules_stay_in_evaluation():
    def call(self, x):
        x = nn.Dropout(0.0, deterministic=True)(nn.Dropout(0.5, name="backbone")(x, True))
        return apply_flax_dropout(x)

    with pytest.raises(ValueError, match=r"pass frozen=\['backbone'\]"):
        make_linen_sampler(call, X)
    assert_drops(make_linen_sampler(call, X, frozen=["backbone"]))
    off = nn.Dropout(0.5, deterministic=True)
    model = make_linen_model(lambda self, x: apply_flax_dropout(self.backbone(x)), backbone=off)
    assert_drops(jaxdrop.linen.sampler(model, {}, X, frozen=["backbone"]))
    model = nnx.Sequential(dropout(deterministic=True), dropout(deterministic=True))
    assert_drops(jaxdrop.nnx.sampler(model, X, frozen=["layers/0"]))


@pytest.mark.parametrize("path", ["layers.0", "layer/0", "layers/2"])
def test_a_frozen_path_that_matches_nothing_is_refused(path):
    model = nnx.Sequential(dropout(deterministic=True), dropout(deterministic=True))
    with pytest.raises(ValueError, match=f"frozen has '{path}', which matches no submodule"):
        jaxdrop.nnx.sampler(model, X, frozen=[path])


def test_a_frozen_submodule_keeps_the_attributes_that_an_overridden_train_sets():
    class Block(nnx.Module):
        def __init__(self, seed):
            self.training, self.rngs = False, nnx.Rngs(seed)

        def __call__(self, x):
            return apply_manual_dropout(self.rngs(), x) if self.training else x

    class Model(nnx.Sequential):
        def train(self):
            super().train(training=True)

        def eval(self):
            super().eval(training=False)

    assert_drops(jaxdrop.nnx.sampler(Model(Block(0), Block(1)), X, frozen=["layers/0"]))


@pytest.mark.parametrize("stream", ["drop", "params"])
def test_any_stream_is_split_across_a_scan(stream):
    class Step(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.Dropout(0.5, deterministic=False, rng_collection="drop")(x), None

    split = {"params": False, stream: True}
    scanned = nn.scan(nn.jit(Step), split_rngs=split, length=3)
    model = make_linen_model(lambda self, x: scanned()(x, None)[0])
    assert_drops(jaxdrop.linen.sampler(model, {}, X), 3)


def test_a_stream_that_the_model_only_tests_with_has_rng_must_be_named():
    def call(self, x):
        return apply_flax_dropout(
            apply_manual_dropout(self.make_rng("noise"), x) if self.has_rng("noise") else x
        )

    with pytest.raises(ValueError, match=r"rngs=\['dropout', 'noise'\]"):
        make_linen_sampler(call, X)
    assert_drops(make_linen_sampler(call, X, rngs=["dropout", "noise"]), 2)
    assert_drops(make_linen_sampler(call, X, rngs=["dropout"]))


@pytest.mark.parametrize("collection", ["batch_stats", "stats"])
def test_a_linen_norm_of_a_custom_class_is_frozen_or_refused(collection):
    def norm(self, x):
        mean = self.variable(collection, "mean", jnp.zeros, 64)
        if getattr(self, "use_running_average", False):
            return x - mean.value
        if self.is_mutable_collection(collection) and not self.is_initializing():
            mean.value += 0.1 * (x.mean(0) - mean.value)
        return x - x.mean(0)

    def sampler(**fields):
        return make_linen_sampler(
            lambda self, x: apply_flax_dropout(make_linen_model(norm, **fields)(x)), X
        )

    assert_drops(sampler(use_running_average=False))
    with pytest.raises(ValueError, match=r"state \['Model_0/mean'\].*use_running_average"):
        sampler()


def test_linen_norms_under_a_scan_and_another_method():
    class Step(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x = nn.BatchNorm(use_running_average=False)(x)
            nn.SpectralNorm(nn.Dense(2))(x, update_stats=True)
            return apply_flax_dropout(x), None

    class Model(nn.Module):
        @nn.compact
        def encode(self, x, train):
            axes, split = {"params": 0, "batch_stats": 0}, {"params": True, "dropout": True}
            return nn.scan(Step, axes, split_rngs=split, length=2)()(x, None)[0]

    variables = Model().init(make_key(), X, True, method="encode")
    assert_drops(jaxdrop.linen.sampler(Model(), variables, X, True, method=Model.encode), 2)


def test_nnx_dropout_that_is_custom():
    own = make_nnx_model(
        lambda self, x: x if self.deterministic else apply_manual_dropout(self.rngs(), x),
        deterministic=True,
        rngs=nnx.Rngs(0),
    )
    model = make_nnx_model(lambda self, x: self.drop(self.own(x)), own=own, drop=dropout())
    model.eval()
    assert_drops(jaxdrop.nnx.sampler(model, X), 2)
    assert own.deterministic and model.drop.rngs.count[...] == 0


def test_a_stored_function_that_would_call_the_original_model_is_refused():
    model = make_nnx_model(lambda self, x: self.forward(x), drop=dropout())
    model.forward = model.drop.__call__
    with pytest.raises(TypeError, match="sampler: the attribute forward is a function bound"):
        jaxdrop.nnx.sampler(model, X)
    model.forward = lambda x: model.drop(x)
    with pytest.raises(errors.TraceContextError, match="closes over a module"):
        jaxdrop.nnx.sampler(model, X)


def test_nnx_modes_that_train_does_not_set():
    def model():
        own = make_nnx_model(
            lambda self, x: self.drop(x) if self.training else x, training=False, drop=dropout()
        )
        return make_nnx_model(lambda self, x: self.drop(self.own(x)), own=own, drop=dropout(1))

    with_modes = model()
    type(with_modes).train = lambda self: self.set_attributes(training=True)
    type(with_modes).eval = lambda self: self.set_attributes(training=False)
    assert_drops(jaxdrop.nnx.sampler(with_modes, X), 2)
    flag_model = make_nnx_model(
        lambda self, x, mode: self.a(self.b(x, deterministic=mode == "test")),
        a=dropout(),
        b=dropout(),
    )
    with pytest.raises(ValueError, match="the layer b has deterministic=True"):
        jaxdrop.nnx.sampler(flag_model, X, "test")


def test_an_nnx_norm_of_a_custom_class_is_frozen_or_refused():
    def norm(self, x):
        if not getattr(self, "use_running_average", False):
            self.mean[...] = jnp.mean(x, 0)
        return x - self.mean[...]

    def sampler(**attributes):
        own = make_nnx_model(norm, mean=nnx.Variable(jnp.zeros(64)), **attributes)
        return jaxdrop.nnx.sampler(nnx.Sequential(own, dropout()), X)

    assert_drops(sampler(use_running_average=False))
    with pytest.raises(ValueError, match=r"state \['layers/0/mean'\].*use_running_average"):
        sampler()


def test_a_parents_flag_for_its_norms_may_also_switch_dropout():
    def call(self, x):
        x = self.a(self.norm(x, self.use_running_average))
        return x if self.use_running_average else self.b(x)

    rngs = nnx.Rngs(0)
    layers = {"a": dropout(), "b": dropout(1), "norm": nnx.BatchNorm(64, rngs=rngs)}
    layers["spectral"] = nnx.SpectralNorm(nnx.Linear(64, 2, rngs=rngs), rngs=rngs)
    model = make_nnx_model(
        lambda self, x: call(self, x + 0 * self.spectral(x).sum()),
        use_running_average=True,
        **layers,
    )
    assert_drops(jaxdrop.nnx.sampler(model, X), 2)


def test_nnx_stacked_layers():
    def block(key):
        rngs = nnx.Rngs(key)
        return nnx.Sequential(nnx.BatchNorm(64, rngs=rngs), jaxdrop.nnx.Dropout(0.5, rngs=rngs))

    scan = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    layers = nnx.vmap(block)(jax.random.split(make_key()))
    model = make_nnx_model(lambda self, x: scan(x, self.layers), layers=layers)
    assert_drops(jaxdrop.nnx.sampler(model, X), 2)
    assert_drops(
        lambda k: nnx.jit(lambda m, k: jaxdrop.nnx.sampler(m, X)(k))(nnx.clone(model), k), 2
    )


def test_a_linen_module_under_the_bridge():
    def call(self, x, mode):
        x = nn.BatchNorm(use_running_average=False)(x)
        return apply_flax_dropout(nn.Dropout(0.5)(x, mode == "test"))

    model = nnx.bridge.ToNNX(make_linen_model(call), rngs=nnx.Rngs(0)).lazy_init(X, "fit")
    assert_drops(jaxdrop.nnx.sampler(model, X, "fit"), 2)
    with pytest.raises(ValueError, match="deterministic=True"):
        jaxdrop.nnx.sampler(model, X, "test")


def test_an_nnx_norm_inside_a_linen_model_is_refused():
    with pytest.raises(ValueError, match="updates the state"):
        make_linen_sampler(
            lambda self, x: apply_flax_dropout(nnx.bridge.to_linen(nnx.BatchNorm, 64)(x)), X
        )


def test_attention_has_the_variance_that_it_has_in_training():
    x, layer = make_data((2, 5, 8)), nn.MultiHeadAttention(2, dropout_rate=0.5)
    variables = layer.init(make_key(), x, deterministic=True)
    keys = jax.random.split(make_key(1), 2000)
    trained = jax.vmap(lambda k: layer.apply(variables, x, deterministic=False, rngs=k))(keys)
    for model in (layer, jaxdrop.linen.convert(layer)):
        sample = jaxdrop.linen.sampler(model, variables, x, deterministic=False)
        variance = mc.predict(make_key(), sample, 2000, chunk_size=500).variance
        assert_close(variance.mean() / trained.var(0).mean(), 1, 0.025)


def test_a_shared_mask_needs_to_know_which_keywords_are_batched():
    x, mask = make_data((3, 5, 8)), np.tri(3, 5)[:, None, None]
    attention = nn.MultiHeadAttention(2, dropout_rate=1e-9, deterministic=False)
    variables = attention.init(make_key(), x)

    def sample(*args, **options):
        return jaxdrop.linen.sampler(attention, variables, *args, shared_mask=True, **options)(
            make_key()
        )

    expected = attention.apply(variables, x, mask=mask, rngs=make_key())
    assert_close(sample(x, mask=mask, batched=["mask"]), expected, 1e-2)
    with pytest.raises(ValueError, match=r"output of shape.*batched="):
        sample(x, mask=mask)
    with pytest.raises(ValueError, match=r"batched names \['masks'\]"):
        sample(x, mask=mask, batched=["masks"])
    with pytest.raises(ValueError, match="one batch size"):
        sample(inputs_q=x)
