import weakref

import jax
import numpy as np

from aurora_jax.forecast import preparation, stepping
from aurora_jax.swift import examples
from tests.swift.test_model import CONSTANTS, MODEL


def test_weights_made_in_parts_are_the_same_and_parameters_go_as_they_are_used(monkeypatch):
    monkeypatch.setattr(preparation, "PART_BYTES", 2**13)
    expected = jax.jit(MODEL.prepare)(examples.random_parameters(MODEL.config), CONSTANTS)
    leaves = [jax.numpy.array(leaf) for leaf in jax.tree.leaves(examples.random_parameters(MODEL.config))]
    alive, counts, wait = weakref.WeakValueDictionary(enumerate(leaves)), [], jax.block_until_ready
    monkeypatch.setattr(jax, "block_until_ready", lambda part: counts.append(len(alive)) or wait(part))

    shapes = MODEL.config.parameter_shapes()
    found = preparation.Preparation(MODEL.prepare, shapes, CONSTANTS, stepping.sharding(MODEL))(leaves)

    jax.tree.map(np.testing.assert_array_equal, found, expected)
    assert len(counts) > 3 and counts[-1] < counts[0] / 2 and not alive
