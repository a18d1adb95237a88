"""Small models of upstream's other classes, saved as the published ones are, and upstream's rollouts of them.

To record them again, with the `torch` extra installed: python -m tests.reference.published
"""

import dataclasses
import hashlib
import json
import pickle
import tempfile
from pathlib import Path

import numpy as np
import xarray as xr

from aurora_jax.channels import Channel
from aurora_jax.checkpoints.exporting import state_dict
from aurora_jax.checkpoints.torch_writing import write_torch_file
from aurora_jax.grid import Grid
from aurora_jax.model import VARIANTS, examples
from tests.checkpoints.files import published_layout

ROLLOUTS, TENSORS = Path(__file__).with_name("published.npz"), Path(__file__).with_name("tensors.json")
CLASSES = {
    "v1.5": "AuroraV1p5",
    "v1.5-ens": "AuroraV1p5Ensemble",
    "pretrained": "AuroraPretrained",
    "finetuned": "Aurora",
    "small": "AuroraSmallPretrained",
    "12h": "Aurora12hPretrained",
    "highres": "AuroraHighRes",
    "air-pollution": "AuroraAirPollution",
    "wave": "AuroraWave",
}
START = np.datetime64("2023-12-31T12", "s")  # The hour, the week, the month and the year all turn over.
STEPS, POINTS = 3, 12
SIZE = {
    "embed_dim": 16,
    "num_heads": 2,
    "window_size": (2, 2, 4),
    "encoder_depths": (1, 1),
    "decoder_depths": (1, 1),
    "encoder_num_heads": (1, 2),
    "decoder_num_heads": (2, 1),
}
STACKED = {"encoder_depths": (2, 1), "decoder_depths": (1, 2)}


@dataclasses.dataclass(frozen=True)
class Case:
    variant: str
    file: str
    changes: dict = dataclasses.field(default_factory=dict)

    @property
    def model(self):
        config = VARIANTS[self.variant].replace(**SIZE | self.changes)
        return config.model(Grid.regular(3 * config.patch_size + 1, 6 * config.patch_size))

    def inputs(self):
        """Plausible fields by channel, each [time, lat, lon], and static fields, with a last row to crop."""
        model, random = self.model, np.random.default_rng(1)
        shape = model.grid.shape[0] + 1, model.grid.shape[1]

        def draw(channel, low, high, *leading):
            values = random.uniform(low, high, (*leading, 1, *shape)).astype("float32")
            return model.normalisation([channel]).denormalise(values)[..., 0, :, :]

        static = {name: draw(Channel(name), 0, 1) for name in model.config.static_vars}
        fields = {channel: draw(channel, 0, 0.8, 2) for channel in model.inputs}
        for channel in fields:
            if channel.name in model.config.modulation_heads:  # Below zero, and above where it is compressed.
                fields[channel] = draw(channel, -0.3, 3, 2)
        if self.variant == "wave":
            static["wmb"] = (static["wmb"] > 0.2).astype("float32")
            del fields[Channel("10u_wave")], fields[Channel("10v_wave")]
            for name in (*model.config.angle_surf_vars, "dwi"):
                fields[Channel(name)] = draw(Channel(name), 0, 360, 2)
            for name in ("swh", "shww", "shts", "swh1", "swh2"):
                fields[Channel(name)] *= random.random((2, *shape)) > 0.2
            for channel in fields.keys() & {*model.may_be_absent, Channel("dwi")}:
                fields[channel] = np.where(static["wmb"] > 0, fields[channel], np.float32("nan"))
        return fields, static

    def write(self, folder):
        """The checkpoint, its --config and --static, and the weather."""
        model, (fields, static) = self.model, self.inputs()
        tensors = published_layout(state_dict(examples.random_parameters(model.config)), self.variant)
        write_torch_file(folder / self.file, {k: v.shape for k, v in tensors.items()}, tensors.values())
        (folder / "config.json").write_text(json.dumps(SIZE | self.changes))
        (folder / "static.pickle").write_bytes(pickle.dumps(static))
        grid = Grid.regular(*static["z"].shape)
        coords = {"time": START + model.history, "lat": grid.lat, "lon": grid.lon}
        weather = xr.Dataset(coords=coords | {"level": list(model.config.levels)})
        for name, values in _by_variable(fields).items():
            weather[name] = ("time", *["level"] * (values.ndim == 4), "lat", "lon"), values
        weather.to_netcdf(folder / "weather.nc")

    def upstream_rollout(self, checkpoint):
        """[step, output channel, lat, lon] in physical units, from upstream's own class and loader."""
        import aurora
        import torch

        from convert import layers

        model, (fields, static) = self.model, self.inputs()
        upstream = getattr(aurora, CLASSES[self.variant])(**SIZE | self.changes).eval()
        upstream.load_checkpoint_local(checkpoint)
        values = {name: torch.tensor(array[None]) for name, array in _by_variable(fields).items()}
        grid = Grid.regular(*static["z"].shape)
        lat, lon = (torch.tensor(axis, dtype=torch.float32) for axis in (grid.lat, grid.lon))
        batch = aurora.Batch(
            {name: value for name, value in values.items() if value.ndim == 4},
            {name: torch.tensor(field) for name, field in static.items()},
            {name: value for name, value in values.items() if value.ndim == 5},
            aurora.Metadata(lat, lon, (layers.in_utc(START),), model.config.levels),
        )
        with layers.same_conditions(model), torch.no_grad():
            predictions = aurora.rollout(upstream, batch, STEPS)
            return np.array([layers.upstream_fields(model, each)[0].numpy() for each in predictions])


CASES = {
    "finetuned": Case("finetuned", "aurora-0.25-finetuned.ckpt"),
    "12h": Case("12h", "aurora-0.25-12h-pretrained.ckpt"),
    "highres": Case("highres", "aurora-0.1-finetuned.ckpt"),
    "air-pollution": Case("air-pollution", "aurora-0.4-air-pollution.ckpt"),
    "wave": Case("wave", "aurora-0.25-wave.ckpt"),
    "an adapter for each of two steps": Case(
        "finetuned", "mine.pt", STACKED | {"lora_mode": "all", "lora_steps": 2}
    ),
}


def _by_variable(fields):
    return {
        name: fields[name, None]
        if (name, None) in fields
        else np.stack([field for channel, field in fields.items() if channel.name == name], 1)
        for name in dict.fromkeys(channel.name for channel in fields)
    }


def sample(forecast):
    """The same few points, which differ between fields, of [step, channel, lat, lon]."""
    cells = forecast.reshape(*forecast.shape[:2], -1)
    chosen = np.random.default_rng(0).integers(cells.shape[2], size=(*cells.shape[:2], POINTS))
    return np.take_along_axis(cells, chosen, 2)[..., None]


def upstream_shapes(variant):
    """The shape of each tensor of upstream's class as it comes, at full size."""
    import aurora

    from convert import layers

    with layers.without_memory():
        model = getattr(aurora, CLASSES[variant])()
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def summary(shapes):
    return {
        "tensors": len(shapes),
        "parameters": sum(int(np.prod(shape)) for shape in shapes.values()),
        "names and shapes": hashlib.sha256(json.dumps(sorted(shapes.items())).encode()).hexdigest()[:16],
    }


if __name__ == "__main__":
    recorded = {}
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            case.write(Path(folder))
            recorded[name] = sample(case.upstream_rollout(Path(folder) / case.file))
    np.savez_compressed(ROLLOUTS, **recorded)
    TENSORS.write_text(json.dumps({v: summary(upstream_shapes(v)) for v in CLASSES}, indent=1) + "\n")
