"""The authors' tiny checkpoint, among the files that they keep around a checkpoint."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import xarray as xr
import yaml

DATA = Path(__file__).parents[1] / "swift" / "data"
CHECKPOINT = DATA / "swift_tiny.pt"
RECORDED = np.load(DATA / "swift_tiny.npz")
START = np.datetime64("2020-08-22T06", "ns")
LAT, LON = np.arange(16) * 11.25 - 84.375, np.arange(32) * 11.25

# Mean, standard deviation, and that of a change over 6 h.
FIELDS = {
    "2m_temperature": (280, 10, 2),
    "mean_sea_level_pressure": (101000, 1000, 250),
    "geopotential_500": (54000, 2000, 200),
    "temperature_850": (275, 12, 1.5),
}
# The recorded forcings are random, so only static fields can stand for them.
STATIC = {
    "geopotential_at_surface": (3000, 2000),
    "lake_depth": (5, 3),
    "slope_of_sub_gridscale_orography": (1, 2),
}
PUBLISHED_FORCINGS = ["toa_incident_solar_radiation", "geopotential_at_surface", "land_sea_mask"]
STATISTICS = FIELDS | STATIC | {"toa_incident_solar_radiation": (1.1e6, 1.4e6), "land_sea_mask": (0.3, 0.4)}


def physical(sample=0):
    """The recorded condition's fields by name, with the rows as recorded."""
    pairs = zip((FIELDS | STATIC).items(), RECORDED["condition"][sample], strict=True)
    return {name: (mean + scale * field).astype("float32") for (name, (mean, scale, *_)), field in pairs}


def change_scales(hours):
    return np.array([change for *_, change in FIELDS.values()])[:, None, None] * (hours / 6) ** 0.5


def settings(**changes):
    """As Hydra writes a run's configuration. A change's name has `__` between its sections."""
    given = {
        "seed": 1234,
        "data": {
            "dataset": {
                "_target_": "swift.data.era5.ERA5Dataset",
                "residual": True,
                "root": "/no/such/folder",
                "variables": list(FIELDS),
                "forcings": list(STATIC),
            }
        },
        "model": {
            "_target_": "swift.models.swinv2.SwinV2",
            **{"window_size": [4, 4], "shift_size": [2, 2], "patch_size": [2, 2]},
            **{"depth": 3, "dim": 48, "heads": 3, "logvar": False, "timestep_weight": 1.0},
        },
        "loss": {"_target_": "swift.training.loss.CRPSLoss", "sigma_data": 1.0, "ensemble_size": 2},
        "precond": {"_target_": "swift.models.precond.PassPrecond", "sigma_data": 1.0, "auxiliary_dim": 1},
    }
    for key, value in changes.items():
        *sections, name = key.split("__", 2) if "target" not in key else (key.split("__")[0], "_target_")
        place = given
        for section in sections:
            place = place[section]
        place[name] = value
    return yaml.safe_dump(given)


def repository(folder, sample=0, north_first=False, steps=(6, 12, 24), **changes):
    """The layout of the published repository. Gives the run's folder."""
    run, data = folder / "weights/swift/020000", folder / "sample-data"
    for place in run / ".hydra", run / "checkpoints", data / "test":
        place.mkdir(parents=True)
    (run / ".hydra/config.yaml").write_text(settings(**changes))
    shutil.copyfile(CHECKPOINT, run / "checkpoints/checkpoint-020000.pt")
    for name, column in ("mean", 0), ("std", 1):
        np.savez(data / f"normalize_{name}.npz", **{k: [row[column]] for k, row in STATISTICS.items()})
    for hours in steps:
        np.savez(
            data / f"normalize_diff_std_{hours}.npz",
            **dict(zip(FIELDS, change_scales(hours)[:, 0], strict=True)),
        )
    antarctica = np.tile(LAT[:, None] < -70, 32).astype("float32")
    with h5py.File(data / "test/2020_0937.h5", "w") as file:
        file["input/land_sea_mask"] = antarctica[::-1] if north_first else antarctica
        for name, field in physical(sample).items():
            file[f"input/{name}"] = field
        file["input/time"] = str(START)
    return run


def weather(sample=0, north_first=False):
    """The recorded state, as a user's file has it."""
    fields = {name: (("time", "lat", "lon"), field[None]) for name, field in physical(sample).items()}
    surface = xr.Dataset({name: fields[name] for name in list(FIELDS)[:2]})
    for name, level in ("geopotential", 500), ("temperature", 850):
        dims, values = fields[f"{name}_{level}"]
        surface = surface.merge(
            xr.Dataset({name: (dims, values)}).expand_dims(level=[level], axis=1), join="outer"
        )
    return surface.assign_coords(time=[START], lat=LAT[::-1] if north_first else LAT, lon=LON)


def fields_of(forecast):
    """[channel, latitude, longitude] of the first lead, north first."""
    first = forecast.isel(time=0, number=0, prediction_timedelta=0)
    surface = [first[name] for name in list(FIELDS)[:2]]
    return np.array([*surface, first.geopotential.sel(level=500), first.temperature.sel(level=850)])
