import numpy as np
import pytest
from matplotlib.path import Path as Outline
from PIL import Image

from aurora_jax.cli import main
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.verify import plots
from aurora_jax.verify.figures import maps
from aurora_jax.verify.regions import Region
from aurora_jax.verify.rollouts import zonal_power
from tests.verify import examples
from tests.verify.examples import HOUR, T2M, hours


@pytest.fixture(scope="module")
def truth():
    return examples.truth()


@pytest.fixture(scope="module")
def forecast(truth):
    return examples.forecast(truth, leads=hours(6, 12, 18))


@pytest.fixture(scope="module")
def files(tmp_path_factory, truth, forecast):
    folder = tmp_path_factory.mktemp("plots")
    truth.to_netcdf(folder / "truth.nc")
    forecast.to_netcdf(folder / "forecast.nc")
    return folder


def shown_at(image, lat, lon):
    west, east, south, north = image.get_extent()
    rows, columns = image.get_array().shape
    return image.get_array()[
        int((north - lat) / (north - south) * rows), int((lon - west) / (east - west) * columns)
    ]


@pytest.mark.parametrize("region", [None, "europe"])
def test_a_map_puts_each_value_at_its_place(truth, forecast, region):
    view = plots.View.open(forecast, "t850", truth=truth, init="2024-09-03", leads="6h/12h", region=region)
    images = {axes.get_title("left"): axes.images[0] for axes in plots.field_map(view).axes}
    where = {"level": 850, "latitude": 45, "longitude": 0}
    members = forecast.temperature.sel(where)[1, :, :2].mean("prediction_timedelta")
    observed = truth.temperature.sel(where)[9:11].mean()
    expected = {
        "Ensemble mean": members.mean() - 273.15,
        "Truth": observed - 273.15,
        "Ensemble spread": members.std(ddof=1),
        "Forecast minus truth": members.mean() - observed,
    }
    found = {name: shown_at(image, 45, 0) for name, image in images.items()}
    assert found == pytest.approx({name: float(value) for name, value in expected.items()}, abs=1e-3)


def test_a_regional_grid_across_0_is_drawn_in_one_piece(forecast):
    figure = plots.field_map(plots.View.open(forecast.sel(longitude=[0, 15, 30, 330, 345]), "2t", member=3))
    (axes,) = figure.axes
    assert axes.get_xlim() == pytest.approx((-37.5, 37.5))
    expected = forecast[T2M].sel(latitude=30, longitude=345)[0, 3, -1] - 273.15
    assert shown_at(axes.images[0], 30, -15) == pytest.approx(float(expected), abs=1e-3)


@pytest.mark.parametrize(
    ("lat", "lon", "land"),
    [(48.9, 2.3, True), (-25, 135, True), (40, 260, True), (-80, 0, True), (30, -40, False), (42, 51, False)],
)
def test_coastlines_enclose_land_and_not_sea(lat, lon, land):
    rings = maps.shores(Region(lat - 1, lat + 1, lon - 1, lon + 1))
    assert sum(Outline(ring).contains_point((lon, lat)) for ring in rings) % 2 == land


@pytest.mark.parametrize("place", ["-31,-16", "31S 16W", "31°S, 344°E"])
def test_a_plume_shows_the_nearest_point(truth, forecast, place):
    (axes,) = plots.plume(plots.View.open(forecast, "t2m", truth=truth), place).axes
    where = {"latitude": -30, "longitude": 345}
    lines = np.array([line.get_ydata() for line in axes.lines]) + 273.15
    np.testing.assert_allclose(lines[:5], forecast[T2M].sel(where)[0], atol=1e-3)
    np.testing.assert_allclose(lines[-1], truth[T2M].sel(where)[5:8], atol=1e-3)


def test_a_wave_has_its_variance_at_its_wavenumber():
    wave = 3 * np.cos(5 * np.deg2rad(Grid.regular(3, 36).lon))
    members = 1e5 + np.array([[wave, 9 * wave], [-wave, np.nan * wave]])  # The members' mean has no wave.
    np.testing.assert_allclose(
        zonal_power(members, np.ones(2)), [4.5 * (np.arange(1, 19) == 5)] * 2, atol=1e-9
    )


@pytest.mark.parametrize("columns", [8, 9])
def test_a_spectrum_sums_to_the_variance(columns):
    values, weights = np.random.default_rng(0).standard_normal((3, 2, columns)), np.array([1.0, 3.0])
    assert zonal_power(values, weights).sum(-1) == pytest.approx(values.var(-1) @ weights / 4)


def test_a_hovmoller_diagram_is_one_members_departure_in_a_band(forecast):
    figure = plots.hovmoller(plots.View.open(forecast, "2t", region="0,15,0,360"))
    rows = forecast[T2M][0, 0].sel(latitude=[15, 0])
    band = rows.weighted(np.cos(np.deg2rad(rows.latitude))).mean("latitude")
    expected = band - band.mean("prediction_timedelta")
    np.testing.assert_allclose(figure.axes[0].collections[0].get_array(), expected, atol=1e-3)


def test_the_seasonal_cycle_is_daily_means_of_whole_days(truth):
    figure = plots.seasonal_cycle(plots.View.open(truth.drop_isel(time=[6]), "2t"))
    tropics = truth[T2M].sel(latitude=[15, 0, -15])
    daily = tropics.weighted(np.cos(np.deg2rad(tropics.latitude))).mean(["latitude", "longitude"])
    daily = daily.resample(time="1D").mean().drop_isel(time=1)
    times, values = figure.axes[1].lines[0].get_data()
    np.testing.assert_array_equal(times, daily.time.values + 12 * HOUR)
    np.testing.assert_allclose(values, daily - 273.15, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("map.png", "--region -45,0,90,180"),
        ("plume.jpg", "--at -33.9,151.2"),
        ("waves.png", "--kind Hovmöller"),
        ("spectrum.png", "--kind spectrum"),
        ("seasons.png", "--kind seasonal"),
        ("drift.png", "--kind drift"),
        ("loop.gif", ""),
    ],
)
def test_the_command_writes_each_kind(files, name, options):
    command = (
        f"plot {files}/forecast.nc --variable 2t --truth {files}/truth.nc --out {files / name} {options}"
    )
    assert main(command.split()) == 0
    with Image.open(files / name) as image:
        assert getattr(image, "n_frames", 1) == (3 if name == "loop.gif" else 1)
        assert np.asarray(image.convert("L")).std() > 10
    assert main(command.split()) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--variable t", "Name one, as in t_500"),
        ("--lead 7h", "no lead 7h"),
        ("--member 9", "no member 9"),
        ("--at 120,30", "latitude first"),
        ("--kind plume", "--at"),
        ("--kind animation", r".gif"),
        ("--kind spectrum --region europe", "whole circles"),
        ("--kind hovmoller --lead 6h", "two times or more"),
    ],
)
def test_mistakes_are_named_and_leave_no_file(files, tmp_path, capsys, options, message):
    assert main(f"plot {files}/forecast.nc --variable 2t --out {tmp_path}/map.png {options}".split()) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_place_outside_the_grid_is_refused(forecast):
    with pytest.raises(UserError, match="lies outside"):
        plots.plume(plots.View.open(forecast.isel(latitude=slice(4)), "2t"), "30S,10E")
