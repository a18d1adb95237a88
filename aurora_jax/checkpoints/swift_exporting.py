"""From a Swift's model folder back to the files that its authors' code loads."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from flax import traverse_util

from aurora_jax import console, outputs, replacing
from aurora_jax.channels import Channel
from aurora_jax.checkpoints import folder, swift_names, swift_runs, swift_settings
from aurora_jax.checkpoints.torch_writing import write_torch_file
from aurora_jax.errors import UserError
from aurora_jax.swift import SwiftConfig, residual_key
from aurora_jax.swift.parameters import Params


def export_swift(
    stored: folder.StoredModel[SwiftConfig], path: Path, overwrite: bool, progress: bool
) -> Path:
    """Write a run's folder, or for a file's name that file and `FILE.run`. Gives the folder."""
    config = stored.config
    # Their dataset opens an archive for every step that the configuration lists.
    steps = [
        hours for hours in config.step_hours if residual_key(config.channels[0], hours) in stored.statistics
    ]
    config = config.replace(step_hours=tuple(steps))
    width = int(8 / 3.0 * config.embed_dim)
    if config.mlp_dim > width:
        raise UserError(
            f"The authors' network has feed-forward layers of {width} at this width, so it cannot hold this "
            f"model's {config.mlp_dim}. Keep it as a model folder."
        )
    if path.suffix.lower() == ".safetensors":
        raise UserError("Swift's authors load only PyTorch's own format. Name a new folder, or a .pt file.")
    alone = path.suffix.lower() in (".pt", ".pth", ".ckpt")
    run = swift_runs.companion(path) if alone else path
    if alone and path.is_dir():
        raise UserError(f"{path} is a folder. Choose another name.")
    if run.exists() and not _is_export(run):
        raise UserError(f"Replacing {run} would delete what no export wrote. Choose another name.")
    replacing.spare_inputs(run, [stored.path])

    shapes = swift_names.torch_shapes(config.replace(mlp_dim=width, lora_rank=0))
    with contextlib.ExitStack() as stack:
        partial = stack.enter_context(outputs.staged(run, overwrite))
        thousands = stored.origin.get("examples", 0) // 1000
        checkpoint = partial / f"checkpoints/checkpoint-{thousands:06}.pt"
        if alone:
            checkpoint = stack.enter_context(outputs.staged(path, overwrite))
        for place in partial, checkpoint.parent:
            place.mkdir(exist_ok=True)
        swift_settings.write_settings(partial / swift_runs.CONFIGURATION, config, run.absolute())
        _write_data(partial, stored, steps)
        items = folder.PARAMS, folder.RAW if stored.has(folder.RAW) else folder.PARAMS
        arrays = (array for item in items for array in _arrays(stored.load_params(item=item), config, width))
        with console.progress_bar(disable=not progress) as bar:
            tracked = bar.track(arrays, 2 * len(shapes), description="Writing tensors")
            write_torch_file(checkpoint, {"ema": shapes, "net": shapes}, tracked)
    return run


def _is_export(run: Path) -> bool:
    """Whether a folder is empty, or holds an earlier export and nothing more."""
    own = (".hydra", "config.yaml", "checkpoints", "checkpoint-*.pt", "normalize_*.npz", "l[ao][tn].npy")
    inside = [*run.glob("*"), *run.glob("*/*")]
    if not (run.is_dir() and all(any(map(file.match, (*own, folder.STATIC_FIELDS))) for file in inside)):
        return False
    return not inside or (
        swift_settings.is_exported(run / swift_runs.CONFIGURATION) and len([*run.glob("checkpoints/*")]) < 2
    )


def _arrays(params: Params, config: SwiftConfig, width: int) -> Iterator[np.ndarray]:
    """In the order of `torch_shapes`, with adapters merged, and feed-forward layers widened by zeros."""
    more = width - config.mlp_dim
    for block in (params[f"blocks_{number}"] for number in range(config.depth)):
        for name in ("qkv", "proj") if config.lora_rank else ():
            first, second = (block.pop(f"lora_{name}_{half}")["kernel"] for half in "AB")
            block[name]["kernel"] = block[name]["kernel"] + first @ second
        if more:
            halves = block["up"]["kernel"].reshape(config.embed_dim, 2, -1)
            block["up"]["kernel"] = np.pad(halves, [(0, 0), (0, 0), (0, more)]).reshape(config.embed_dim, -1)
            block["down"]["kernel"] = np.pad(block["down"]["kernel"], [(0, more), (0, 0)])
    for parameter, array in sorted(traverse_util.flatten_dict(params).items()):
        yield swift_names.to_torch(parameter, array)


def _write_data(run: Path, stored: folder.StoredModel[SwiftConfig], steps: list[float]) -> None:
    """The statistics and coordinates, as at the root of the authors' data, and the static fields."""
    config, statistics = stored.config, stored.statistics

    def archive(name: str, keys: dict[Channel, str], column: int) -> None:
        values: dict = {
            swift_runs.field_name(c): np.array([statistics[key][column]], np.float32)
            for c, key in keys.items()
        }
        np.savez(run / name, **values)

    fields = {channel: channel.key for channel in (*config.channels, *map(Channel, config.forcings))}
    archive(swift_runs.MEANS, fields, 0)
    archive(swift_runs.DEVIATIONS, fields, 1)
    for hours in steps:
        archive(swift_runs.changes_file(hours), {c: residual_key(c, hours) for c in config.channels}, 1)
    rows = config.grid_shape[0]
    lat, lon = stored.grid.lat[:rows][::-1], stored.grid.lon
    for name, values in zip(swift_runs.COORDINATES, (lat, lon), strict=True):
        np.save(run / name, values)
    static: dict = {name: field[:rows][::-1] for name, field in stored.static_fields.items()}
    if static:
        np.savez(run / folder.STATIC_FIELDS, lat=lat, lon=lon, **static)
