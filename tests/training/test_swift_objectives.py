"""Swift's objectives, optimiser and schedules, against the specification written out plainly."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from aurora_jax import mesh
from aurora_jax.channels import Channel
from aurora_jax.grid import Grid
from aurora_jax.model import Compute
from aurora_jax.swift import SwiftConfig, examples, objectives, residual_key
from aurora_jax.training.defaults import choose_settings
from aurora_jax.training.groups import by_path, count, part, selects
from aurora_jax.training.objective import NOISE, make_batch, noise_keys, sample_keys
from aurora_jax.training.optimiser import Averaging, Optimiser
from aurora_jax.training.recipe import optimiser_for
from aurora_jax.training.stages import STAGES
from aurora_jax.training.step import TrainStep
from aurora_jax.training.swift import family
from aurora_jax.training.swift.objectives import HIDING, TIME, FineTuning, Pretraining, Taught
from tests.training.small import START, assert_same_gradients

pytestmark = pytest.mark.usefixtures("quick_compiles")

CONFIG = SwiftConfig(
    channels=(Channel("2t"), Channel("z", 500)),
    forcings=("tisr", "lsm"),
    grid_shape=(8, 16),
    window_size=(2, 2),
    shift_size=(1, 1),
    embed_dim=16,
    depth=1,
    num_heads=2,
    mlp_dim=16,
)
GRID, HOURS = Grid.regular(8, 16), np.array([6, 24, 12, 6])
CHANGE = {6: 0.5, 12: 0.8, 24: 1.4}
"""Of the fields, whose own scale is 2."""


def swift(**changes):
    config = CONFIG.replace(**changes)
    statistics = dict.fromkeys(family.neutral_statistics(config), (0, 2)) | {"tisr": (1e6, 1e6)}
    statistics |= {residual_key(c, hours): (0, CHANGE[hours]) for c in config.channels for hours in CHANGE}
    return config.model(GRID, statistics)


def inputs(model, steps):
    random = np.random.default_rng(0)
    fields = random.standard_normal((4, 1 + steps, len(model.outputs), *GRID.shape), np.float32)
    batch = make_batch(model, fields[:, :1], fields[:, 1:], np.repeat(START, 4), range(4), HOURS, seen=30)
    constants = model.constants({name: random.random(GRID.shape) for name in model.config.static_vars})
    return examples.random_parameters(model.config), constants, batch


SCALES = np.float32([CHANGE[hours] / 2 for hours in HOURS])[:, None, None, None]
WEIGHTS = objectives.loss_weights(CONFIG.channels, GRID)


def assert_same(objective, plain, params, constants, batch):
    found = jax.jit(objective.loss_and_gradients)(params, constants, batch)
    expected = jax.jit(jax.value_and_grad(plain))(params)
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-4)
    assert_same_gradients(found[1], expected[1], 1e-3)


@pytest.mark.parametrize("objective", ["trigflow", "consistency"])
def test_pretraining_noises_each_samples_own_residual(objective):
    """With condition dropout and learned weighting; for consistency also a larger teacher and the warm-up."""
    model = swift(objective=objective, condition_dropout=0.5, learned_weighting=True)
    teacher = swift(objective="trigflow", embed_dim=24)
    (params, constants, batch), taught = inputs(model, 1), examples.random_parameters(teacher.config, 1)
    z = jax.vmap(lambda key: jax.random.normal(key, (2, 8, 16)))(sample_keys(batch.seeds, NOISE))
    t = jax.vmap(objectives.noise_times)(sample_keys(batch.seeds, TIME))
    hidden = jax.vmap(jax.random.bernoulli)(sample_keys(batch.seeds, HIDING))
    assert 0 < hidden.sum() < 4
    seen = np.where(np.reshape(hidden, (4, 1, 1, 1, 1)), 0, batch.state)
    x0 = (batch.targets[:, 0] - batch.state[:, 0]) / SCALES

    def network(model, params):
        weights = model.prepare(params, constants)
        return model.network(weights, model.encode(weights, seen, model.clock([START] * 4, HOURS)), HOURS)

    def plain(params):
        arguments = network(model, params), x0, z, t, WEIGHTS
        if objective == "trigflow":
            terms = objectives.trigflow_loss(*arguments)
        else:
            terms = objectives.consistency_loss(*arguments, 0.25, teacher=network(teacher, taught))
        u = model.log_variance(model.prepare(params, constants), t, HOURS)
        return (jnp.exp(-u) * terms + 2 * u).mean()

    ours = Pretraining(model, tangent_warmup=120, teacher=teacher)
    assert_same(ours, plain, params, Taught(constants.static, taught), batch)


@pytest.mark.parametrize(("scored", "detached"), [("increment", 0), ("state", 1)])
def test_fine_tuning_scores_the_last_step_and_its_gradient_runs_back_through_time(scored, detached):
    model, steps = swift(), 2
    params, constants, batch = inputs(model, steps)

    def plain(params):
        weights, states = model.prepare(params, constants), [jnp.repeat(batch.state, 2, 0)]
        for step in range(steps):
            hours = np.repeat(HOURS, 2)
            clock = model.clock(START + step * hours.astype("timedelta64[h]"), hours)
            state = model.step(weights, states[-1], clock, noise_keys(batch.seeds, step, 2))[:, None]
            states.append(jax.lax.stop_gradient(state) if step < detached else state)
        forecast, truth = states[-1][:, 0], batch.targets[:, -1]
        if scored == "increment":
            forecast, truth = forecast - states[-2][:, 0], truth - batch.targets[:, -2]
        one, other, truth = forecast[::2] / SCALES, forecast[1::2] / SCALES, truth / SCALES
        cells = (abs(one - truth) + abs(other - truth) - abs(one - other)) / 2
        return (cells * WEIGHTS / objectives.row_weights(GRID).mean()).mean((0, 2, 3)).sum()

    assert_same(FineTuning(model, detached_steps=detached, scored=scored), plain, params, constants, batch)


@pytest.mark.parametrize(
    ("kind", "steps", "kernels"),
    [
        (Pretraining, 1, "cudnn"),  # Any but the plain ones make the tangent take a pass of its own.
        pytest.param(Pretraining, 1, "xla", marks=pytest.mark.slow),
        pytest.param(FineTuning, 3, "xla", marks=pytest.mark.slow),
    ],
)
def test_a_mesh_accumulation_and_recomputation_change_no_gradient(kind, steps, kernels):
    """A missing target must not spoil it either."""
    model = swift(depth=1 + (kernels == "xla"), condition_dropout=0.3)
    params, constants, batch = inputs(model, steps)
    batch.targets[0, -1, 1, :3] = np.nan
    expected = jax.jit(kind(model, state_noise=0.3).loss_and_gradients)(params, constants, batch)
    spread = model.with_compute(Compute(kernels=kernels, mesh=mesh.MeshShape(1, 2, 2).build(), remat=True))
    step = TrainStep(kind(spread, state_noise=0.3), Optimiser(1e-3, 10), micro_batches=2)
    halves = [step.place(jax.tree.map(lambda leaf, i=i: leaf[i : i + 2], batch)) for i in (0, 2)]
    state, metrics = step(step.start(params), step.place_constants(constants), halves)
    np.testing.assert_allclose(metrics.loss, expected[0], rtol=1e-4)
    assert metrics.applied
    assert_same_gradients(optax.tree.scale(10, state.optimiser.first), expected[1], 1e-3)


def test_noise_on_the_state_is_of_any_size_up_to_its_setting_and_spares_the_target():
    model = swift()
    batch = inputs(model, 1)[2]
    batch = jax.tree.map(lambda leaf: np.repeat(leaf, 50, 0), batch)
    batch = batch._replace(seeds=np.arange(400, dtype=np.uint32).reshape(-1, 2))
    rough = jax.jit(Pretraining(model, state_noise=0.3)._roughened)(batch)
    sizes = ((rough.state - batch.state)[:, 0] / np.repeat(SCALES, 50, 0)).std((1, 2, 3))
    np.testing.assert_allclose(
        np.quantile(sizes, [0, 0.25, 0.5, 0.75, 1]), np.linspace(0, 0.3, 5), atol=0.035
    )
    np.testing.assert_array_equal(rough.targets, batch.targets)


def test_growing_changes_no_forecast():
    before = swift(lora_rank=1)
    after = swift(channels=(*CONFIG.channels, Channel("q", 850)), forcings=("tisr", "lsm", "z"), lora_rank=3)
    params, (_, constants, batch) = examples.random_parameters(before.config), inputs(after, 1)
    grown = family.grow(params, before.config, after.config, {}, 0)
    noise = np.random.default_rng(1).standard_normal((4, *after.noise_shape), np.float32)

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def predict(model, params, held):
        weights = model.prepare(params, constants._replace(static=constants.static[: held - 1]))
        return model.step(weights, batch.state[:, :, :held], model.clock([START] * 4), noise[:, :, :held])

    found = predict(after, grown, 3)
    np.testing.assert_allclose(found[:, :2], predict(before, params, 2), atol=1e-5)
    np.testing.assert_array_equal(found[:, 2], batch.state[:, 0, 2])
    assert grown["blocks_0"]["lora_qkv_A"]["kernel"].all()


def authors(name, **given):
    return choose_settings(STAGES[name], given, {} if name == "swift_finetune" else None, 1, rehearsal=False)


def test_the_defaults_at_full_size_are_the_authors():
    diffusion, consistency, tuning = map(authors, ("swift_diffusion", "swift_consistency", "swift_finetune"))
    for s in diffusion, consistency:
        assert (s.size, s.steps, s.batch, s.warmup) == ("full", 125_000, 120, round(2e6 / 120))
        curve = optimiser_for(s).curve(np.array([-1, s.warmup - 1, (s.warmup + s.steps) // 2, s.steps]))
        np.testing.assert_allclose(curve, [1e-4, 1, 0.5, 1e-4], rtol=1e-3)
    rows = [
        (s.rate, s.muon_rate, s.epsilon, s.weight_decay, s.clip_norm)
        for s in (diffusion, consistency, tuning)
    ]
    assert rows == [(5e-4, None, 1e-6, 1e-5, 0), (3e-4, 0.02, 1e-10, 0.01, 0), (1e-5, None, 1e-6, 1e-5, 0)]
    assert (consistency.tangent_warmup, consistency.ema_half_life) == (3_000_000, 500_000)
    assert (tuning.warmup, tuning.schedule, tuning.members) == (0, "constant", 2)
    assert [rollout for rollout, _ in tuning.phases()] == [1, 2, 3, 4, 8]
    ends = [end * 120 for _, end in tuning.phases()]
    np.testing.assert_allclose(ends, [1.5e6, 3e6, 4e6, 4.5e6, 5e6], atol=120)

    shapes = SwiftConfig().parameter_shapes()
    assert count(part(shapes, optimiser_for(consistency).by_muon)) == 214_106_256
    undecayed = part(shapes, functools.partial(selects, diffusion.undecayed))
    assert count(undecayed) == (8192 + 12 * 4) * 1056


def test_a_shorter_run_goes_through_the_same_course():
    s = authors("swift_consistency", samples=150_000, batch=10, rate=6e-4)
    assert (s.warmup, s.tangent_warmup, s.ema_half_life, s.muon_rate) == (2000, 30_000, 5000, 0.04)
    assert authors("swift_consistency", samples=150_000, tangent_warmup=7).tangent_warmup == 7
    s = authors("swift_finetune", steps=10)
    assert [s.rollout_at(step) for step in range(10)] == [1, 1, 1, 2, 2, 2, 3, 3, 4, 8]
    assert authors("swift_finetune", steps=10, rollout=3).phases() == [(3, 10)]


def test_muon_and_adamw_take_the_authors_steps():
    """In their layout, [output, input]."""
    shapes = {"qkv/kernel": (12, 4), "down/kernel": (4, 6), "logit_scale": (1, 3), "norm1/scale": (1, 4)}
    random = np.random.default_rng(0)

    def ours(tensors):
        layout = {"logit_scale": np.asarray, "norm1/scale": np.ravel}
        return {f"blocks_0/{name}": layout.get(name, np.transpose)(x) for name, x in tensors.items()}

    def newton_schulz(y):
        if len(y) > y.shape[1]:
            return newton_schulz(y.T).T
        y = y / (np.linalg.norm(y) + 1e-7)
        for _ in range(5):
            y = 3.4445 * y - 4.7750 * (y @ y.T) @ y + 2.0315 * (y @ y.T) @ (y @ y.T) @ y
        return y

    optimiser = dataclasses.replace(
        optimiser_for(authors("swift_consistency")), warmup=0, schedule="constant"
    )
    transformation = optimiser.transformation()
    theta = {name: random.standard_normal(shape) for name, shape in shapes.items()}
    params, m, v = ours(theta), dict.fromkeys(shapes, 0), 0
    state, update = transformation.init(params), jax.jit(transformation.update)
    for step in 1, 2, 3:
        gradients = {name: random.standard_normal(shape) for name, shape in shapes.items()}
        updates, state = update(ours(gradients), state, params)
        params = optax.apply_updates(params, by_path(updates))
        for name, g in gradients.items():
            if name == "norm1/scale":
                m[name], v = 0.9 * m[name] + 0.1 * g, 0.95 * v + 0.05 * g**2
                rate, move = 3e-4, m[name] / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.95**step)) + 1e-10)
            else:
                m[name] = 0.95 * m[name] + 0.05 * g
                rate, move = (
                    0.02,
                    max(1, len(g) / g.shape[1]) ** 0.5 * newton_schulz(0.05 * g + 0.95 * m[name]),
                )
            theta[name] = (1 - rate * 0.01) * theta[name] - rate * move
    for path, expected in ours(theta).items():
        np.testing.assert_allclose(params[path], expected, atol=5e-6, err_msg=path)
    assert [*by_path(state.second)] == ["blocks_0/norm1/scale"]


@pytest.mark.parametrize(
    ("seen", "step", "half_life"), [(0, 0, 0), (0, 100, 600), (0, 10**5, 5e5), (15_000_000, 0, 5e5)]
)
def test_the_averages_half_life_grows_with_the_samples_of_all_stages(seen, step, half_life):
    found = Averaging(500_000, 120, seen).update({"x": 0.0}, {"x": 1.0}, jnp.int32(step))
    assert found["x"] == pytest.approx(1 - 2 ** (-120 / half_life) if half_life else 1, rel=1e-5)
