"""Run a checkpoint through aurora-jax and through microsoft-aurora, and compare them layer by layer.

Both make one float32 step from the same random state and noise. It needs the `torch` extra.
"""

import argparse
import importlib.util
import pickle
import re
import sys
import zipfile
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from aurora_jax.accidents import reporting_errors
from aurora_jax.cli.convert import add_source_arguments
from aurora_jax.console import say
from aurora_jax.errors import UserError

if TYPE_CHECKING:
    from aurora_jax.checkpoints.converting import TorchModel

TOLERANCE = 1e-4
"""Float32 rounding alone gives about 1e-5, and a slip as slight as LayerNorm's epsilon about 7e-4."""

PATCHES = (13, 26)
"""Rows and columns of patches by default: windows need padding, and both merges meet an odd size."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m convert.check", description=__doc__)
    add_source_arguments(parser)
    parser.add_argument(
        "--grid", metavar="ROWSxCOLUMNS", help="such as 721x1440 (default: a coarse one that suits a CPU)"
    )
    parser.add_argument("--tolerance", type=float, default=TOLERANCE, help="default: %(default)g")
    arguments = parser.parse_args(argv)
    return reporting_errors(lambda: run(arguments))


def run(arguments: argparse.Namespace) -> int:
    if not all(map(importlib.util.find_spec, ("torch", "aurora"))):
        raise UserError('The comparison needs PyTorch and microsoft-aurora: pip install "aurora-jax[torch]"')
    shape = arguments.grid and re.fullmatch(r"([1-9]\d{0,3})[xX×]([1-9]\d{0,3})", arguments.grid)
    if arguments.grid and not shape:
        raise UserError(f"--grid {arguments.grid} is not ROWSxCOLUMNS, such as 721x1440.")

    import jax
    from flax.traverse_util import unflatten_dict

    from aurora_jax.checkpoints.converting import open_torch_model
    from aurora_jax.grid import Grid
    from aurora_jax.model import Aurora, examples
    from convert import layers

    found = open_torch_model(
        arguments.source, variant=arguments.variant, config=arguments.config, entry=arguments.entry
    )
    config = found.description.config
    coarse = PATCHES[0] * config.patch_size + 1, PATCHES[1] * config.patch_size
    grid = Grid.regular(*(map(int, shape.groups()) if shape else coarse))
    model = Aurora(config, grid, found.description.statistics)
    say(f"Comparing {found.path.name} as {found.variant} on {model.grid}, in float32.")

    params = unflatten_dict({path: jax.device_put(found.read(path)) for path in found.tensors})
    upstream: Any = layers.upstream_model(config)
    state = _upstream_state(found, arguments.entry)
    # On loading, upstream replaces each level's kernel for z, even in a fine-tune that has its own.
    own = {name: tensor for name, tensor in state.items() if re.search(r"layers\.\d+\.weights\.z$", name)}
    state = upstream._adapt_checkpoint(state) | own
    if not config.use_lora:
        state = {name: tensor for name, tensor in state.items() if ".lora_" not in name}
    upstream.adapt_checkpoint_max_history_size(state)
    upstream.load_state_dict({name: tensor.float() for name, tensor in state.items()}, assign=True)
    fields, static = examples.random_inputs(model)
    with jax.default_matmul_precision("highest"):
        errors = layers.compare_layers(model, params, upstream, fields, static, "2024-09-24T06")
    return report(errors, arguments.tolerance)


def report(errors: dict[str, float], tolerance: float) -> int:
    """Print each layer's difference, and give the exit status."""
    failed = [name for name, error in errors.items() if not error <= tolerance]
    print(f"{'layer':<30}largest difference, relative to the layer's scale")
    for name, error in errors.items():
        print(f"{name:<30}{error:.1e}{'  too large' if name in failed else ''}")
    if failed:
        print(f"The two differ by more than {tolerance:.0e}, first in {failed[0]}.")
    else:
        print(f"The two agree within {tolerance:.0e} in every layer.")
    return 1 if failed else 0


def _upstream_state(found: "TorchModel", entry: str | None) -> dict[str, Any]:
    """The state dict as PyTorch reads it, packed or not, so that our reader and unpacking are checked too."""
    import safetensors.torch
    import torch

    from aurora_jax.checkpoints.state_dicts import find_state_dict
    from aurora_jax.checkpoints.torch_files import open_torch_file

    tensors = find_state_dict(open_torch_file(found.path), entry)
    try:
        if found.path.suffix == ".safetensors":
            state = safetensors.torch.load_file(found.path)
        else:
            state = torch.load(found.path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(found.path))
    except pickle.UnpicklingError:  # It holds objects that PyTorch could only load by importing them.
        state = {}
    if {str(name).removeprefix("net.") for name in state} == tensors.keys():
        return state
    say("Upstream does not load this file as it is, so both sides take their tensors from our reader.")
    return {name: torch.from_numpy(tensor.read().astype("float32")) for name, tensor in tensors.items()}


if __name__ == "__main__":
    sys.exit(main())
