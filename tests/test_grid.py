import numpy as np
import pytest

from aurora_jax.errors import UserError
from aurora_jax.grid import Grid


def test_a_bare_array_is_global_with_or_without_its_south_pole():
    whole = Grid.regular(721, 1440)
    assert (whole.lat[[0, 1, -1]].tolist(), whole.lon[[0, -1]].tolist()) == ([90, 89.75, -90], [0, 359.75])
    assert whole.cropped(4) == Grid.regular(720, 1440)


def test_rounded_coordinates_match_and_shifted_ones_do_not():
    grid = Grid.regular(451, 900)
    assert grid.matches(Grid.of(grid.lat.astype(np.float32), grid.lon.astype(np.float32)))
    assert not grid.matches(Grid.of(grid.lat, grid.lon + 0.05))


@pytest.mark.parametrize(
    ("lat", "lon"), [([0, 1], [0, 1]), ([91, 0], [0, 1]), ([1, 0], [-1, 0]), ([1], [0, 360])]
)
def test_other_orders_and_ranges_are_refused(lat, lon):
    with pytest.raises(UserError):
        Grid.of(lat, lon)
