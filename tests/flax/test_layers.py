"""Every variant's linen and nnx module."""

import copy
import inspect

import cloudpickle
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdrop
from tests.helpers import assert_same, make_data, make_key

pytestmark = pytest.mark.lenient
SCHEDULE = optax.linear_schedule(0.0, 0.5, 2)
X = np.asarray(make_data((4, 6, 6, 8)))
LAYERS = {
    "dropout": {"rescale": "eval"},
    "alpha_dropout": {"saturation": -1.0, "broadcast_dims": [1]},
    "gaussian_dropout": {"noise_shape": np.array([6, 1])},
    "gaussian_noise": {},
    "spatial_dropout": {"channel_axis": 1},
    "drop_path": {"rescale": "none"},
    "drop_block": {"block_size": 3},
    "token_dropout": {"num_prefix": 1},
    "concrete_dropout": {"temperature": 0.5},
    "zoneout": {},
}


def get_layer_classes(name):
    camel_case = name.title().replace("_", "")
    return getattr(jaxdrop.linen, camel_case), getattr(jaxdrop.nnx, camel_case)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_copied_scheduled_modules_equal_their_function(name, deterministic):
    options, inputs = LAYERS[name], (X, -X) if name == "zoneout" else (X,)
    expected = getattr(jaxdrop, name)(
        make_key(), *inputs, 0.25, deterministic=deterministic, **options
    )
    linen, layer = (
        cls(SCHEDULE, deterministic=deterministic, **options) for cls in get_layer_classes(name)
    )
    variables = jaxdrop.linen.set_step(linen.init(make_key(), *inputs), 1)
    jaxdrop.nnx.set_step(layer, 1)
    for duplicate in (copy.deepcopy, lambda module: cloudpickle.loads(cloudpickle.dumps(module))):
        assert_same(
            duplicate(linen).apply(variables, *inputs, rng=make_key(), return_mask=True), expected
        )
        assert_same(duplicate(layer)(*inputs, rngs=make_key()), expected[0])
    assert all(
        type(m).__name__ in repr(m) and all(o in repr(m) for o in options) for m in (linen, layer)
    )


def get_result_or_error(call):
    """Returns a call's result as a list, or its error without the caller's name."""
    try:
        return np.asarray(call()).tolist()
    except ValueError as error:
        return str(error).partition(": ")[2]


@pytest.mark.parametrize(
    ("name", "rate", "options"),
    [
        *((name, rate, options) for name, options in LAYERS.items() for rate in (0.5, 1.0, 1.5)),
        *(("dropout", rate, {"rescale": "Eval"}) for rate in (0.0, 0.5)),
        ("spatial_dropout", 0.5, {"rescale": "eval"}),
        ("drop_path", 0.5, {"rescale": None}),
        ("alpha_dropout", 0.5, {"saturation": np.nan}),
        ("concrete_dropout", 0.5, {"temperature": 0}),
    ],
)
def test_in_evaluation_modules_return_or_refuse_what_their_function_does(name, rate, options):
    inputs, (linen, layer) = (X, -X) if name == "zoneout" else (X,), get_layer_classes(name)
    options = options | {"deterministic": True}
    expected = get_result_or_error(
        lambda: getattr(jaxdrop, name)(None, *inputs, rate, **options).output
    )
    assert get_result_or_error(lambda: linen(rate, **options).apply({}, *inputs)) == expected
    assert get_result_or_error(lambda: layer(rate, **options)(*inputs)) == expected


@pytest.mark.parametrize("name", [*LAYERS, "drop_connect", "weight_noise"])
def test_modules_name_and_document_each_option_of_their_function(name):
    expected = inspect.signature(getattr(jaxdrop, name)).parameters
    options = {n: p.default for n, p in expected.items() if p.kind is p.KEYWORD_ONLY}
    del options["deterministic"], options["step"]
    for cls in get_layer_classes(name):
        parameters = inspect.signature(cls.__init__).parameters
        assert {option: parameters[option].default for option in options} == options
        assert not any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        assert all(option in cls.__doc__ for option in options) and ">>>" in cls.__doc__


@pytest.mark.parametrize("name", LAYERS)
def test_nnx_modules_run_under_jit_and_follow_the_mode(name):
    layer = get_layer_classes(name)[1](0.5, rngs=nnx.Rngs(0), **LAYERS[name])
    inputs = (X, -X) if name == "zoneout" else (X,)
    call = nnx.jit(lambda layer: layer(*inputs))
    assert not all(np.array_equal(call(layer), call(layer)) for _ in range(3))
    layer.eval()
    assert_same(call(layer), call(layer))


@pytest.mark.parametrize("name", LAYERS)
def test_evaluation_exports_with_symbolic_shapes(name):
    shared = {"noise_shape": (None, 1, 1, None)} if name == "gaussian_dropout" else {}
    linen, layer = (
        cls(0.5, deterministic=True, **LAYERS[name] | shared) for cls in get_layer_classes(name)
    )

    def evaluate(x):
        inputs = (x, -x) if name == "zoneout" else (x,)
        return linen.apply({}, *inputs), *layer(*inputs, return_mask=True)

    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 6, 8"), X.dtype)
    assert_same(jax.export.export(jax.jit(evaluate))(symbolic).call(X), evaluate(X))
