import numpy as np
import pytest

from aurora_jax.grid import Grid
from aurora_jax.model import features, insolation


@pytest.mark.parametrize(
    ("name", "shape", "patch"), [("0.25", (721, 1440), 4), ("0.1", (1801, 3600), 10), ("0.4", (451, 900), 3)]
)
def test_patch_areas_of_the_published_grids_are_a_gpus_bit_for_bit(shared, name, shape, patch):
    recorded = np.load(shared / "reference" / "cuda_patch_areas.npz")[f"root_area_{name}"]
    np.testing.assert_array_equal(
        features.patch_root_areas(Grid.regular(*shape).cropped(patch), patch), recorded
    )


@pytest.mark.parametrize("shape", [(721, 1440), (73, 144)])
def test_patch_areas_follow_the_closed_form(shape):
    grid = Grid.regular(*shape).cropped(4)
    north, south, span = np.deg2rad(grid.lat[::4]), np.deg2rad(grid.lat[3::4]), np.deg2rad(grid.lon[3])
    exact = np.sqrt(6371**2 * np.pi * (np.sin(north) - np.sin(south)) * span)
    np.testing.assert_allclose(features.patch_root_areas(grid, 4) / exact[:, None], 1, rtol=1e-3)


def test_the_sun_stands_over_the_tropic_at_noon_on_the_solstice():
    grid = Grid.regular(361, 720)
    field = insolation.sun(np.array(["2024-06-21T12"], "datetime64[s]"), grid).field()[0]
    row, column = np.unravel_index(field.argmax(), field.shape)
    assert (grid.lat[row], grid.lon[column]) == (23.5, 0)
    assert field.max() == pytest.approx(1.0163**-2, abs=1e-3)  # The Earth is 1.0163 au away then.
    assert field.min() == pytest.approx(-field.max(), abs=1e-5)
