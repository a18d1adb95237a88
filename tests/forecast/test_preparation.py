import weakref

import jax
import numpy as np
import xarray as xr

import aurora_jax
from aurora_jax.checkpoints.folder import StoredModel
from aurora_jax.forecast import preparation
from aurora_jax.model import examples
from tests.forecast.small import CONFIG, INIT


def test_a_forecast_frees_the_parameters_as_it_makes_weights_of_them(
    folder, forecaster, analysis, monkeypatch
):
    expected = forecaster.forecast(analysis, INIT, "6h")
    alive, counts, wait = weakref.WeakValueDictionary(), [], jax.block_until_ready

    def load_params(stored):
        params = jax.tree.map(np.array, examples.random_parameters(CONFIG))
        alive.update(enumerate(jax.tree.leaves(params)))
        counts.append(len(alive))
        return params

    monkeypatch.setattr(StoredModel, "load_params", load_params)
    monkeypatch.setattr(preparation, "PART_BYTES", 2**14)
    monkeypatch.setattr(jax, "block_until_ready", lambda part: counts.append(len(alive)) or wait(part))

    xr.testing.assert_equal(aurora_jax.load(folder).forecast(analysis, INIT, "6h"), expected)
    assert len(counts) > 3 and counts[-1] < counts[0] / 2 and not alive
