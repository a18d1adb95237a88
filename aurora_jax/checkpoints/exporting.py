"""From a model folder back to a file that PyTorch loads, written without PyTorch."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy
from flax import traverse_util

from aurora_jax import console, outputs, replacing
from aurora_jax.checkpoints import folder, names
from aurora_jax.checkpoints.arguments import arguments_beside, as_arguments
from aurora_jax.checkpoints.swift_exporting import export_swift
from aurora_jax.checkpoints.torch_files import row_major
from aurora_jax.checkpoints.torch_writing import write_torch_file
from aurora_jax.errors import UserError
from aurora_jax.model import Config, Params, lora


def export(
    model: str | os.PathLike[str],
    file: str | os.PathLike[str],
    overwrite: bool = False,
    progress: bool = False,
) -> Path:
    """Write upstream's state dict to `file`, as safetensors if its name says so.

    Returns the path of a second file, `FILE.json`, which describes the model in the form of `--config`.
    A Swift is written as its authors' run folder, which is returned.
    """
    path = Path(file).expanduser()
    stored = folder.open_model(model)
    if stored.architecture == "swift":
        return export_swift(stored, path, overwrite, progress)
    arguments = arguments_beside(path)
    for target in (path, arguments):
        if target.is_dir():
            raise UserError(f"{target} is a folder. Name the file to write, such as model.ckpt.")
        outputs.check_free(target, overwrite)
    own = (folder.DESCRIPTION, folder.STATIC_FIELDS, folder.CHECKPOINTS)
    for target in (path, arguments):
        replacing.spare_inputs(target, [stored.path / name for name in own])
    config, params = stored.config, stored.load_params()
    if not config.static_vars:  # Upstream cannot run without one, so it gets one that changes nothing.
        config, size = config.replace(static_vars=("lsm",)), config.patch_size
        shape = config.max_history_size, size, size, config.embed_dim
        params["encoder"]["surf_token_embeds"]["kernel_lsm"] = np.zeros(shape, np.float32)
    config, params = _with_upstreams_rank(config, params)
    tensors = state_dict(params)
    with outputs.staged(path, overwrite) as partial:
        if path.suffix.lower() == ".safetensors":
            for name, array in tensors.items():
                tensors[name] = row_major(array)
            safetensors.numpy.save_file(tensors, partial, metadata={"format": "pt"})
        else:
            with console.progress_bar(disable=not progress) as bar:
                shapes = {name: array.shape for name, array in tensors.items()}
                write_torch_file(partial, shapes, bar.track(tensors.values(), description="Writing tensors"))
        with outputs.staged(arguments, overwrite) as partial_arguments:
            partial_arguments.write_text(json.dumps(as_arguments(config, stored.statistics)) + "\n")
        shutil.copymode(arguments, partial)  # safetensors leaves its file readable by its owner alone.
    return arguments


def _with_upstreams_rank(config: Config, params: Params) -> tuple[Config, Params]:
    """Upstream's LoRA has one rank and alpha. Lower ranks are padded, and higher ones merged if possible."""
    fixed = config.replace(lora_r=Config.lora_r, lora_alpha=Config.lora_alpha)
    if not config.use_lora or config == fixed:
        return fixed, params
    if config.lora_r <= fixed.lora_r:
        return fixed, lora.resized(params, config, fixed)
    problem = f"Upstream's LoRA has rank {fixed.lora_r}, and this model's has {config.lora_r}"
    if config.lora_mode != "single" or config.cap_so2:
        console.say(f"{problem}: to load it, change the default of lora_r in upstream's WindowAttention.")
        return config, params
    console.say(f"{problem}: it is merged into the weights, and so acts at every step of a rollout.")
    return fixed.replace(use_lora=False), lora.merged(params, config)


def state_dict(params: Params) -> dict[str, np.ndarray]:
    """Parameters under upstream's names and in its layout."""
    return {
        names.torch_name(parameter): names.to_torch(parameter, np.asarray(array))
        for parameter, array in traverse_util.flatten_dict(params).items()
    }
