"""Running our model and upstream's on the same values, layer by layer. This needs PyTorch."""

import contextlib
import dataclasses
import datetime
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

import aurora
import jax
import numpy as np
import torch
from flax.traverse_util import flatten_dict

from aurora_jax.checkpoints import names
from aurora_jax.model import Aurora, Config, Params, features
from aurora_jax.model.config import INSOLATION


def upstream_model(config: Config, params: Params | None = None, **options: Any) -> torch.nn.Module:
    """Upstream's model of this architecture, in float32 unless `options` say otherwise.

    It shares the memory of `params`. Without them it has no weights yet: load some with `assign=True`.
    """
    arguments = dataclasses.asdict(config)
    del arguments["levels"], arguments["log_scaled_vars"]
    arguments["timestep"] = datetime.timedelta(hours=arguments.pop("timestep_hours"))
    arguments["rollout_input_clipping"] = {
        name: {"min": least, "max": most} for name, least, most in config.rollout_input_clipping
    }
    is_v1_5 = config.variable_lead_time or config.log_scaled_vars or INSOLATION in config.surf_vars
    options = {"autocast": False, "use_lora": False, **options}
    # Upstream reads the drop path rates out of a tensor, which needs real memory.
    with (
        torch.device("meta"),
        mock.patch("torch.linspace", lambda *a: torch.tensor(np.linspace(*a), device="cpu")),
    ):
        model = (aurora.AuroraV1p5 if is_v1_5 else aurora.Aurora)(**arguments, **options)
    if params is not None:
        state = {
            names.torch_name(path): torch.from_numpy(names.to_torch(path, np.asarray(value)))
            for path, value in flatten_dict(params).items()
        }
        model.load_state_dict(state, strict=True, assign=True)
    return model.eval()


def upstream_batch(model: Aurora, fields: np.ndarray, static: Mapping[str, np.ndarray], time: Any) -> Any:
    """Upstream's batch for one state [time, input channel, latitude, longitude] in physical units."""
    c, grid, time = model.config, model.grid, np.datetime64(time, "s")
    by_channel = dict(zip(model.inputs, torch.tensor(fields)[None].unbind(2), strict=True))
    surface = {channel.name: value for channel, value in by_channel.items() if channel.level is None}
    lat, lon = grid.lat.astype(np.float32), grid.lon.astype(np.float32)
    if INSOLATION in c.surf_vars:
        sunlight = aurora.insolation(time + model.history, lat, lon, enforce_2d=True)
        surface[INSOLATION] = torch.tensor(sunlight, dtype=torch.float32)[None]
    atmosphere = {
        name: torch.stack([value for channel, value in by_channel.items() if channel in levels], 2)
        for name in c.atmos_vars
        if name not in c.output_only_atmos_vars
        for levels in [[(name, level) for level in c.levels]]
    }
    return aurora.Batch(
        surface,
        {name: torch.tensor(static[name][: len(lat)], dtype=torch.float32) for name in c.static_vars},
        atmosphere,
        aurora.Metadata(
            torch.tensor(lat), torch.tensor(lon), (time.item().replace(tzinfo=datetime.UTC),), c.levels
        ),
    )


def upstream_fields(model: Aurora, prediction: Any) -> torch.Tensor:
    """Upstream's prediction, or its decoder's, as [batch, output channel, latitude, longitude]."""
    fields = [prediction.surf_vars[channel.name] for channel in model.outputs if channel.level is None]
    fields += [prediction.atmos_vars[name] for name in model.config.atmos_vars]
    return torch.cat([field.reshape(len(field), -1, *model.grid.shape) for field in fields], 1)


@contextlib.contextmanager
def same_conditions(model: Aurora, noises: Iterable[np.ndarray] = ()) -> Iterator[None]:
    """Give upstream our statistics and patch areas, and `noises` in turn in place of its own draws."""
    areas, noises = torch.tensor(features.patch_root_areas(model.grid, model.config.patch_size)), iter(noises)

    def draw(shape: tuple[int, ...], **options: Any) -> torch.Tensor:
        return torch.tensor(next(noises), **options).reshape(shape)

    def sunlight(times: list[datetime.datetime], *arguments: Any, **options: Any) -> np.ndarray:
        return aurora.insolation([time.replace(tzinfo=None) for time in times], *arguments, **options)

    with (
        mock.patch.dict(aurora.normalisation.locations, {k: v[0] for k, v in model.statistics.items()}),
        mock.patch.dict(aurora.normalisation.scales, {k: v[1] for k, v in model.statistics.items()}),
        mock.patch(
            "aurora.model.posencoding.patch_root_area", lambda south, *_: areas[None].to(south.device)
        ),
        mock.patch("aurora.model.aurora.insolation", sunlight),
        mock.patch("torch.randn", draw),
    ):
        yield


def upstream_layers(
    model: Aurora, upstream: torch.nn.Module, batch: Any, noise: np.ndarray | None, lead_hours: float
) -> dict[str, np.ndarray]:
    """Each layer's output in one step, as [token, feature]; the `decoder`'s is the normalised prediction."""
    outputs = {}

    def record(name: str) -> Any:
        def hook(module: torch.nn.Module, arguments: Any, output: Any) -> None:
            if name == "decoder":
                output = upstream_fields(model, output)
            outputs[name] = (output[0] if isinstance(output, tuple) else output)[0].numpy()

        return upstream.get_submodule(name).register_forward_hook(hook)

    scales = range(len(model.config.encoder_depths))
    stages = [f"backbone.{side}_layers.{i}" for side in ("encoder", "decoder") for i in scales]
    with (
        contextlib.ExitStack() as stack,
        same_conditions(model, [] if noise is None else [noise]),
        torch.no_grad(),
    ):
        for name in ("encoder", *stages, "backbone", "decoder"):
            stack.enter_context(record(name))
        upstream(batch, torch.tensor([float(lead_hours)]))
    return outputs


def compare_layers(
    model: Aurora,
    params: Params,
    upstream: torch.nn.Module,
    fields: np.ndarray,
    static: Mapping[str, np.ndarray],
    time: Any,
) -> dict[str, float]:
    """The largest difference after each layer of one step, relative to that layer's spread.

    For the `decoder` it is relative to each variable's scale.
    """
    shape = model.noise_shape
    noise = None if shape is None else np.random.default_rng(0).standard_normal((1, *shape), np.float32)
    lead = model.config.timestep_hours
    theirs = upstream_layers(model, upstream, upstream_batch(model, fields, static, time), noise, lead)
    weights = jax.jit(model.prepare)(params, model.constants(static))
    state = model.normalisation(model.inputs).normalise(fields)[None]
    ours = jax.jit(model.layers)(weights, state, model.clock(time, lead), noise)
    return {
        name: float(np.abs(np.reshape(ours[name], value.shape) - value).max())
        / (1 if name == "decoder" else float(value.std()))
        for name, value in theirs.items()
    }
