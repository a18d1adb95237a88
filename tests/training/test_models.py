"""The model that a run starts with: grown from another, or made from scratch."""

import dataclasses

import jax
import numpy as np
import pytest

from aurora_jax import cli
from aurora_jax.channels import Channel, published_statistics
from aurora_jax.checkpoints.folder import open_model, save_model
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.model import Aurora, examples, parameter_shapes
from aurora_jax.model.variants import PRETRAINED, V1_5, V1_5_ENS
from aurora_jax.training import design
from aurora_jax.training.aurora import family, growing
from aurora_jax.training.recipe import new_recipe
from aurora_jax.training.stages import STAGES
from tests.training.small import ARCHITECTURE, CONFIG, GRID, START, every, weather
from tests.training.test_samples import recipe


def predict(model, params, static, state, times=START, lead=None):
    def step(params, constants, state, clock):
        return model.step(model.prepare(params, constants), state, clock, jax.random.key(0))

    return np.asarray(jax.jit(step)(params, model.constants(static), state, model.clock(times, lead)))


def test_stages_1_and_2_make_the_published_architectures_of_the_pretrained_one():
    grown = growing.with_variables(PRETRAINED, V1_5.surf_vars, (), V1_5.static_vars)
    first = family.for_objective(grown, STAGES["stage1"].settings)
    assert first == V1_5.replace(drop_path=0.1)
    assert family.for_objective(first, STAGES["stage2"].settings) == V1_5_ENS
    with pytest.raises(UserError, match="The model has noise"):
        family.for_objective(V1_5_ENS, STAGES["stage1a"].settings)


def test_growing_changes_no_forecast():
    """New variables and statics, `slt` turned into masks, the new lead-time embedding and noise, at once."""
    old = CONFIG.replace(
        surf_vars=("2t", "msl"),
        static_vars=("lsm", "slt"),
        output_only_surf_vars=(),
        rollout_input_clipping=(),
        variable_lead_time=False,
        use_updated_lead_time_embedding=False,
    )
    masks = [f"slt_{soil}" for soil in range(8)]
    new = growing.with_variables(old, ["tcc", "scaled_tp_1h", "insolation"], ["q"], ["anor", *masks])
    new = family.for_objective(new, STAGES["stage2"].settings)
    statistics = {**published_statistics(), "slt": (2.0, 3.0), "slt_4": (0.2, 0.5)}
    before, after = Aurora(old, GRID, statistics), Aurora(new, GRID, statistics)
    params = examples.random_parameters(old)
    grown = growing.grow(params, old, new, statistics)
    assert jax.tree.map(np.shape, grown) == jax.tree.map(np.shape, parameter_shapes(new))
    assert "slt" not in new.static_vars

    fields, static = examples.random_inputs(after)
    static["slt"] = np.random.default_rng(0).integers(0, 8, after.grid.shape)
    static |= {name: static["slt"] == soil for soil, name in enumerate(masks)}
    state = after.normalisation(after.inputs).normalise(fields)[None]
    expected = predict(before, params, static, state[:, :, [after.inputs.index(c) for c in before.inputs]])
    found = predict(after, grown, static, state)
    kept = [after.outputs.index(channel) for channel in before.outputs]
    np.testing.assert_allclose(found[:, kept], expected, atol=2e-5)
    assert not np.delete(found, kept, 1).any()


def test_your_own_variables_are_measured_on_the_training_period(model_folder, tmp_path):
    data = weather([*CONFIG.outputs, Channel("2d"), Channel("ozone"), Channel("w", 500), Channel("w", 850)])
    data["ozone"][30:] += 100
    data["roughness"] = data["ozone"][0].drop_vars("time") * 2
    options = {
        "from_": str(model_folder),
        "train": "2024-01-01/2024-01-07",
        "validate": "2024-01-09/2024-01-10",
    }
    made = recipe(
        "stage1", data, tmp_path=tmp_path, add_variables=["ozone,w,roughness"], output_only=["w"], **options
    )
    config, statistics = made.description.config, made.description.statistics
    assert {"2d", "ozone"} < set(config.surf_vars)
    assert (config.static_vars, config.output_only_atmos_vars) == (("lsm", "roughness"), ("w",))
    assert statistics["2d"] == published_statistics()["2d"]
    seen = data.isel(time=slice(28))
    for key, field in {
        "ozone": seen.ozone,
        "w_850": seen.vertical_velocity[:, 1],
        "roughness": seen.roughness,
    }.items():
        np.testing.assert_allclose(statistics[key], (field.mean(), field.std()), rtol=1e-4, atol=1e-6)
    np.testing.assert_array_equal(made.description.static_fields["roughness"], data.roughness)


def test_a_prepared_stores_statistics_bring_nothing_of_the_validation_period(tmp_path):
    data, file, store = weather([Channel("msl")]), str(tmp_path / "weather.nc"), str(tmp_path / "store.zarr")
    data.mean_sea_level_pressure[36:] += 3000
    data.to_netcdf(file)
    assert cli.main(["prepare", "--input", file, "--out", store]) == 0
    made = new_recipe(STAGES["stage1"], {"data": [store], "size": "tiny"}, 1, print)
    seen = data.mean_sea_level_pressure[:36].astype(float)
    np.testing.assert_allclose(made.description.statistics["msl"], (seen.mean(), seen.std()), rtol=1e-5)


@pytest.mark.parametrize(
    ("names", "surface", "levels"),
    [
        ([("2t", None)], ("2t", "insolation"), ()),
        ([("z", 500), ("z", 700), ("z", 850), ("msl", None)], ("msl", "insolation"), (500, 700, 850)),
        ([("t", 850)], ("insolation",), (850,)),
    ],
)
def test_from_scratch_the_first_forecast_is_already_better_than_persistence(names, surface, levels, tmp_path):
    """Each level is given its own weather, so that one mistaken for another would show."""
    data = weather([Channel(*name) for name in names], every(6, 60))
    for field in (field for field in data.values() if "level" in field.dims):
        for index in range(field.shape[1]):
            field[:, index] = np.roll(field[:, index], 9 * index, -1)
    made = recipe("stage1", data, tmp_path=tmp_path, size="tiny", architecture=ARCHITECTURE)
    assert (made.model.config.surf_vars, made.model.config.levels) == (surface, levels)
    some = list(made.validation.spread(4))
    state, targets = np.stack([s.state for s in some]), np.stack([s.targets[0] for s in some])
    found = predict(made.model, made.first_parameters(), {}, state, [s.start for s in some])
    errors = (np.abs(forecast - targets).mean((0, 2, 3)) for forecast in (found, state[:, -1]))
    np.testing.assert_array_less(next(errors), 0.6 * next(errors))


@pytest.mark.parametrize(("minutes", "hours"), [(10, 6), (20, 6), (90, 6), (240, 4), (1440, 24)])
def test_the_step_is_six_hours_wherever_the_times_allow(minutes, hours):
    assert design.timestep_hours(START + np.arange(9) * np.timedelta64(60 * minutes, "s")) == hours


def test_variables_on_different_levels_all_take_part(tmp_path):
    data = weather([Channel("z", 500), Channel("u", 500)]).rename(level="isobaricInhPa")
    other = weather([Channel("t", 850)])
    made = recipe("stage1", data, other, tmp_path=tmp_path, size="tiny")
    assert made.model.inputs == (Channel("t_850"), Channel("z", 500), Channel("u", 500))
    np.testing.assert_allclose(
        made.description.statistics["t_850"][0], other.temperature[:36].mean(), rtol=1e-5
    )


@pytest.mark.parametrize(
    ("shape", "hours", "patch", "step"), [((19, 36), 24, 3, 24), ((181, 360), 3, 6, 6), ((11, 13), 4, 1, 4)]
)
def test_the_patch_and_the_step_suit_the_data(shape, hours, patch, step, tmp_path):
    data = weather([Channel("msl")], every(hours, 16), Grid.regular(*shape))
    made = recipe("stage2", data, tmp_path=tmp_path, size="tiny")
    assert (made.model.config.patch_size, made.model.config.timestep_hours) == (patch, step)
    assert step in made.training.leads


@pytest.mark.parametrize(
    ("start", "hours", "expected"),
    [
        (None, 3, [0, 3, 6, 9, 12]),
        ({"variable_lead_time": False}, 6, [0, 6, 12]),
        ({"origin": {"leads": [1, 6]}}, 6, [0, 1, 6, 12]),
        ({}, 6, None),
    ],
    ids=["scratch", "fixed step", "earlier run", "published"],
)
def test_a_model_knows_the_leads_of_all_its_stages(start, hours, expected, model_folder, tmp_path):
    given = {"size": "tiny", "architecture": ARCHITECTURE}
    if start is not None:
        stored = open_model(model_folder)
        config = stored.config.replace(variable_lead_time=start.get("variable_lead_time", True))
        described = dataclasses.replace(stored, config=config, origin=start.get("origin", {}))
        given = {"from_": str(save_model(tmp_path / "start", described, stored.load_params()).path)}
    made = recipe("stage1", weather(times=every(hours, 80)), tmp_path=tmp_path, **given)
    assert made.description.leads == expected
