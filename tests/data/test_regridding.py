import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import RegularGridInterpolator

from aurora_jax.channels import Channel
from aurora_jax.data import BadField, open_sources
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from tests.data.weather import START


def regrid(values, stored, grid, method, name="own", missing="refuse"):
    coords = {"latitude": stored.lat, "longitude": stored.lon, "time": START}
    source = open_sources(xr.Dataset({name: (("latitude", "longitude"), values)}, coords), regrid=method)
    return source.read([Channel(name)], [START], grid=grid, missing=missing)[0, 0]


def noise(grid):
    return np.random.default_rng(0).uniform(size=grid.shape)


def sphere_mean(values, grid):
    edges = np.concatenate([[90], (grid.lat[1:] + grid.lat[:-1]) / 2, [-90]])
    return values.mean(axis=1) @ -np.diff(np.sin(np.deg2rad(edges))) / 2


@st.composite
def global_grids(draw):
    rows, columns = draw(st.integers(3, 30)), draw(st.integers(4, 40))
    lat = np.linspace(90, -90, rows) if draw(st.booleans()) else 90 - (np.arange(rows) + 0.5) * 180 / rows
    return Grid.of(lat, (np.arange(columns) + draw(st.sampled_from([0, 0.5, 0.9]))) * 360 / columns)


@given(global_grids(), global_grids())
def test_conservative_regridding_conserves(stored, grid):
    values = noise(stored)
    found = regrid(values, stored, grid, "conservative")
    assert sphere_mean(found, grid) == pytest.approx(sphere_mean(values, stored), abs=1e-6)
    assert values.min() - 1e-6 <= found.min() <= found.max() <= values.max() + 1e-6


def test_conservative_regridding_agrees_with_dinosaur():
    from dinosaur import horizontal_interpolation as theirs

    stored, grid = Grid.regular(37, 72), Grid.regular(11, 24)
    down = theirs.conservative_latitude_weights(*(np.deg2rad(g.lat[::-1]) for g in (stored, grid)))
    across = theirs.conservative_longitude_weights(*(np.deg2rad(g.lon) for g in (stored, grid)))
    wanted = (np.asarray(down) @ noise(stored)[::-1] @ np.asarray(across).T)[::-1]
    np.testing.assert_allclose(regrid(noise(stored), stored, grid, "conservative"), wanted, atol=2e-5)


def test_bilinear_regridding_agrees_with_scipy_across_0_degrees():
    stored, grid = Grid.of(np.linspace(90, -90, 13), np.arange(7, 360, 15)), Grid.regular(30, 50)
    values = noise(stored)
    around = np.concatenate([stored.lon - 360, stored.lon, stored.lon + 360])
    wanted = RegularGridInterpolator((stored.lat, around), np.tile(values, 3))((grid.lat[:, None], grid.lon))
    np.testing.assert_allclose(regrid(values, stored, grid, "bilinear"), wanted, atol=1e-6)


def test_at_a_pole_a_scalar_has_one_value_and_a_wind_keeps_turning():
    stored, grid = Grid.of(np.arange(87.5, -90, -5), np.arange(0, 360, 5)), Grid.regular(19, 36)
    turning = np.broadcast_to(np.sin(np.deg2rad(stored.lon)), stored.shape)
    slope = turning * np.cos(np.deg2rad(stored.lat))[:, None]
    np.testing.assert_allclose(regrid(slope, stored, grid, "bilinear")[[0, -1]], 0, atol=1e-6)
    np.testing.assert_allclose(regrid(turning, stored, grid, "bilinear", "10u"), turning[:19, ::2], atol=1e-6)


@pytest.mark.parametrize("method", ["conservative", "bilinear"])
def test_a_region_across_0_degrees(method):
    stored, grid = (
        Grid.of([52, 51, 50, 49], np.sort(np.arange(-6, 7) % 360)),
        Grid.of([50.5], [0.5, 2.5, 358.5]),
    )
    eastward = np.broadcast_to((stored.lon + 180) % 360 - 180, stored.shape)
    np.testing.assert_allclose(regrid(eastward, stored, grid, method), [[0.5, 2.5, -1.5]], atol=1e-5)
    with pytest.raises(UserError, match="does not cover"):
        regrid(eastward, stored, Grid.of([50.5], [0.5, 20]), method)


def test_holes_and_classes():
    stored, grid = Grid.regular(37, 72), Grid.regular(13, 24)
    coast = np.where(stored.lon < 92, 0.8, np.nan) + np.zeros(stored.shape)
    np.testing.assert_allclose(
        regrid(coast, stored, grid, "conservative", "ci")[5], [0.8] * 7 + [0] * 17, atol=1e-6
    )
    assert np.isnan(regrid(coast, stored, grid, "conservative", missing="nan")[5]).sum() == 19
    with pytest.raises(BadField, match="NaN"):
        regrid(coast, stored, grid, "conservative", "tcc")
    classes = np.rint(noise(stored) * 7)
    np.testing.assert_array_equal(regrid(classes, stored, grid, "conservative", "slt"), classes[::3, ::3])
