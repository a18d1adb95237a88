import numpy as np
import pytest

from aurora_jax.channels import published_statistics
from aurora_jax.checkpoints.folder import ModelDescription, save_model
from aurora_jax.model.examples import random_parameters
from tests.training.small import CONFIG, GRID, weather


@pytest.fixture(scope="session")
def weather_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("weather") / "weather.nc"
    weather().to_netcdf(path)
    return path


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A deterministic model with random weights."""
    config = CONFIG.replace(encoder_depths=(1, 1), decoder_depths=(1, 1))
    static = {"lsm": np.random.default_rng(0).random(GRID.shape, np.float32)}
    path = tmp_path_factory.mktemp("models") / "small"
    save_model(
        path, ModelDescription(config, published_statistics(), GRID, static), random_parameters(config)
    )
    return path
