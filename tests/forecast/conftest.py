import pytest

import aurora_jax
from aurora_jax.checkpoints.folder import save_model
from aurora_jax.model import examples
from tests.data import weather
from tests.forecast.small import CONFIG, INIT, STARTS, describe


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "small"
    save_model(path, describe(), examples.random_parameters(CONFIG))
    return path


@pytest.fixture(scope="session")
def forecaster(folder):
    return aurora_jax.load(folder)


@pytest.fixture(scope="session")
def analysis():
    return weather.dataset(CONFIG.inputs, [INIT - 6 * weather.HOURS, *STARTS])


@pytest.fixture(scope="session")
def file(analysis, tmp_path_factory):
    path = tmp_path_factory.mktemp("input") / "era5.zarr"
    analysis.to_zarr(path, zarr_format=2)
    return path


@pytest.fixture(scope="session")
def ensemble(forecaster, analysis):
    """Five members from two starts, with everything saved. Other ways to forecast are compared with it."""
    return forecaster.forecast(analysis, STARTS, "12h", members=5)


@pytest.fixture(scope="session")
def hourly(forecaster, analysis):
    return forecaster.forecast(analysis, INIT, "12h", every="1h", members=2)
