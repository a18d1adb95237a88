"""The model against microsoft-aurora, layer by layer. tests/forecast has the rollouts."""

import chex
import jax
import numpy as np
import pytest

from aurora_jax.grid import Grid
from aurora_jax.mesh import MeshShape
from aurora_jax.model import VARIANTS, Aurora, Compute, examples, parameter_shapes
from tests.model import layers


def our_samples(name, compute):
    model = layers.MODELS[name].with_compute(compute)
    fields, static = examples.random_inputs(model)

    def run(params, constants, state, clock, noise):
        outputs = model.layers(model.prepare(params, constants), state, clock, noise)
        return {layer: outputs[layer] for layer in layers.recorded_samples(name)}

    outputs = jax.jit(run)(
        examples.random_parameters(model.config),
        model.constants(static),
        model.normalisation(model.inputs).normalise(fields)[None],
        model.clock(layers.TIME, layers.lead_hours(model)),
        layers.noise(model),
    )
    return {layer: layers.sample(np.asarray(values, np.float32)) for layer, values in outputs.items()}


@pytest.mark.parametrize("name", layers.MODELS)
def test_every_layer_matches_the_recording(name):
    # Values are of order 1, and float32 rounding alone is about 1e-5.
    ours = our_samples(name, Compute(chunk_elements=2**16))
    chex.assert_trees_all_close(ours, layers.recorded_samples(name), atol=1e-4, rtol=0)


def test_longitudes_split_over_devices_match_the_recording():
    """54, 27 and 14 columns over three devices: two scales are uneven, and so are the windows."""
    ours = our_samples("ensemble", Compute(mesh=MeshShape(1, 1, 3).build()))
    chex.assert_trees_all_close(
        ours["decoder"], layers.recorded_samples("ensemble")["decoder"], atol=1e-4, rtol=0
    )


def test_float16_products_stay_within_a_few_roundings():
    ours, recorded = (
        our_samples("deep perceivers", Compute("float16")),
        layers.recorded_samples("deep perceivers"),
    )
    assert 1e-5 < np.std(ours["decoder"] - recorded["decoder"]) < 3e-3


@pytest.mark.parametrize(("variant", "count"), [("v1.5", 1_257_562_096), ("v1.5-ens", 1_260_184_560)])
def test_the_published_models_have_upstreams_number_of_parameters(variant, count):
    assert sum(leaf.size for leaf in jax.tree.leaves(parameter_shapes(VARIANTS[variant]))) == count


@pytest.mark.upstream
@pytest.mark.parametrize("name", layers.MODELS)
def test_the_recording_is_what_upstream_gives(name):
    chex.assert_trees_all_close(
        layers.upstream_samples(name), layers.recorded_samples(name), atol=3e-5, rtol=0
    )


@pytest.mark.upstream
@pytest.mark.parametrize("variant", ["small", "v1.5-ens"])
def test_the_published_sizes_match_live_upstream(variant):
    """The full size takes 15 GB."""
    from convert.layers import compare_layers, upstream_model

    model = Aurora(VARIANTS[variant], Grid.regular(53, 104))
    params = examples.random_parameters(model.config)
    upstream = upstream_model(model.config, params)
    differences = compare_layers(model, params, upstream, *examples.random_inputs(model), layers.TIME)
    assert max(differences.values()) < 1e-4
