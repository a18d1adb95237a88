"""A small Aurora, made-up weather for it, and the command that trains one on the other."""

import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from orbax.checkpoint import v1 as ocp

from aurora_jax.checkpoints.folder import latest_step
from aurora_jax.grid import Grid
from aurora_jax.model import Config
from aurora_jax.training.command import main
from aurora_jax.training.log import read_metrics
from aurora_jax.training.stages import STAGES
from tests.data.weather import HOURS, dataset

ROOT = Path(__file__).resolve().parents[2]
GRID = Grid.regular(17, 32)
START = np.datetime64("2024-01-01", "s")

CONFIG = Config(
    surf_vars=("2t", "msl", "tcc", "blh", "insolation"),
    output_only_surf_vars=("blh",),
    rollout_input_clipping=(("tcc", 0.0, 1.0),),
    static_vars=("lsm",),
    atmos_vars=("z", "t"),
    levels=(500, 850),
    variable_lead_time=True,
    use_updated_lead_time_embedding=True,
    embed_dim=16,
    num_heads=2,
    latent_levels=2,
    mlp_ratio=1.0,
    dec_mlp_ratio=1.0,
    window_size=(2, 2, 4),
    encoder_depths=(2, 1),
    encoder_num_heads=(1, 2),
    decoder_depths=(1, 2),
    decoder_num_heads=(2, 1),
)
ARCHITECTURE = ["embed_dim=32", "encoder_depths=1,1", "decoder_depths=1,1"]
"""For `--size tiny`: quicker to compile."""


def every(hours, count, start=START):
    return start + np.arange(count) * hours * HOURS


def weather(channels=CONFIG.outputs, times=None, grid=GRID):
    """Travelling waves, six-hourly for ten days by default."""
    return dataset(channels, every(6, 40) if times is None else times, grid=grid)


def stage(name, *arguments):
    return main(STAGES[name], argv=[*map(str, arguments)])


def launch(name, *arguments, **options):
    command = [sys.executable, "-m", f"experiments.{name}", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True, **options)


def saved(run, step=None):
    """Every array in a run's checkpoint, by its path."""
    path = (run / "checkpoints" / str(step or latest_step(run))).resolve()
    shapes = ocp.checkpointables_metadata(path).metadata
    shapes.pop("checksums")
    items = ocp.load_checkpointables(
        path, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    )
    return flatten_dict(items.pop("moments", {}) | items, sep="/")


def cut_back(unbroken, run, step):
    """A copy of the run as it was at a checkpoint."""
    shutil.copytree(unbroken, run)
    for later in (path for path in (run / "checkpoints").glob("[0-9]*") if int(path.name) > step):
        shutil.rmtree(later)


def assert_same_run(run, unbroken):
    found, expected = saved(run), saved(unbroken)
    for path in expected:
        np.testing.assert_array_equal(found[path], expected[path], path)
    assert losses(run) == losses(unbroken)


def losses(run, name="loss"):
    return [(record["step"], record[name]) for record in read_metrics(run) if name in record]


def assert_same_gradients(found, expected, tolerance=2e-4):
    """Each tensor is held to its own size, so that a small one cannot hide behind a large one.

    Float32 sums in another order differ by about 1e-5 of it. A tensor whose true gradient is zero, such as a
    bias that a softmax ignores, holds only rounding, hence the floor.
    """
    found, expected = (flatten_dict(jax.device_get(dict(tree)), sep="/") for tree in (found, expected))
    assert found.keys() == expected.keys()
    floor = 1e-3 * max(np.abs(leaf).max() for leaf in expected.values())
    assert floor > 0
    for path, leaf in expected.items():
        assert np.abs(found[path] - leaf).max() <= tolerance * max(np.abs(leaf).max(), floor), path
