"""JAX, Flax and optax: their values are sent, copied, guarded, averaged and restored."""

import subprocess
import sys

import pytest

pytest.importorskip("flax")  # `make test` collects this file too, and installs no JAX

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
from flax import linen, nnx, struct
from flax.core import FrozenDict
from flows.libraries import Averaging, with_jax
from flows.libraries.with_jax import Net, train_state, trained
from support import ROOT, write
from support.lives import Site

from convoyfl import Collaborator, fedavg
from convoyfl.codec.copying import copy_state
from convoyfl.codec.decoder import load
from convoyfl.codec.encoder import pack
from convoyfl.codec.guard import Guard
from convoyfl.codec.inspector import Inspector
from convoyfl.codec.refusal import Refused
from convoyfl.errors import StorageError
from convoyfl.frameworks.jax import functions
from convoyfl.recovery.format1 import _Rebuilt
from convoyfl.testing import rehearse

pytestmark = [pytest.mark.libraries, pytest.mark.timeout(600)]

NARROW = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int4", "uint4"]
X = np.arange(8, dtype=np.float32).reshape(4, 2)


@struct.dataclass
class Moments:
    mean: jax.Array
    label: str = struct.field(pytree_node=False)


@pytest.fixture(params=["sent", "copied"])
def carry(request, trip):
    if request.param == "copied":
        return lambda value: copy_state({"x": value})["x"]
    return lambda value: trip(value, [f"{with_jax.__name__}.{name}" for name in ("Net", "Linen")])


def seen(tree):
    def plain(leaf):
        is_key = isinstance(leaf, jax.Array) and "key" in str(leaf.dtype)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes()

    return [(type(leaf), jax.typeof(leaf), plain(leaf)) for leaf in jax.tree.leaves(tree)]


@pytest.mark.parametrize("make", [jnp.asarray, np.asarray], ids=["jax", "numpy"])
@pytest.mark.parametrize("dtype", [*NARROW, "float16", "float32", "complex64", "int8", "uint32"])
def test_an_array_keeps_its_dtype_and_is_averaged_in_it(carry, make, dtype):
    low, high, mean = (make(np.full((3, 200), each).astype(dtype)) for each in (1, 3, 2))
    values = [low, make(np.array(1).astype(dtype)), make(np.zeros((0, 2), dtype))]
    assert seen(carry(values)) == seen(values)
    assert seen(fedavg([[low], [high]])) == seen(fedavg(iter([low, high]))) == seen(mean)


def test_narrow_numbers_and_dtypes_travel_and_a_narrow_nan_is_found(carry):
    values = [ml_dtypes.bfloat16(1.5), np.dtype("bfloat16"), jnp.bfloat16, ml_dtypes.bfloat16]
    assert [(type(each), each) for each in carry(values)] == [(type(v), v) for v in values]
    with pytest.raises(ValueError, match="NaN in input 1"):
        fedavg([jnp.ones(2, jnp.bfloat16), jnp.full(2, jnp.nan, jnp.bfloat16)])


def test_a_weak_array_stays_weak_and_a_key_draws_the_same(carry):
    keys = [jax.random.split(jax.random.key(3)), jax.random.key(4, impl="rbg")]
    values = [jnp.asarray(2.0), jnp.array([True]), jax.random.PRNGKey(5), *keys]
    assert seen(carry(values)) == seen(values) == seen(fedavg([values, values]))
    assert (carry(values[0]) * jnp.ones(1, jnp.float16)).dtype == jnp.float16


def test_64_bits_arrive_whole_or_not_at_all(blob_store, vocabulary):
    with jax.enable_x64(True):
        wide = jnp.array([1 + 2**-40])
        packed = pack({"x": wide}, blob_store, vocabulary())
        assert seen(load(packed, blob_store, vocabulary())) == seen(wide)
    for made in copy_state({"x": wide})["x"], fedavg([wide, wide]):
        assert np.asarray(made).tolist() == [1 + 2**-40]
    with pytest.raises(Refused, match=r"self\.x is a JAX array of float64.*JAX_ENABLE_X64=1"):
        load(packed, blob_store, vocabulary())


def test_64_bits_that_a_step_turned_on_survive_a_restart(tmp_path):
    source = """
        import jax
        build = dict
        def step(flow):
            if flow.round == 1:
                jax.config.update("jax_enable_x64", True)
                flow._total = jax.numpy.ones(())
            flow._total = flow._total + 2**-40
            return float(flow._total)
    """
    site = Site(tmp_path, "study", [write(tmp_path / "code" / "study.py", source).parent])
    assert site.live([2], site.live([1]).states[0]).outputs == [1 + 2**-39]


def test_a_donated_array_and_a_nameless_jitted_function_are_refused_with_a_cure(trip):
    gone = jnp.ones(2)
    gone.delete()
    with pytest.raises(Refused, match=r"self\.x\[0\] is a JAX array that has been deleted"):
        trip([gone])
    with pytest.raises(Refused, match="at the top level"):
        trip(jax.jit(jnp.sum))
    assert trip(trained) is trained


def test_a_train_state_goes_on_training_with_its_optimizer(carry):
    state = trained(train_state(), X)
    assert seen(trained(carry(state), X)) == seen(trained(state, X))


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.1, momentum=0.9)),
        optax.inject_hyperparams(optax.adam)(optax.warmup_cosine_decay_schedule(0.1, 1, 2, 9)),
        optax.MultiSteps(optax.lion(0.1, mu_dtype=jnp.bfloat16), 1),
        optax.multi_transform({"a": optax.rmsprop(0.1)}, {"w": "a"}),
        optax.adafactor(0.1),
    ],
    ids=["chain", "inject", "multi-steps", "multi-transform", "adafactor"],
)
def test_an_optimizer_and_its_state_give_the_same_update(carry, tx):
    params = {"w": jnp.asarray(X)}
    state = tx.init(params)
    arrived, its_state = carry((tx, state))
    its_state = fedavg([its_state, state])
    assert seen(arrived.update(params, its_state, params)) == seen(tx.update(params, state, params))


def test_a_state_can_name_only_functions_that_compute():
    for module, name in [("os", "getenv"), ("jax._src.nn.functions", "np"), ("jax", "jit")]:
        with pytest.raises(LookupError):
            functions.make_function(module, name)
    place = "optax._src.transform", "scale.<locals>.update_fn", 0
    with pytest.raises(LookupError, match="same version"):
        functions.make_closure(*place, ("renamed",), {}, None, None)


def test_an_nnx_model_keeps_its_ties_and_its_random_stream(carry):
    net = Net(nnx.Rngs(0))
    optimizer = nnx.Optimizer(net, optax.adam(0.1), wrt=nnx.Param)
    arrived, its_optimizer = carry((net, optimizer))
    merged = nnx.merge(*carry(nnx.split(net)))
    assert arrived.second.kernel is arrived.first.kernel is not net.first.kernel
    assert seen(arrived(X)) == seen(merged(X)) == seen(net(X))
    for model, each in (net, optimizer), (arrived, its_optimizer):
        each.update(model, nnx.grad(lambda model: model(X).sum())(model))
    assert seen(nnx.state(arrived)) == seen(nnx.state(net))


def test_a_linen_module_that_arrives_is_not_taken_for_another(trip):
    layer = linen.Dense(2)
    both = linen.Sequential([layer, trip(layer)])
    assert len(both.init(jax.random.key(0), X)["params"]) == 2


@pytest.mark.parametrize("given", [list, iter])
def test_an_average_is_of_the_models_own_kind(carry, given):
    def models(x):
        array = jnp.full(2, x)
        return [FrozenDict(a={"b": array}), Moments(array, "a"), nnx.State({"a": nnx.Param(array)})]

    mean = fedavg(given([carry(models(1.0)), models(5.0)]), [3, 1])
    assert jax.tree.structure(mean) == jax.tree.structure(models(2.0))
    assert seen(mean) == seen(models(2.0))

    nets = [Net(nnx.Rngs(seed)) for seed in (0, 1)]
    net = fedavg(given(nets))
    assert net.second.kernel is net.first.kernel
    assert np.allclose(net.first.kernel[...], sum(each.first.kernel[...] for each in nets) / 2)
    assert seen(nnx.state(net, nnx.RngState)) == seen(nnx.state(nets[0], nnx.RngState))

    states = [train_state().replace(step=4), trained(train_state(1), X)]
    state = fedavg(given(states), [1, 2])
    assert (state.step, type(state.step), trained(state, X).step) == (2, int, 3)
    with pytest.raises(ValueError, match=r"model\['mean'\] holds NaN in input 1"):
        fedavg(given([models(1.0)[1], models(np.nan)[1]]))


def test_a_private_array_and_its_views_are_guarded_and_a_models_weights_are_not():
    rows = jnp.asarray(X)
    key = jax.random.key(0)
    net = Net(nnx.Rngs(0))
    guard = Guard([], "__main__")
    guard.protect({"rows": rows, "key": key, "net": net})
    views = [rows, rows[:], jax.device_put(rows), np.asarray(rows)[1:], jax.random.key_data(key)]
    for view in views:
        with pytest.raises(Refused, match="private attribute"):
            Inspector(guard).attributes({"x": view})
    weights = jax.tree.map(np.asarray, nnx.state(net, nnx.Param))
    Inspector(guard).attributes({"x": [rows.copy(), weights, Net(nnx.Rngs(1)), jax.jit(jnp.sum)]})


def test_models_that_go_round_a_federation_pass_a_rehearsal():
    rehearse(lambda: Averaging(with_jax.step, rounds=2), [Collaborator("north", with_jax.build)])


def test_the_example_learns():
    example = ROOT / "examples" / "jax_model.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1]) > 0.9


def test_format_1_finds_objects_where_it_counted_them(vocabulary):
    """The positions are those that the last release with that format gives."""
    arrays = [jnp.ones(2), jax.random.key(0), jnp.bfloat16, np.ones(2, jnp.bfloat16), []]
    held = [jnp.tanh, jax.nn.relu, optax.adam(0.1), []]
    found = _Rebuilt({"arrays": arrays, "held": held}, vocabulary()).objects
    assert found["arrays", 14] is arrays[-1]
    assert found["held", 37] is held[-1]


def test_a_setting_that_cannot_be_set_again_fails_the_restart_by_name(tmp_path):
    source = """
        import jax
        build = dict
        def step(flow):
            if flow.round == 1:
                jax.config.update("jax_default_matmul_precision", "highest")
            return jax.config.jax_default_matmul_precision
    """
    site = Site(tmp_path, "study", [write(tmp_path / "code" / "study.py", source).parent])
    with pytest.raises(StorageError, match=r"jax\.config\.jax_default_matmul_precision.*top level"):
        site.live([2], site.live([1]).states[0])
