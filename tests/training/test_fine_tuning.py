"""Fine-tuning Aurora: with adapters, in part, with a new variable as the docs do it, and in every variant."""

import re
import shlex
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr

import aurora_jax
from aurora_jax import cli
from aurora_jax.checkpoints.folder import ModelDescription, open_model, save_model
from aurora_jax.grid import Grid
from aurora_jax.model import examples
from aurora_jax.training import command, defaults
from aurora_jax.training.groups import by_path, selects
from aurora_jax.training.log import read_metrics
from aurora_jax.training.objective import Objective, make_batch
from aurora_jax.training.settings import Settings
from tests.reference.published import CASES, START
from tests.training.small import ARCHITECTURE, CONFIG, ROOT, every, losses, saved, stage, weather
from tests.training.test_samples import recipe

pytestmark = pytest.mark.usefixtures("quick_compiles")


def commands(text):
    """The words of each command in the page's examples."""
    found, shell = [], {}
    for line in "\n".join(re.findall(r"```\n(.*?)```", text, re.S)).replace("\\\n", " ").splitlines():
        if assigned := re.fullmatch(r'(\w+)="(.*)"', line):
            shell[assigned[1]] = assigned[2]
        elif line.startswith(("python -m experiments", "aurora-jax")):
            found.append(shlex.split(re.sub(r"\$(\w+)", lambda name: shell[name[1]], line), comments=True))
    return found


def type_in(words, *more):
    return stage(words[2].split(".")[1], *words[3:], *more) if words[0] == "python" else cli.main(words[1:])


@pytest.mark.parametrize("page", sorted((ROOT / "docs").glob("*training*.md")), ids=lambda page: page.name)
def test_every_training_command_in_the_docs_has_options_that_go_together(page, monkeypatch):
    def check(stage, arguments):
        defaults.check_given(stage, command._given(arguments, Settings))

    monkeypatch.setattr(command, "_run", check)
    assert not any(type_in(words) for words in commands(page.read_text()) if words[0] == "python")


def test_the_docs_example_adds_a_variable_and_forecasts_it(model_folder, tmp_path, monkeypatch):
    """Only the run is shorter, and a small model stands in for the published one."""
    monkeypatch.chdir(tmp_path)
    Path("v1.5").symlink_to(model_folder)
    fields = weather(CONFIG.outputs, every(6, 40, np.datetime64("2024-09-20", "s")))
    ozone = (fields["2m_temperature"] / 4e4).assign_attrs(units="kg m-2")
    fields.to_zarr("era5.zarr", zarr_format=2)
    ozone.rename("tco3").to_netcdf("ozone.nc")
    training, forecasting = commands((ROOT / "docs" / "training-fine-tuning.md").read_text())[:2]
    assert type_in(training, "--steps", 50, "--batch", 1, "--rate", 3e-3, "--checkpoint-every", 50) == 0
    assert type_in(forecasting) == 0

    run = Path("runs/ozone")
    (_, first), (_, last) = losses(run, "validation/gtco3")
    assert last < 0.9 * first
    before, after = (by_path(open_model(model).load_params()) for model in (model_folder, run))
    for path, leaf in after.items():
        assert (leaf == before[path]).all() if path in before else leaf.any(), path
    assert {name[6:] for name in saved(run) if name.startswith("first/")} == after.keys() - before.keys()
    with xr.open_zarr("ozone-forecast.zarr") as forecast:
        assert abs(float(forecast.total_column_ozone.mean() - ozone.mean())) < ozone.std()


@pytest.mark.parametrize(
    ("given", "trained"),
    [
        ({"lora": 2}, ["lora"]),
        ({"lora": 2, "freeze": ["none"]}, [".*"]),
        ({"lora": 2, "freeze": ["backbone", "encoder"]}, ["lora", "decoder"]),
        ({"freeze": ["base"], "members": 2}, ["noise"]),
    ],
)
def test_what_lora_and_freeze_leave_to_train(given, trained, model_folder, tmp_path):
    made = recipe("stage1a", weather(), tmp_path=tmp_path, from_=str(model_folder), **given)
    for path in by_path(made.model.config.parameter_shapes()):
        assert selects(made.settings.freeze, path) != selects(trained, path), path
    assert not made.model.config.use_lora or made.model.config.lora_steps > 10_000


def variant(name, folder):
    """Its folder, and weather that alternates between two random states."""
    model, (fields, static) = CASES[name].model, CASES[name].inputs()
    grid, count = Grid.regular(*static["z"].shape), 20
    description = ModelDescription(model.config, model.statistics, grid, static)
    save_model(folder / "model", description, examples.random_parameters(model.config))
    times, levels = START + np.arange(count) * model.timestep, list(model.config.levels)
    data = xr.Dataset(coords={"time": times, "lat": grid.lat, "lon": grid.lon, "level": levels})
    for name, level in fields:
        if level is None:
            data[name] = ("time", "lat", "lon"), fields[name, None][np.arange(count) % 2]
        elif level == levels[0]:
            column = np.stack([fields[name, each] for each in levels], 1)
            data[name] = ("time", "level", "lat", "lon"), column[np.arange(count) % 2]
    data.to_netcdf(folder / "weather.nc")
    return folder / "model", folder / "weather.nc"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("wave", "stage1a --lora 8 --freeze encoder"),
        ("wave", "stage2a"),
        ("air-pollution", "stage1a --lora 12"),
        ("air-pollution", "stage1"),
        ("finetuned", "stage2 --lora 8"),
        ("12h", "stage1 --lora 4"),
        ("highres", "stage1a"),
    ],
)
def test_every_variant_fine_tunes_and_then_forecasts(name, options, tmp_path):
    model, data = variant(name, tmp_path)
    run, short = tmp_path / "run", "--steps 20 --batch 1 --rate 1e-3 --validation-samples 2"
    assert stage(*options.split(), *short.split(), "--from", model, "--data", data, "--out", run) == 0
    assert all(record.get("applied", True) for record in read_metrics(run))
    (_, first), (_, last) = losses(run, "validation_loss")
    assert last < first
    forecaster = aurora_jax.load(run)
    forecast = forecaster.forecast(data, "2024-01-02T12", "12h")
    assert np.isfinite(forecast["2m_temperature"]).all()
    if name == "wave":
        heights = next(field for field in forecast.values() if "significant_height_of_combined" in field.name)
        assert np.isnan(heights.to_numpy()[..., open_model(run).static_fields["wmb"][:-1] == 0]).all()


def test_adapters_that_a_single_step_never_reaches_are_refused(tmp_path, capsys):
    model, data = variant("wave", tmp_path)
    assert stage("stage1", "--lora", 8, "--from", model, "--data", data, "--out", tmp_path / "run") == 1
    assert "from a rollout's second step on" in capsys.readouterr().err


def test_waves_are_scored_in_parts_and_a_blank_field_is_not_a_calm_sea():
    waves = {"density_channel_surf_vars": ("swh", "mwd"), "angle_surf_vars": ("mwd",), "stochastic": True}
    config = CASES["wave"].model.config.replace(
        surf_vars=("swh", "mwd"), static_vars=("wmb",), atmos_vars=(), levels=(), **waves
    )
    model = config.model(Grid.regular(8, 16))
    objective, fields = Objective(model, members=2, stop_gradient=True), np.ones((1, 2, 2, 8, 16), np.float32)
    fields[:, :, 1], fields[:, 0, :, 0], fields[:, 1, 1] = 90, np.nan, np.nan
    assert [channel.name for channel in objective.channels][1:] == [
        "swh_density",
        "mwd_sin",
        "mwd_cos",
        "mwd_density",
    ]
    first, second = np.asarray(objective.targets(fields))[0, :, :, :2, 0]
    np.testing.assert_allclose(first.T, [[np.nan, 0, np.nan, np.nan, 0], [1, 1, 1, 0, 1]], atol=1e-6)
    assert np.isnan(second[2:]).all()
    # Steps that are differentiated in turn sum the gradients of all the weights, the sea's mask among them.
    arguments = model.constants({"wmb": np.ones((8, 16))}), make_batch(model, fields, fields, START, [0])
    gradients = jax.eval_shape(objective.loss_and_gradients, config.parameter_shapes(), *arguments)[1]
    assert by_path(gradients).keys() == by_path(config.parameter_shapes()).keys()


@pytest.mark.slow
def test_rollouts_of_waves_learn_where_there_are_none(tmp_path):
    """From scratch, which also shows that such variables get their parts. Directions stay in degrees."""
    with xr.open_dataset(variant("wave", tmp_path)[1]) as data:
        data[["swh", "mwd"]].to_netcdf(tmp_path / "waves.nc")
    run, options = tmp_path / "run", ["--size", "tiny", "--architecture", *ARCHITECTURE, "--no-muon"]
    short = ["--steps", 25, "--batch", 1, "--turn", 0, "--rate", 1e-2]
    assert stage("stage1a", "--data", tmp_path / "waves.nc", *options, *short, "--out", run) == 0
    assert all(record.get("applied", True) for record in read_metrics(run))
    for part in "swh_density", "mwd_density":
        (_, first), (_, last) = losses(run, f"validation/{part}")
        assert last < 0.8 * first
    assert 0 < losses(run, "validation/mwd_sin")[-1][1] < 2 / np.pi  # The error of knowing nothing.
    assert open_model(run).statistics["mwd"] == (0, 1)
