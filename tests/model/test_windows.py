import jax
import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from aurora_jax import mesh
from aurora_jax.model.windows import Windows

WINDOW = (2, 3, 4)
grids = st.tuples(st.sampled_from([1, 2, 4]), st.integers(1, 8), st.integers(1, 19))


def numbered(grid):
    return 1 + np.arange(np.prod(grid), dtype=np.float32).reshape(1, *grid, 1)


def rolled_padded_and_cut(x, shifted):
    """The slow way, one axis at a time."""
    sizes = np.minimum(x.shape, WINDOW)
    for axis, (n, size) in enumerate(zip(x.shape, sizes, strict=True)):
        x = np.roll(x, -(size // 2) if shifted and n > size else 0, axis)
        spare = -n % size
        x = np.pad(x, [(spare // 2, spare - spare // 2) if i == axis else (0, 0) for i in range(3)])
    views = np.lib.stride_tricks.sliding_window_view(x, sizes)
    return views[:: sizes[0], :: sizes[1], :: sizes[2]].reshape(-1, sizes.prod())


@settings(max_examples=12)
@given(grids, st.booleans())
@example((4, 6, 12), False)
@example((4, 6, 12), True)
def test_windows_are_a_roll_a_pad_and_a_cut_whose_gradient_is_their_inverse(grid, shifted):
    windows, x = Windows(grid, WINDOW, shifted), numbered(grid)

    @jax.jit
    def run(x):
        cut, pull_back = jax.vjp(lambda x: windows.partition(windows.arrange(x)), x)
        return cut, windows.restore(windows.reverse(cut)), pull_back(cut + 1)[0]

    cut, restored, gradient = run(x)
    expected = rolled_padded_and_cut(x[0, ..., 0], shifted)
    np.testing.assert_array_equal(np.sort(cut[0, ..., 0]), np.sort(expected))
    np.testing.assert_array_equal(restored, x)
    np.testing.assert_array_equal(gradient, x + 1)


def test_only_shifted_blocks_gather_if_whole_windows_fill_the_grid():
    def gathers(shifted):
        windows = Windows((4, 6, 12), WINDOW, shifted)
        there_and_back = jax.jit(lambda x: windows.reverse(windows.partition(x)))
        return there_and_back.lower(windows.arrange(numbered(windows.grid))).as_text().count('gather"(')

    assert (gathers(False), gathers(True)) == (0, 2)


@settings(max_examples=8)
@given(grids, st.booleans(), st.integers(2, 4))
@example((4, 6, 16), False, 2)
@example((4, 6, 16), True, 2)
@example((4, 6, 12), False, 2)
def test_shards_hold_the_same_windows_with_the_same_groups(grid, shifted, shards):
    def contents(shards):
        windows, devices = Windows(grid, WINDOW, shifted, shards), mesh.MeshShape(1, 1, shards).build()
        x = np.pad(numbered(grid), [(0, 0)] * 3 + [(0, -grid[2] % shards), (0, 0)], constant_values=-7)

        def run(x):
            cut, groups = windows.partition(windows.arrange(x)), windows.groups()
            restored = windows.restore(windows.reverse(cut))
            return cut[0, ..., 0], 0 * cut[0, ..., 0] if groups is None else groups, restored

        specs = jax.P(mesh.SPACE), jax.P(mesh.SPACE), mesh.TOKENS
        cut, groups, restored = jax.device_get(jax.jit(mesh.per_device(run, devices, mesh.TOKENS, specs))(x))
        np.testing.assert_array_equal(restored[:, :, :, : grid[2]], numbered(grid))
        pairs = zip(cut, groups, strict=True)
        return sorted(sorted(zip(tokens, labels, strict=True)) for tokens, labels in pairs if tokens.any())

    assert contents(shards) == contents(1)
