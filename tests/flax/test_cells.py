"""DropoutCell and RNN, in linen and nnx."""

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
SERIES = np.asarray(make_data((3, 12, 16)))


def make_variables(module):
    """Returns random variables, which is faster than compiling the orthogonal initializers."""
    shapes = jax.eval_shape(module.init, make_key(), SERIES)
    return jax.tree.map(
        lambda leaf: (np.asarray(make_data(leaf.shape)) / 4).astype(leaf.dtype), shapes
    )


def make_linen_rnn(cell_type, **options):
    """Returns `run(inputs, seed, **call)`, which gives the carry and the outputs."""
    cell = jaxdrop.linen.DropoutCell(
        getattr(nn, cell_type)(16), **{"deterministic": False, **options}
    )
    rnn = jaxdrop.linen.RNN(cell, return_carry=True)
    variables = jaxdrop.linen.set_step(make_variables(rnn), 2)
    return lambda x, seed=0, **call: rnn.apply(
        variables, x, rngs={"dropout": make_key(seed)}, **call
    )


def make_nnx_rnn(cell_type, **options):
    def run(x, seed=0, **call):
        cell = getattr(nnx, cell_type)(16, 16, rngs=nnx.Rngs(0))
        rnn = jaxdrop.nnx.RNN(
            jaxdrop.nnx.DropoutCell(cell, rngs=nnx.Rngs(seed), **options), return_carry=True
        )
        jaxdrop.nnx.set_step(rnn, 2)
        return rnn(x, **call)

    return run


both_rnns = pytest.mark.parametrize("rnn", [make_linen_rnn, make_nnx_rnn])


@both_rnns
def test_one_input_mask_is_used_for_all_time_steps(rnn):
    run = rnn("GRUCell", input_rate=SCHEDULE)
    used_inputs = [
        jax.grad(lambda x, seed=seed: run(x, seed)[1].sum())(SERIES) != 0 for seed in (0, 1)
    ]
    assert (used_inputs[0] == used_inputs[0][:, :1]).all() and 0.25 < used_inputs[0].mean() < 0.75
    assert not np.array_equal(*used_inputs) and not np.array_equal(
        used_inputs[0][0], used_inputs[0][1]
    )


@both_rnns
@pytest.mark.parametrize("cell_type", ["GRUCell", "OptimizedLSTMCell", "SimpleCell"])
def test_state_dropout_acts_in_training_alone_and_never_compounds(rnn, cell_type):
    plain = rnn(cell_type)(SERIES)[1]
    dropped = rnn(cell_type, state_rate=0.9)(SERIES)[1]
    assert_close(dropped[:, 0], plain[:, 0], 1e-5)  # The first state is zeros.
    assert not np.allclose(dropped, plain, atol=0.01) and np.abs(dropped).max() <= 1
    assert_close(rnn(cell_type, state_rate=0.9, deterministic=True)(SERIES)[1], plain, 1e-5)


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_one_state_mask_is_used_for_all_time_steps(library):
    """With an identity kernel and no activation, the output is `x + mask * h / (1 - rate)`."""
    options = {
        "activation_fn": lambda x: x,
        "kernel_init": nn.initializers.zeros,
        "recurrent_kernel_init": lambda key, shape, dtype: jnp.eye(*shape),
    }
    carry = jnp.ones((3, 16))
    if library == "linen":
        cell = nn.SimpleCell(16, **options)
        rnn = jaxdrop.linen.RNN(
            jaxdrop.linen.DropoutCell(cell, state_rate=0.5, deterministic=False)
        )
        outputs = rnn.init_with_output(make_key(), SERIES, initial_carry=carry)[0]
    else:
        cell = nnx.SimpleCell(16, 16, rngs=nnx.Rngs(0), **options)
        rnn = jaxdrop.nnx.RNN(jaxdrop.nnx.DropoutCell(cell, state_rate=0.5, rngs=nnx.Rngs(0)))
        outputs = rnn(SERIES, initial_carry=carry)
    mask = np.asarray(outputs[:, :1]) != 0
    assert_same(outputs, mask * 2.0 ** np.arange(1, 13)[:, None])
    assert 0.25 < mask.mean() < 0.75


@both_rnns
def test_zoneout_draws_a_new_mask_at_each_time_step(rnn):
    carry, outputs = rnn("LSTMCell", zoneout_rate=0.5)(SERIES, seq_lengths=jnp.array([12, 5, 9]))
    is_unchanged = np.asarray(outputs[:, 1:] == outputs[:, :-1])
    assert is_unchanged.mean() == pytest.approx(0.5, abs=0.08)
    assert np.mean(is_unchanged[:, 1:] == is_unchanged[:, :-1]) == pytest.approx(0.5, abs=0.08)
    assert_same(carry[1][1], outputs[1, 4])
    halved = rnn("GRUCell", zoneout_rate=SCHEDULE, deterministic=True)(SERIES)[1]
    assert_close(halved[:, 0], rnn("GRUCell")(SERIES)[1][:, 0] / 2, 1e-5)


@both_rnns
def test_masks_do_not_depend_on_the_length_of_example_0(rnn):
    run = rnn("GRUCell", input_rate=0.3, state_rate=0.3, zoneout_rate=0.5)

    @jax.jit
    def run_two_chunks(lengths):
        carry, _ = run(SERIES, seq_lengths=lengths)
        return run(SERIES, 1, initial_carry=carry)[1]

    full, shortened = (run_two_chunks(np.array([length, 12, 7])) for length in (12, 2))
    assert_same(shortened[1:], full[1:])
    assert not np.allclose(shortened[0], full[0])


class IdentityCell(nnx.RNNCellBase):
    """A cell whose output is its input."""

    num_feature_axes = 1

    def initialize_carry(self, input_shape, rngs=None):
        return jnp.zeros(input_shape)

    def __call__(self, state, inputs):
        return state, inputs


class LinenIdentityCell(nn.RNNCellBase):
    num_feature_axes = 1

    def initialize_carry(self, rng, input_shape):
        return jnp.zeros(input_shape)

    def __call__(self, state, inputs):
        return state, inputs


ONES = np.ones((4, 3, 200), np.float32)


def assert_independent(first, second):
    assert np.mean(np.asarray(first) == np.asarray(second)) == pytest.approx(0.5, abs=0.12)


def make_cell(library, cls=None, **rates):
    if library == "linen":
        return (cls or jaxdrop.linen.DropoutCell)(LinenIdentityCell(), deterministic=False, **rates)
    return (cls or jaxdrop.nnx.DropoutCell)(IdentityCell(), rngs=nnx.Rngs(0), **rates)


def make_step_function(library, **rates):
    """Returns `(carry, x, key=, time=) -> (carry, output)` for a loop outside an RNN."""
    cell = make_cell(library, **rates)
    return functools.partial(cell.apply, {}) if library == "linen" else cell


both_libraries = pytest.mark.parametrize("library", ["linen", "nnx"])
ZEROS = np.zeros((4, 200), np.float32)


def assert_new_masks_for_each_call(call):
    first, second = call(0), call(1)
    assert (first == first[:, :1]).all()
    assert_independent(first, second)


@pytest.mark.parametrize(
    ("lift", "options"),
    [(None, {}), (None, {"split_rngs": {"dropout": True}}), (nn.remat, {}), (nn.jit, {})],
)
def test_each_linen_call_draws_new_masks_from_a_given_carry(lift, options):
    cell = make_cell("linen", lift and lift(jaxdrop.linen.DropoutCell), input_rate=0.5)
    rnn = jaxdrop.linen.RNN(cell, **options)

    def call(seed):
        return rnn.apply({}, ONES, initial_carry=ZEROS, rngs={"dropout": make_key(seed)})

    assert_new_masks_for_each_call(call)
    with jax.check_tracer_leaks(lift is None):
        assert_new_masks_for_each_call(jax.jit(call))


@pytest.mark.parametrize(
    ("lift", "options"),
    [(None, {}), (None, {"broadcast_rngs": ...}), (nnx.remat, {}), (nnx.jit, {})],
)
def test_each_nnx_call_draws_new_masks_from_a_given_carry(lift, options):
    class Lifted(jaxdrop.nnx.DropoutCell):
        __call__ = (lift or (lambda method: method))(jaxdrop.nnx.DropoutCell.__call__)

    def call(rnn):
        return rnn(ONES, initial_carry=ZEROS)

    rnn, jitted = (
        jaxdrop.nnx.RNN(make_cell("nnx", Lifted, input_rate=0.5), **options),
        nnx.jit(call),
    )
    assert_new_masks_for_each_call(lambda _: call(rnn))
    assert_new_masks_for_each_call(lambda _: jitted(rnn))


@both_libraries
def test_the_directions_of_a_bidirectional_rnn_have_independent_masks(library):
    cell, lengths = make_cell(library, input_rate=0.5), np.array([3, 1, 2, 3])
    if library == "linen":
        model = nn.Bidirectional(jaxdrop.linen.RNN(cell), jaxdrop.linen.RNN(cell.clone()))
        model = functools.partial(model.apply, {}, rngs={"dropout": make_key()})
    else:
        model = nnx.Bidirectional(jaxdrop.nnx.RNN(cell), jaxdrop.nnx.RNN(cell))
    carry, outputs = model(ONES, seq_lengths=lengths, return_carry=True)
    assert_same(carry, (ZEROS, ZEROS))
    assert (outputs == outputs[:, :1]).all()
    assert_independent(*np.split(np.asarray(outputs), 2, -1))


@pytest.mark.parametrize(
    "options",
    [
        {"time_major": True, "return_carry": True},
        {"reverse": True, "keep_order": True, "seq_lengths": np.array([12, 5, 9])},
    ],
)
def test_without_dropout_the_rnns_equal_flaxs(options):
    cell = nnx.LSTMCell(16, 4, rngs=nnx.Rngs(0))
    assert_same(jaxdrop.nnx.RNN(cell)(SERIES, **options), nnx.RNN(cell)(SERIES, **options))
    actual, expected = (
        jax.jit(functools.partial(cls(nn.GRUCell(4)).init_with_output, **options))(
            make_key(), SERIES
        )
        for cls in (jaxdrop.linen.RNN, nn.RNN)
    )
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_same(actual, expected)


@both_libraries
def test_in_a_custom_loop_masks_depend_only_on_key_and_time(library):
    step = make_step_function(library, input_rate=0.5)
    first = step(ZEROS, ONES[:, 0], key=make_key(0), time=0)[1]
    assert_same(step(ZEROS + 1, ONES[:, 0], key=make_key(0), time=5)[1], first)
    assert_independent(step(ZEROS, ONES[:, 0], key=make_key(1), time=0)[1], first)


def test_masks_do_not_depend_on_the_parameters():
    cell = jaxdrop.linen.DropoutCell(nn.GRUCell(16), input_rate=0.5, deterministic=False)
    carry, x = SERIES[:, 0], SERIES[:, 1]
    variables = cell.init(make_key(), carry, x, key=make_key())
    gradient = jax.jit(jax.grad(lambda x, v: cell.apply(v, carry, x, key=make_key())[1].sum()))
    updated = jax.tree.map(lambda parameter: parameter + 0.01, variables)
    assert_same(gradient(x, updated) == 0, gradient(x, variables) == 0)
    assert 0.25 < np.mean(gradient(x, variables) == 0) < 0.75


@both_libraries
def test_a_key_for_each_example_renews_only_the_masks_of_a_reset_example(library):
    step = make_step_function(library, input_rate=0.5)
    run = jax.jit(jax.vmap(lambda episode: step(ZEROS[0], ONES[0, 0], key=make_key(episode))[1]))
    before = run(np.array([0, 1, 2]))
    assert (run(np.array([3, 1, 2])) != before).any(1).tolist() == [True, False, False]
    assert (run(np.array([0, 3, 2])) != before).any(1).tolist() == [False, True, False]


@both_libraries
def test_a_cell_in_training_names_both_ways_to_pass_a_key(library):
    message = rf"key is None.*jaxdrop\.{library}\.RNN.*key=key, time=t"
    cell = make_cell(library, input_rate=0.5)
    with pytest.raises(TypeError, match=message):
        nn.RNN(cell).init(make_key(), ONES) if library == "linen" else nnx.RNN(cell)(ONES)
    step = make_step_function(library, zoneout_rate=0.5)
    with pytest.raises(TypeError, match=message):
        step(ZEROS, ZEROS)
    with pytest.raises(TypeError, match="time is None"):
        step(ZEROS, ZEROS, key=make_key())
    with pytest.raises(TypeError, match=r"time must be an integer, got 0\.5"):
        step(ZEROS, ZEROS, key=make_key(), time=0.5)
    with pytest.raises(AttributeError, match=rf"own carry: use jaxdrop\.{library}\.RNN"):
        _ = getattr(jaxdrop, library).RecurrentCarry


def test_an_rnn_needs_a_stream_only_in_training():
    rnn = jaxdrop.nnx.RNN(jaxdrop.nnx.DropoutCell(IdentityCell(), input_rate=0.5))
    with pytest.raises(ValueError, match="rngs=None"):
        rnn(ONES)
    rnn.eval()
    assert_same((rnn(ONES), nnx.RNN(rnn.cell)(ONES)), (ONES, ONES))
    cell = make_cell("linen", input_rate=0.5, rng_collection="noise")
    with pytest.raises(Exception, match='needs PRNG for "noise"'):
        jaxdrop.linen.RNN(cell).apply({}, ONES, rngs={"dropout": make_key()})
    assert_same(jaxdrop.linen.RNN(cell.clone(deterministic=True)).apply({}, ONES), ONES)


class Pair(IdentityCell):
    """Passes one key to two cells, and also outputs the time index."""

    def __init__(self, rngs):
        self.cells = nnx.List(
            [jaxdrop.nnx.DropoutCell(IdentityCell(), input_rate=0.5, rngs=rngs) for _ in range(2)]
        )

    def __call__(self, carry, x, *, key, time):
        outputs = [cell(carry, x, key=key, time=time)[1] for cell in self.cells]
        return carry, (*outputs, jnp.full(len(x), time))


class LinenPair(LinenIdentityCell):
    def setup(self):
        self.cells = [make_cell("linen", input_rate=0.5) for _ in range(2)]

    def __call__(self, carry, x, *, key, time):
        return Pair.__call__(self, carry, x, key=key, time=time)


def test_nested_cells_that_get_one_key_have_independent_masks():
    for first, second, times in (
        jaxdrop.nnx.RNN(Pair(nnx.Rngs(0)))(ONES),
        jaxdrop.linen.RNN(LinenPair()).apply({}, ONES, rngs={"dropout": make_key()}),
    ):
        assert (first == first[:, :1]).all()
        assert_independent(first, second)
        assert times.tolist() == [[0, 1, 2]] * 4


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_equal_linen_cells_under_jit_have_independent_masks(is_wrapped):
    jitted_type = nn.jit(jaxdrop.linen.DropoutCell)

    class JittedPair(LinenPair):
        def setup(self):
            self.cells = [make_cell("linen", jitted_type, input_rate=0.5) for _ in range(2)]

    cell = (
        jaxdrop.linen.DropoutCell(JittedPair(), deterministic=False) if is_wrapped else JittedPair()
    )
    first, second, _ = jaxdrop.linen.RNN(cell).apply({}, ONES, rngs={"dropout": make_key()})
    assert (first == first[:, :1]).all()
    assert_independent(first, second)


def test_a_custom_nnx_cell_gets_a_key_from_the_rnns_stream():
    class CustomCell(IdentityCell):
        def __call__(self, carry, x, key):
            return carry, jaxdrop.dropout(key, x, 0.5).output

    rnn = jaxdrop.nnx.RNN(CustomCell(), rngs=nnx.Rngs(0))
    assert_new_masks_for_each_call(lambda _: rnn(ONES))


def test_nnx_cells_that_vmap_has_stacked_have_independent_masks():
    class ScannedPair(IdentityCell):
        def __init__(self):
            self.cells = nnx.vmap(
                lambda seed: jaxdrop.nnx.DropoutCell(
                    IdentityCell(), input_rate=0.5, rngs=nnx.Rngs(seed)
                )
            )(jax.random.split(make_key()))

        def __call__(self, carry, x, key, time):
            run_layers = nnx.scan(lambda cell: cell(carry, x, key, time)[1], in_axes=0, out_axes=0)
            return carry, tuple(run_layers(self.cells))

    rnn = jaxdrop.nnx.RNN(ScannedPair())
    first, second = rnn(ONES)
    assert (first == first[:, :1]).all()
    assert_independent(first, second)
    assert_independent(first, rnn(ONES)[0])


def test_each_sample_of_an_rnn_has_new_masks():
    nnx_model = jaxdrop.nnx.RNN(make_cell("nnx", input_rate=0.5))
    linen_model = jaxdrop.linen.RNN(make_cell("linen", input_rate=0.5))
    for sample in (
        jaxdrop.nnx.sampler(nnx_model, ONES, initial_carry=ZEROS),
        jaxdrop.linen.sampler(linen_model, {}, ONES, initial_carry=ZEROS),
    ):
        assert_new_masks_for_each_call(lambda seed, sample=sample: sample(make_key(seed)))


def test_an_rnn_can_be_wrapped_and_reuses_no_key():
    rngs = nnx.Rngs(0)
    cell = jaxdrop.nnx.DropoutCell(nnx.GRUCell(16, 4, rngs=rngs), input_rate=0.5, rngs=rngs)
    model = jaxdrop.nnx.DropConnect(jaxdrop.nnx.RNN(cell), 0.5, rngs=rngs)
    assert_close(model(SERIES, deterministic=True), nnx.RNN(cell.cell)(SERIES))
    rnn = jaxdrop.linen.RNN(make_cell("linen", input_rate=0.5))
    model = jaxdrop.linen.InputDropout(rnn, jaxdrop.linen.Dropout(0.0))
    with jax.debug_key_reuse(True):
        run = jax.jit(lambda k: model.apply({}, ONES, deterministic=False, rngs={"dropout": k}))
        assert_new_masks_for_each_call(lambda seed: run(make_key(seed)))


def test_the_masks_of_a_key_are_stable():
    masks = [
        make_step_function(library, input_rate=0.5)(ZEROS[0], ONES[0, 0, :16], key=make_key())[1]
        != 0
        for library in ("linen", "nnx")
    ]
    assert np.packbits(np.asarray(masks)).tolist() == [74, 251, 217, 69]


class TwoCells(nnx.RNNCellBase):
    """Two cells side by side, with a tuple for a state."""

    num_feature_axes = 1

    def __init__(self, first, second):
        self.first, self.second = first, second

    def initialize_carry(self, shape, rngs=None):
        return self.first.initialize_carry(shape, rngs), self.second.initialize_carry(shape, rngs)

    def __call__(self, state, inputs):
        return tuple(zip(self.first(state[0], inputs), self.second(state[1], inputs), strict=True))


class LinenTwoCells(nn.RNNCellBase):
    first: nn.RNNCellBase
    second: nn.RNNCellBase
    num_feature_axes = 1

    def initialize_carry(self, rng, shape):
        return self.first.initialize_carry(rng, shape), self.second.initialize_carry(rng, shape)

    def __call__(self, state, inputs):
        return TwoCells.__call__(self, state, inputs)


def test_each_of_two_grus_drops_its_state_only_inside_its_gates():
    grus = [nnx.GRUCell(16, 16, rngs=nnx.Rngs(0)) for _ in range(2)]
    cell = jaxdrop.nnx.DropoutCell(TwoCells(*grus), state_rate=0.5, rngs=nnx.Rngs(0))
    h, x, masks = np.tanh(SERIES[:, 0]), SERIES[:, 1], []
    for gru in grus:
        gru.dense_h.kernel[...] = jnp.tile(jnp.eye(16), 3)

    def compute_reference(used_inputs):
        r, z, n = jnp.split(grus[0].dense_i(x), 3, -1)
        z = jax.nn.sigmoid(z + used_inputs)
        return (1 - z) * jnp.tanh(n + jax.nn.sigmoid(r + used_inputs) * used_inputs) + z * h

    for output in cell((h, h), x, key=make_key())[1]:
        masks.append(np.isclose(output, compute_reference(2 * h), atol=1e-5))
        assert_close(output, compute_reference(2 * h * masks[-1]), 1e-5)
    assert 0.25 < np.mean(masks) < 0.75 and not np.array_equal(*masks)


def run_linen_rnn(cell, seed=0, variables=None, **options):
    rnn = jaxdrop.linen.RNN(jaxdrop.linen.DropoutCell(cell, deterministic=False, **options))
    variables = variables or make_variables(rnn)
    return rnn.apply(variables, SERIES, rngs={"dropout": make_key(seed)}), variables


@pytest.mark.parametrize("cell_type", [nn.GRUCell, nn.LSTMCell, nn.OptimizedLSTMCell])
def test_a_linen_cell_drops_identically_alone_and_as_the_first_of_two(cell_type):
    (first, second), variables = run_linen_rnn(
        LinenTwoCells(cell_type(16), cell_type(16)), state_rate=0.5
    )

    def run_single_cell(name):
        cell_variables = {"params": {"cell": {"cell": variables["params"]["cell"]["cell"][name]}}}
        return run_linen_rnn(cell_type(16), variables=cell_variables, state_rate=0.5)[0]

    assert_close(first, run_single_cell("first"), 1e-5)
    assert (
        not np.allclose(second, run_single_cell("second"), atol=0.01) and np.abs(second).max() <= 1
    )


def test_a_state_that_is_not_all_reached_is_an_error():
    two = TwoCells(nnx.GRUCell(16, 16, rngs=nnx.Rngs(0)), IdentityCell())
    with pytest.raises(ValueError, match="reaches 48 of the 96"):
        jaxdrop.nnx.RNN(jaxdrop.nnx.DropoutCell(two, state_rate=0.5, rngs=nnx.Rngs(0)))(SERIES)
    with pytest.raises(ValueError, match="reaches 48 of the 96"):
        run_linen_rnn(LinenTwoCells(nn.GRUCell(16), LinenIdentityCell()), state_rate=0.5)


@pytest.mark.parametrize("lift", [nn.jit, nn.remat])
@pytest.mark.parametrize("cell_type", [nn.GRUCell, nn.OptimizedLSTMCell])
def test_a_lifted_linen_cell_equals_the_plain_one_on_every_call(cell_type, lift):
    lifted, options = lift(cell_type)(16), {"state_rate": 0.5, "zoneout_rate": 0.5}
    for seed in range(2):
        expected, variables = run_linen_rnn(cell_type(16), seed, **options)
        assert_close(run_linen_rnn(lifted, seed, variables, **options)[0], expected, 1e-5)


@pytest.mark.parametrize("lift", [nnx.jit, nnx.remat])
@pytest.mark.parametrize("cell_type", [nnx.GRUCell, nnx.LSTMCell])
def test_a_lifted_nnx_cell_equals_the_plain_one_on_every_call(cell_type, lift):
    class Lifted(cell_type):
        __call__ = lift(cell_type.__call__)

    def outputs(cls):
        cell, rngs = cls(16, 16, rngs=nnx.Rngs(0)), nnx.Rngs(0)
        rnn = jaxdrop.nnx.RNN(
            jaxdrop.nnx.DropoutCell(cell, state_rate=0.5, zoneout_rate=0.5, rngs=rngs)
        )
        return rnn(SERIES), rnn(SERIES)

    assert_close(outputs(Lifted), outputs(cell_type), 1e-5)


def test_zoneout_reaches_each_output_that_is_state_and_no_other():
    two = LinenTwoCells(nn.remat(nn.GRUCell)(16), LinenIdentityCell())
    (states, inputs), _ = run_linen_rnn(two, zoneout_rate=0.5)
    assert np.mean(states[:, 1:] == states[:, :-1]) == pytest.approx(0.5, abs=0.08)
    assert_same(inputs, SERIES)


def test_a_cell_in_evaluation_exports_with_symbolic_shapes():
    cell = jaxdrop.linen.DropoutCell(nn.GRUCell(16), zoneout_rate=0.5, deterministic=True)
    rnn = jaxdrop.linen.RNN(cell)
    apply = jax.jit(functools.partial(rnn.apply, make_variables(rnn)))
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, 16"), SERIES.dtype)
    assert_close(jax.export.export(apply)(symbolic).call(SERIES), apply(SERIES))


def test_zoneout_skips_counters_and_a_wrapped_dropout_cell_gets_the_key():
    class Counter(IdentityCell):
        def __call__(self, count, inputs):
            return count + 1, inputs

    inner = jaxdrop.nnx.DropoutCell(Counter(), input_rate=0.5, rngs=nnx.Rngs(0))
    rnn = jaxdrop.nnx.RNN(jaxdrop.nnx.DropoutCell(inner, zoneout_rate=0.5, rngs=nnx.Rngs(1)))
    count, outputs = rnn(ONES, initial_carry=np.zeros(4, np.int32), return_carry=True)
    assert (count == 3).all() and (outputs == outputs[:, :1]).all() and (outputs == 0).any()
