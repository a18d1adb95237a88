import pickle

import numpy as np
import pytest

from aurora_jax.checkpoints.converting import convert
from tests.checkpoints.files import ARGUMENTS, LIGHTNING


@pytest.fixture(scope="session")
def static_pickle(tmp_path_factory):
    path = tmp_path_factory.mktemp("static") / "static.pickle"
    field = np.linspace(0, 1, 9 * 16, dtype=np.float32).reshape(9, 16)
    path.write_bytes(pickle.dumps({"lsm": field, "z": 1000 * field, "unused": field}))
    return path


@pytest.fixture(scope="session")
def converted(tmp_path_factory, static_pickle):
    """The recorded Lightning checkpoint as a model folder. Tests that change it work on a copy."""
    path = tmp_path_factory.mktemp("converted") / "model"
    return convert(LIGHTNING, path, config=ARGUMENTS, static=static_pickle)
