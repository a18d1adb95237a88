"""Running our model and upstream's on the same values, layer by layer. This needs PyTorch."""

import contextlib
import datetime
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import aurora
import jax
import numpy as np
import torch
from aurora.model.swin3d import WindowAttention
from flax.traverse_util import flatten_dict

from aurora_jax.channels import Channel
from aurora_jax.checkpoints import names
from aurora_jax.checkpoints.arguments import BUILT_IN, as_arguments, upstream_class
from aurora_jax.model import Aurora, Config, Params, features, pollution
from aurora_jax.model.config import INSOLATION


def upstream_model(config: Config, params: Params | None = None, **options: Any) -> torch.nn.Module:
    """Upstream's model of this architecture, in float32 unless `options` say otherwise.

    It shares the memory of `params`. Without them it has no weights yet: load some with `assign=True`.
    """
    arguments = as_arguments(config, {})
    for name in ("levels", "log_scaled_vars", "locations", "scales", *BUILT_IN):
        arguments.pop(name, None)
    arguments |= {"timestep": datetime.timedelta(hours=config.timestep_hours), "autocast": False, **options}
    attention = functools.partial(WindowAttention, lora_r=config.lora_r, lora_alpha=config.lora_alpha)
    with without_memory(), mock.patch("aurora.model.swin3d.WindowAttention", attention):
        model = getattr(aurora, upstream_class(config))(**arguments)
    if params is not None:
        state = {
            names.torch_name(path): torch.from_numpy(names.to_torch(path, np.asarray(value)))
            for path, value in flatten_dict(params).items()
        }
        model.load_state_dict(state, strict=True, assign=True)
    return model.eval()


@contextlib.contextmanager
def without_memory() -> Iterator[None]:
    """Build models whose tensors have only shapes. The drop path rates are read, so they need values."""
    with (
        torch.device("meta"),
        mock.patch("torch.linspace", lambda *a: torch.tensor(np.linspace(*a), device="cpu")),
    ):
        yield


def in_utc(time: np.datetime64) -> datetime.datetime:
    return time.astype("datetime64[s]").item().replace(tzinfo=datetime.UTC)


def upstream_batch(
    model: Aurora, fields: np.ndarray, static: Mapping[str, np.ndarray], time: Any, step: int = 0
) -> Any:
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
        aurora.Metadata(torch.tensor(lat), torch.tensor(lon), (in_utc(time),), c.levels, step),
    )


def upstream_fields(model: Aurora, prediction: Any, channels: Sequence[Channel] = ()) -> torch.Tensor:
    """Upstream's prediction, or its decoder's, as [batch, channel, latitude, longitude], with all levels."""
    variables = dict.fromkeys((name, level is None) for name, level in channels or model.outputs)
    fields = [(prediction.surf_vars if flat else prediction.atmos_vars)[name] for name, flat in variables]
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
    """Each layer's output in one step, as [token, feature], and then the normalised `prediction`."""
    outputs, decoded = {}, model.scored + pollution.modulations(model.scored, model.config)

    def record(name: str) -> Any:
        def hook(module: torch.nn.Module, arguments: Any, output: Any) -> None:
            if name == "decoder":
                output = upstream_fields(model, output, decoded)
            outputs[name] = (output[0] if isinstance(output, tuple) else output)[0].numpy()

        return upstream.get_submodule(name).register_forward_hook(hook)

    scales = range(len(model.config.encoder_depths))
    stages = [f"backbone.{side}_layers.{i}" for side in ("encoder", "decoder") for i in scales]
    with (
        contextlib.ExitStack() as stack,
        same_conditions(model, [] if noise is None else [noise]),
        torch.no_grad(),
        mock.patch.object(aurora.Batch, "unnormalise", lambda batch, surf_stats: batch),
        mock.patch.object(upstream, "_post_unnorm_hook", lambda batch, prediction: prediction),
    ):
        for name in ("encoder", *stages, "backbone", "decoder"):
            stack.enter_context(record(name))
        outputs["prediction"] = upstream_fields(model, upstream(batch, torch.tensor([lead_hours])))[0].numpy()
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

    For the `decoder` and the `prediction` it is relative to each variable's scale. The step is a rollout's
    second, in which every kind of adapter and clamp is at work.
    """
    shape = model.noise_shape
    noise = None if shape is None else np.random.default_rng(0).standard_normal((1, *shape), np.float32)
    lead, batch = float(model.config.timestep_hours), upstream_batch(model, fields, static, time, step=1)
    theirs = upstream_layers(model, upstream, batch, noise, lead)
    weights = jax.jit(model.prepare)(params, model.constants(static))
    state = model.normalisation(model.inputs).normalise(fields)[None]
    ours = jax.device_get(jax.jit(model.layers)(weights, state, model.clock(time, lead, step=1), noise))
    prediction = theirs.pop("prediction")
    differences = {
        name: float(np.abs(np.reshape(ours[name], value.shape) - value).max())
        / (1 if name == "decoder" else float(value.std()))
        for name, value in theirs.items()
    }
    distances = _distances(model, ours["prediction"][0], prediction, theirs["decoder"])
    return differences | {"prediction": float(distances.max())}


def _distances(model: Aurora, ours: np.ndarray, theirs: np.ndarray, decoded: np.ndarray) -> np.ndarray:
    """How far the decoder's output would have to move to explain each difference between two predictions.

    Rounding alone can turn a direction whose sine and cosine are both small, or make a wave absent whose
    density is near a half.
    """
    parts, distances = dict(zip(model.scored, decoded, strict=False)), np.abs(ours - theirs)
    for i, (name, level) in enumerate(model.outputs):
        if level is None and name in model.config.angle_surf_vars:
            radius = np.hypot(parts[Channel(f"{name}_sin")], parts[Channel(f"{name}_cos")])
            distances[i] = radius * np.deg2rad(np.minimum(distances[i], 360 - distances[i]))
        if (name, level) in model.may_be_absent:
            absent = np.isnan([ours[i], theirs[i]])
            disputed = np.abs(parts[Channel(f"{name}_density")]) * (absent[0] != absent[1])
            distances[i] = np.where(absent.any(0), disputed, distances[i])
    return distances
