"""Checkpoints by Swift's authors: converted, forecast with, and exported again."""

import json
import shutil

import jax
import numpy as np
import pytest
import xarray as xr
import yaml

import aurora_jax
from aurora_jax.channels import Channel
from aurora_jax.checkpoints import folder
from aurora_jax.checkpoints.converting import convert
from aurora_jax.checkpoints.exporting import export
from aurora_jax.checkpoints.pickles import as_dictionary
from aurora_jax.checkpoints.swift_converting import open_swift_model
from aurora_jax.checkpoints.swift_names import torch_shapes
from aurora_jax.checkpoints.torch_files import open_torch_file
from aurora_jax.checkpoints.torch_writing import write_torch_file
from aurora_jax.cli import main
from aurora_jax.errors import UserError
from aurora_jax.forecast.forecaster import Forecaster
from aurora_jax.swift import SwiftConfig, examples
from tests.checkpoints import swift_files as files
from tests.checkpoints.swift_files import RECORDED, START, repository
from tests.forecast.small import SWIFT

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.fixture(scope="module")
def swift(tmp_path_factory):
    place = tmp_path_factory.mktemp("swift")
    return convert(repository(place), place / "model")


def tensors(path, entry):
    file = open_torch_file(path)
    return {
        name: file.tensor(name, value).read() for name, value in as_dictionary(file.contents[entry]).items()
    }


def residual(forecast, sample, rows=-1):
    """What the sampler gave, with the rows as recorded."""
    before = np.array(list(files.physical(sample).values())[:4])
    return (files.fields_of(forecast)[:, ::rows] - before) / files.change_scales(RECORDED["hours"][sample])


@pytest.mark.parametrize("sample, steps", [(0, 1), (1, 2)])
def test_the_commands_reproduce_the_authors_samples(tmp_path, sample, steps):
    model, noise, source, out = (str(tmp_path / name) for name in ("model", "z.npy", "era5.nc", "out.zarr"))
    assert main(["convert", str(repository(tmp_path, sample)), model]) == 0
    files.weather(sample).to_netcdf(source)
    np.save(noise, np.array([[[RECORDED[z][sample, :, ::-1] for z in ("z", "z2")[:steps]]]]))
    hours = f"{RECORDED['hours'][sample]:g}h"
    words = ["--init", str(START), "--lead", hours, "--step", hours, "--noise", noise, "--out", out]
    words += ["--sampler-steps", "2"] * (steps == 2)
    assert main(["forecast", "--model", model, "--input", source, *words]) == 0
    tolerance = 1e-4 if steps == 1 else 1e-3  # A second evaluation magnifies the rounding of physical units.
    forecast, recorded = xr.open_zarr(out), RECORDED[f"sample_{steps}_step"][sample]
    np.testing.assert_allclose(residual(forecast, sample), recorded, atol=tolerance * np.abs(recorded).max())
    assert forecast.network_evaluations == steps


def test_the_folder_reproduces_the_authors_network_and_two_steps(swift):
    model = swift.config.replace(sampler_steps=2).model(swift.grid, swift.statistics)
    z, z2, condition = (RECORDED[name][:, :, ::-1] for name in ("z", "z2", "condition"))

    @jax.jit
    def evaluate(params, clock):
        weights = model.prepare(params, model.constants(swift.static_fields))
        return {
            "F": model.network(weights, condition, clock.hours)(z, RECORDED["t"]),
            "sample_2_step": model.sample(weights, condition, clock, np.stack([z, z2], 1)),
        }

    for name, found in evaluate(swift.load_params(), model.clock([START] * 2, RECORDED["hours"])).items():
        np.testing.assert_allclose(
            found[:, :, ::-1], RECORDED[name], atol=1e-4 * np.abs(RECORDED[name]).max()
        )


def test_a_model_trained_north_first_is_the_mirror_image(tmp_path):
    def sample(north_first):
        run = repository(tmp_path / str(north_first), north_first=north_first, model__shift_size=[1, 3])
        rows, hours = 1 if north_first else -1, float(RECORDED["hours"][0])
        forecast = aurora_jax.load(convert(run, run / "model").path).forecast(
            files.weather(0, north_first),
            START,
            hours,
            step=hours,
            noise=RECORDED["z"][None, None, :1, :, ::rows],
        )
        return residual(forecast, 0, rows)

    np.testing.assert_allclose(sample(True), sample(False), atol=1e-3)


def test_the_folder_has_the_average_the_raw_weights_and_the_grid(swift):
    assert swift.architecture == "swift" and swift.config.network_evaluations == 1
    assert swift.origin["examples"] == 20_000_000 and swift.static_fields.keys() == {"z", "dl", "slor"}
    np.testing.assert_array_equal(swift.grid.lat, files.LAT[::-1])
    assert all(leaf.any() for leaf in jax.tree.leaves(swift.load_params()))
    assert not any(leaf.any() for leaf in jax.tree.leaves(swift.load_params(item=folder.RAW)))


def test_the_published_size_has_the_authors_tensors():
    shapes = torch_shapes(SwiftConfig())
    assert len(shapes) == 166 and sum(map(np.prod, shapes.values())) == 225_980_976
    assert shapes["model.pos_embed"] == (1, 8192, 1056)
    assert shapes["model.transformer.layers.11.0.scale"] == (1, 12, 1, 1)
    assert shapes["model.transformer.layers.11.1.w1.weight"] == (5632, 1056)


def test_a_lone_file_a_later_checkpoint_and_a_diffusion_run(tmp_path, swift):
    run = repository(
        tmp_path, loss__target="swift.training.loss.TrigFlowLoss", data__dataset__intervals=[24, 12]
    )
    (run / "checkpoints/checkpoint-9.pt").write_text("earlier, though later in the alphabet")
    np.save(tmp_path / "sample-data/lat.npy", files.LAT * 0.9)
    np.save(tmp_path / "sample-data/lon.npy", files.LON + 1)
    model = convert(run, tmp_path / "diffusion")
    assert (model.config.network_evaluations, model.config.timestep_hours) == (39, 12)
    assert (model.grid.lat[0], model.grid.lon[0]) == (84.375 * 0.9, 1)

    shutil.rmtree(tmp_path / "sample-data/test")
    (tmp_path / "sample-data/lat.npy").unlink()
    given = {"config": run / ".hydra/config.yaml", "statistics": tmp_path / "sample-data"}
    lone = convert(files.CHECKPOINT, tmp_path / "lone", entry="net", variant="swift-b", **given)
    assert lone.grid == swift.grid and not lone.static_fields and not lone.has(folder.RAW)
    assert lone.config.objective == "consistency" and not lone.load_params()["head"]["kernel"].any()
    with pytest.raises(UserError, match=r"\.hydra/config.yaml.*--config"):
        convert(files.CHECKPOINT, tmp_path / "bare")
    assert open_swift_model(files.CHECKPOINT, config=run).description.statistics == lone.statistics
    (tmp_path / "sample-data").rename(tmp_path / "elsewhere")
    with pytest.raises(UserError, match=r"normalize_mean.npz.*--statistics"):
        convert(files.CHECKPOINT, tmp_path / "bare", config=given["config"])
    with pytest.raises(UserError, match=r"Name one of .*weights/swift/020000"):
        convert(tmp_path, tmp_path / "bare")


SHORT = {"variables": list(files.FIELDS), "forcings": list(files.STATIC), "loss": "CRPS"}
SHORT |= {"patch_size": 2, "window_size": [4, 4], "shift_size": 2}


@pytest.mark.parametrize("name", ["swift.json", "swift.yml"])
def test_a_lone_file_with_settings_written_by_hand(tmp_path, swift, name):
    repository(tmp_path)
    config = tmp_path / name
    config.write_text(json.dumps(SHORT, indent="\t") if name.endswith("json") else yaml.safe_dump(SHORT))
    model = open_swift_model(files.CHECKPOINT, config=config, statistics=tmp_path).description
    assert (model.config, model.statistics) == (swift.config, swift.statistics)

    config.write_text(json.dumps({key: value for key, value in SHORT.items() if key != "shift_size"}))
    with pytest.raises(UserError, match=r"do not tell its shift_size\..*--variant is not enough"):
        open_swift_model(files.CHECKPOINT, config=config, statistics=tmp_path, variant="swift")
    config.write_text(json.dumps(SHORT | {"window": 4}))
    with pytest.raises(UserError, match=r"sets window, but .* window_size"):
        open_swift_model(files.CHECKPOINT, config=config)


def test_the_statistics_of_a_runs_own_data_go_before_the_samples(tmp_path):
    run = repository(tmp_path, data__dataset__root=str(tmp_path / "own"))
    shutil.copytree(tmp_path / "sample-data", tmp_path / "own")
    np.savez(tmp_path / "own/normalize_mean.npz", **dict.fromkeys(files.STATISTICS, 7.0))
    assert open_swift_model(run).description.statistics["msl"] == (7, 1000)
    with pytest.raises(UserError, match=r"Name one of [^ ]*swift/020000\.$"):
        open_swift_model(run.parent)


def test_an_export_lists_only_the_steps_that_it_has_statistics_for(tmp_path):
    run = export(convert(repository(tmp_path, steps=[6]), tmp_path / "model").path, tmp_path / "exported")
    assert yaml.safe_load((run / ".hydra/config.yaml").read_text())["data"]["dataset"]["intervals"] == [6]


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"model__depth": 2}, r"unknown: model.transformer.layers.2"),
        ({"model__logvar": True}, r"missing: model.logvar_embed"),
        ({"data__dataset__forcings": ["lake_depth"]}, r"misshapen: model.patch_embed.emb.weight"),
        ({"model__patch_size": [1, 2]}, "only square"),
        ({"model__window_size": "wide"}, "window_size"),
        ({"model": 3}, "not the configuration of a Swift run"),
        ({"precond__target": "swift.models.precond.EDMPrecond"}, "EDMPrecond"),
        ({"loss__target": "swift.training.loss.MSELoss"}, "MSELoss"),
        ({"data__dataset__residual": False}, "residual"),
        ({"data__dataset__forcings": ["total_cloud_cover"]}, "a forecast cannot know"),
        (
            {"data__dataset__variables": [*list(files.FIELDS)[:3], "temperature_700"]},
            "value for temperature_700",
        ),
        ({"steps": ()}, "no normalize_diff_std_6.npz"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        convert(repository(tmp_path, **changes), tmp_path / "model")
    assert not list(tmp_path.glob("model*"))


@pytest.mark.parametrize(
    "name", ["normalize_std.npz", "normalize_diff_std_24.npz", "test/2020_0937.h5", "lat.npy"]
)
def test_a_damaged_file_is_named(tmp_path, name):
    run = repository(tmp_path)
    for file, values in ("lat.npy", files.LAT), ("lon.npy", files.LON):
        np.save(tmp_path / "sample-data" / file, values)
    damaged = tmp_path / "sample-data" / name
    damaged.write_bytes(damaged.read_bytes()[:150])
    with pytest.raises(UserError, match=damaged.name):
        convert(run, tmp_path / "model")


def test_diverged_weights_are_refused(tmp_path):
    run, weights = repository(tmp_path), tensors(files.CHECKPOINT, "ema")
    weights["model.pos_embed"] = weights["model.pos_embed"] * np.nan
    shapes = {f"module.{name}": array.shape for name, array in weights.items()}
    write_torch_file(run / "checkpoints/checkpoint-020001.pt", {"ema": shapes}, weights.values())
    with pytest.raises(UserError, match=r"model.pos_embed .* NaN"):
        convert(run, tmp_path / "model")


@pytest.mark.parametrize(
    "name, checkpoint", [("run", "run/checkpoints/checkpoint-020000.pt"), ("a.pt", "a.pt")]
)
def test_export_gives_back_the_authors_files(swift, tmp_path, name, checkpoint):
    export(swift.path, tmp_path / name)
    run = export(swift.path, tmp_path / name, overwrite=True)
    for entry in "ema", "net":
        np.testing.assert_equal(tensors(tmp_path / checkpoint, entry), tensors(files.CHECKPOINT, entry))
    written, original = (
        yaml.safe_load((run / ".hydra/config.yaml").read_text()),
        yaml.safe_load(files.settings()),
    )
    assert written["model"] == original["model"]
    assert written["data"]["dataset"]["variables"] == list(files.FIELDS)
    assert np.load(run / "normalize_diff_std_24.npz")["geopotential_500"] == [400]
    again = convert(tmp_path / name, tmp_path / "again")
    assert (again.config, again.grid) == (swift.config, swift.grid)
    np.testing.assert_equal(dict(again.static_fields), dict(swift.static_fields))
    np.testing.assert_allclose(
        *([table[key] for key in swift.statistics] for table in (again.statistics, swift.statistics)), 1e-6
    )


def test_export_never_replaces_a_real_run_or_a_model(swift, tmp_path):
    for taken in repository(tmp_path), swift.path:
        with pytest.raises(UserError, match="would delete"):
            export(swift.path, taken, overwrite=True)


def test_export_merges_adapters_and_widens_narrow_layers(swift, tmp_path):
    config = swift.config.replace(lora_rank=2, mlp_dim=40, depth=1)
    description = folder.ModelDescription(config, swift.statistics, swift.grid, swift.static_fields)
    own = folder.save_model(tmp_path / "own", description, examples.random_parameters(config))
    again = convert(export(own.path, tmp_path / "run"), tmp_path / "again")
    assert again.config == config.replace(lora_rank=0, mlp_dim=128)
    before, after = (
        files.fields_of(Forecaster(m).forecast(files.weather(), START, "6h")) for m in (own, again)
    )
    np.testing.assert_allclose((after - before) / files.change_scales(6), 0, atol=1e-3)


def test_variables_of_ones_own_keep_their_levels_through_an_export(tmp_path):
    channels = Channel("2t"), Channel("dust", 500), Channel("dust", 0.5), Channel("pm_10"), Channel("u", 10)
    config = SWIFT.replace(channels=channels)
    example = examples.example_model(config)
    static = dict.fromkeys(config.static_vars, np.ones(config.grid_shape))
    description = folder.ModelDescription(config, example.statistics, example.grid, static)
    own = folder.save_model(tmp_path / "own", description, examples.random_parameters(config))
    again = convert(export(own.path, tmp_path / "run"), tmp_path / "again")
    assert again.config.channels == channels and again.statistics["dust_0_5"] == own.statistics["dust_0_5"]


@pytest.mark.upstream
def test_pytorch_loads_an_export(swift, tmp_path):
    import torch

    export(swift.path, tmp_path / "a.pt")
    ours, theirs = (torch.load(path, weights_only=True) for path in (tmp_path / "a.pt", files.CHECKPOINT))
    torch.testing.assert_close(ours, {entry: dict(theirs[entry]) for entry in ours}, rtol=0, atol=0)


def test_an_unknown_architecture_asks_for_an_upgrade(swift, tmp_path):
    copy = shutil.copytree(swift.path, tmp_path / "model")
    record = json.loads((copy / "model.json").read_text())
    (copy / "model.json").write_text(json.dumps(record | {"architecture": "petrel"}))
    with pytest.raises(UserError, match=r"'petrel'. Upgrade"):
        folder.open_model(copy)
