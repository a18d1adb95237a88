"""Peak memory and time of `aurora-jax convert`, on a checkpoint of random weights at a published size.

    python -m benchmarks.converting [--variant v1.5-ens] [--folder SCRATCH]

The full size needs 10 GB of disk. The exit status says whether memory stayed within 1.5 times the file.
"""

import argparse
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET = 1.5


def write_sources(variant: str, checkpoint: Path, static: Path) -> None:
    import numpy as np
    from flax.traverse_util import flatten_dict

    from aurora_jax.checkpoints import names
    from aurora_jax.checkpoints.torch_writing import write_torch_file
    from aurora_jax.model import VARIANTS, parameter_shapes
    from aurora_jax.model.variants import GRID_SHAPES

    config, random = VARIANTS[variant], np.random.default_rng(0)
    shapes = {
        names.torch_name(path): names.to_torch(path, np.broadcast_to(0, leaf.shape)).shape
        for path, leaf in flatten_dict(parameter_shapes(config)).items()
    }
    arrays = ((random.random(shape, np.float32) - 0.5) / 20 for shape in shapes.values())
    write_torch_file(checkpoint, shapes, arrays)
    fields = {name: random.random(GRID_SHAPES[variant], np.float32) for name in config.static_vars}
    static.write_bytes(pickle.dumps(fields))


def measure(*arguments: str | Path) -> tuple[float, float]:
    """The seconds and the peak resident bytes of a new Python process."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments]) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--variant", default="v1.5-ens")
    parser.add_argument("--folder", help="where to put the temporary files")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        checkpoint, static, model = (Path(scratch, name) for name in ("a.ckpt", "static.pickle", "model"))
        # A child's peak counts its parent's, so this process imports nothing large.
        writer = multiprocessing.Process(target=write_sources, args=(arguments.variant, checkpoint, static))
        writer.start()
        writer.join()
        size = checkpoint.stat().st_size
        load = "import sys, aurora_jax.checkpoints.folder as f; f.open_model(sys.argv[1]).load_params()"
        results = {
            "convert": measure("-m", "aurora_jax", "convert", checkpoint, model, "--static", static),
            "load": measure("-c", load, model),
        }
        checkpoint.unlink()
        results["export"] = measure("-m", "aurora_jax", "export", model, checkpoint)
    print(f"{arguments.variant}: a checkpoint of {size / 1e9:.2f} GB")
    for name, (seconds, peak) in results.items():
        print(f"{name:<8}{seconds:6.1f} s {peak / 1e9:6.2f} GB at most, {peak / size:.2f} times the file")
    return int(results["convert"][1] > TARGET * size)


if __name__ == "__main__":
    sys.exit(main())
