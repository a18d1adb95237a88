"""A simulated atmosphere for rehearsals: the Held-Suarez test, in the dinosaur dynamical core.

Held and Suarez 1994 force a dry, flat planet towards a fixed temperature, and storms grow by themselves.
"""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from aurora_jax import outputs, variables
from aurora_jax.caches import cache_folder
from aurora_jax.times import HOUR

LEVELS = (850,)
START = np.datetime64("2001-01-01", "s")
SPIN_UP_DAYS, DAYS = 90, 90
_VERSION = 1
"""In the cached file's name: raise it when the simulation changes."""
_LAYERS, _STEP_MINUTES = 6, 60


def simulated_file(levels: Sequence[float] = LEVELS) -> Path:
    """A netCDF file of the simulation on these pressure levels. It is made once, and cached."""
    name = f"held-suarez-{_VERSION}-{zlib.crc32(np.array(levels, np.float32).tobytes()):08x}.nc"
    path = cache_folder("simulated") / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".wait")):
        if not path.exists():
            with outputs.staged(path) as partial:
                simulate(levels).to_netcdf(partial, engine="netcdf4")
    return path


def simulate(levels: Sequence[float] = LEVELS, days: int = DAYS) -> xr.Dataset:
    """Six-hourly fields on the 32 × 64 Gaussian grid of T21, after the storms have grown."""
    import dinosaur  # It takes seconds, and a cached simulation has no need of it.

    dynamics, harmonics = dinosaur.primitive_equations, dinosaur.spherical_harmonic
    stepping, units = dinosaur.time_integration, dinosaur.scales.units
    grid, sigma = harmonics.Grid.T21(), dinosaur.sigma_coordinates.SigmaCoordinates.equidistant(_LAYERS)
    coords = dinosaur.coordinate_systems.CoordinateSystem(grid, sigma)
    physics = dinosaur.units.SimUnits.from_si()
    at_rest, extras = dinosaur.primitive_equations_states.isothermal_rest_atmosphere(
        coords, physics, p0=1e5 * units.pascal, p1=5e3 * units.pascal
    )
    reference = extras[dinosaur.xarray_utils.REF_TEMP_KEY]
    equations = stepping.compose_equations(
        [
            dynamics.PrimitiveEquationsSigma(
                reference, np.zeros(grid.modal_shape, np.float32), coords, physics
            ),
            dinosaur.held_suarez.HeldSuarezForcingSigma(coords, physics, reference),
        ]
    )
    dt = physics.nondimensionalize(_STEP_MINUTES * units.minute)
    step = stepping.step_with_filters(
        stepping.imex_rk_sil3(equations, dt),
        [stepping.exponential_step_filter(grid, dt, tau=physics.nondimensionalize(12 * units.hour), order=3)],
    )

    def in_si(values: Any, unit: str) -> Any:
        return values * physics.dimensionalize(1.0, units(unit)).magnitude

    def observe(state: Any) -> dict[str, jax.Array]:
        u, v = harmonics.vor_div_to_uv_nodal(grid, state.vorticity, state.divergence)
        t = grid.to_nodal(state.temperature_variation) + reference[:, None, None]
        z = dynamics.get_geopotential_diff_sigma(t, sigma, physics.R)
        layers = {"z": in_si(z, "m^2/s^2"), "u": in_si(u, "m/s"), "v": in_si(v, "m/s"), "t": in_si(t, "K")}
        pressure = in_si(jnp.exp(grid.to_nodal(state.log_surface_pressure)), "Pa")
        # Beyond the outermost layers the values are theirs.
        column = jnp.vectorize(jnp.interp, signature="(wanted),(layer),(layer)->(wanted)")
        wanted = jnp.moveaxis(100 * np.array(levels, np.float32)[:, None, None] / pressure, 0, -1)
        fields = {name: column(wanted, sigma.centers, jnp.moveaxis(x, 0, -1)).T for name, x in layers.items()}
        return {"msl": pressure[0].T, **fields}

    frames = 4 * (SPIN_UP_DAYS + days)
    run = stepping.trajectory_from_step(step, frames, 360 // _STEP_MINUTES, post_process_fn=observe)
    fields = jax.jit(lambda key: run(at_rest(key))[1])(jax.random.key(0))
    return xr.Dataset(
        {
            variables.lookup(name).long_name: (
                ("time", *["level"] * (values.ndim == 4), "latitude", "longitude"),
                np.asarray(values)[4 * SPIN_UP_DAYS :, ..., ::-1, :],
                variables.lookup(name).attributes,
            )
            for name, values in fields.items()
        },
        {
            "time": START + 6 * HOUR * np.arange(4 * days),
            "level": ("level", np.array(levels, float), {"units": "hPa"}),
            "latitude": np.rad2deg(grid.latitudes, dtype=float)[::-1],
            "longitude": np.linspace(0, 360, grid.longitude_nodes, endpoint=False),
        },
        {"title": "Simulated weather: the Held-Suarez test at T21", "source": "the dinosaur dynamical core"},
    )
