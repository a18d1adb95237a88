"""The file given as `--config`: upstream's constructor arguments, with levels and statistics, in JSON."""

import dataclasses
import difflib
import json
import math
import typing
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import pandas as pd

from aurora_jax.channels import Channel, Statistics, published_statistics
from aurora_jax.checkpoints.pickles import printable
from aurora_jax.checkpoints.state_dicts import listing
from aurora_jax.errors import UserError
from aurora_jax.model.config import INSOLATION, Config
from aurora_jax.model.variants import AIR_POLLUTION, PRETRAINED, WAVE

_FIELD_TYPES = {field.name: field.type for field in dataclasses.fields(Config)}

# These choose how PyTorch computes or trains. Forecasts ignore them.
_WITHOUT_EFFECT = ("autocast", "autocast_dtype", "bf16_mode", "use_fp16_safe_attention", "drop_rate")
_OPTIONS = list(_FIELD_TYPES)[list(_FIELD_TYPES).index("use_lora") :]
BUILT_IN = ("lora_r", "lora_alpha", "feature_combiners", "predict_difference", "cap_so2")
"""Options that upstream's classes fix, and have no argument for."""
_STATISTICS = ("locations", "scales", "surf_stats")


@dataclasses.dataclass(frozen=True)
class Arguments:
    """What the user has said about a checkpoint: fields of `Config`, and statistics by `Channel.key`."""

    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    locations: Mapping[str, float] = dataclasses.field(default_factory=dict)
    scales: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def statistics(self, config: Config) -> Statistics:
        """The location and scale of each of the model's fields: the user's, or else upstream's."""
        published = published_statistics()
        locations = {key: pair[0] for key, pair in published.items()} | dict(self.locations)
        scales = {key: pair[1] for key, pair in published.items()} | dict(self.scales)
        channels = (*map(Channel, config.surf_vars + config.static_vars), *config.outputs)
        keys = list(dict.fromkeys(channel.key for channel in channels))
        if missing := [key for key in keys if key not in locations or key not in scales]:
            raise UserError(
                f"The normalisation of {listing(missing, 20)} is unknown. Give the values used in training "
                'under "locations" and "scales" in --config, with the model\'s "levels".'
            )
        # A misspelt name would leave upstream's value in force, and every forecast quietly wrong.
        if unused := sorted((self.locations.keys() | self.scales.keys()) - {*keys, *published}):
            raise UserError(
                f"--config has statistics for {listing(unused)}, which the model does not have. Check "
                'their spelling (2t, z_500) and "levels", or remove them.'
            )
        return {key: (locations[key], scales[key]) for key in keys}


def arguments_beside(checkpoint: Path) -> Path:
    """Where `export` describes a checkpoint, and where `convert` looks without `--config`."""
    return Path(f"{checkpoint}.json")


def read_arguments(path: Path) -> Arguments:
    try:
        given = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(given, dict):
        raise UserError(f'{path} must hold one JSON object, such as {{"embed_dim": 256}}.')

    fields: dict[str, Any] = {}
    statistics: dict[str, dict[str, Any]] = {name: {} for name in _STATISTICS}
    for name, value in given.items():
        name = "levels" if name == "atmos_levels" else name  # Upstream's word in its batches.
        if name in _WITHOUT_EFFECT or value is None:
            continue
        if name not in (known := [*_FIELD_TYPES, *_STATISTICS, "timestep"]):
            close = difflib.get_close_matches(name[:100].lower(), known, 1)
            fix = f"Did you mean {close[0]}?" if close else "Remove it."
            raise UserError(f"{path} sets {printable(name)}, which is not an argument of Aurora. {fix}")
        try:
            if name in _STATISTICS:
                statistics[name] = {key: _statistic(name, entry) for key, entry in value.items()}
            elif name == "timestep":
                fields["timestep_hours"] = _hours(value)
            elif name == "rollout_input_clipping":
                fields[name] = tuple(_bounds(variable, **bounds) for variable, bounds in value.items())
            elif name == "predict_difference":
                fields[name] = tuple((variable, _typed(time, int)) for variable, time in value.items())
            else:
                fields[name] = _typed(value, _FIELD_TYPES[name])
        except (TypeError, ValueError, AttributeError, OverflowError):
            raise UserError(
                f"{path} gives {name} the value {printable(json.dumps(value))}. "
                f"It should look like {json.dumps(_example(name))}."
            ) from None
    pairs = statistics["surf_stats"]
    return Arguments(
        fields,
        statistics["locations"] | {key: pair[0] for key, pair in pairs.items()},
        statistics["scales"] | {key: pair[1] for key, pair in pairs.items()},
    )


def upstream_class(config: Config) -> str:
    """The name of the class in microsoft-aurora that does what this model does around its network."""
    if config.feature_combiners or config.predict_difference:
        return "AuroraAirPollution"
    if config.density_channel_surf_vars or config.angle_surf_vars:
        return "AuroraWave"
    is_v1_5 = config.variable_lead_time or config.log_scaled_vars or INSOLATION in config.surf_vars
    return "AuroraV1p5" if is_v1_5 else "AuroraPretrained"


def as_arguments(config: Config, statistics: Statistics) -> dict[str, Any]:
    """What `read_arguments` needs to give back this model."""
    fields = dataclasses.asdict(config)
    fields["timestep"] = f"{fields.pop('timestep_hours'):g}h"
    fields["rollout_input_clipping"] = {
        variable: {"min": least, "max": most} for variable, least, most in config.rollout_input_clipping
    }
    fields["predict_difference"] = dict(config.predict_difference)
    usual = {"AuroraAirPollution": AIR_POLLUTION, "AuroraWave": WAVE}.get(upstream_class(config), PRETRAINED)
    usual = usual.replace(cap_so2=usual.cap_so2 and config.use_lora)
    for name in _OPTIONS:  # Not every class takes every option, so those that go without saying are left out.
        if getattr(config, name) == getattr(usual, name) and (name in BUILT_IN or not getattr(usual, name)):
            del fields[name]
    if not config.use_lora:
        fields = {name: value for name, value in fields.items() if not name.startswith("lora_")}
    published = published_statistics()
    own = {key: pair for key, pair in statistics.items() if tuple(pair) != published.get(key)}
    return fields | {
        "locations": {key: location for key, (location, _) in own.items()},
        "scales": {key: scale for key, (_, scale) in own.items()},
    }


def _typed(value: Any, kind: Any) -> Any:
    """`value` as the type of a field of `Config`, or else a TypeError."""
    if typing.get_origin(kind) is tuple and isinstance(value, list):
        return tuple(_typed(item, typing.get_args(kind)[0]) for item in value)
    if kind in (int, float) and type(value) in (int, float) and math.isfinite(value) and kind(value) == value:
        return int(value) if kind is int else value
    if kind in (bool, str) and type(value) is kind:
        return value
    raise TypeError


def _statistic(name: str, value: Any) -> Any:
    if name == "surf_stats":
        location, scale = value
        return _statistic("locations", location), _statistic("scales", scale)
    if name == "scales" and value <= 0:
        raise ValueError
    return float(_typed(value, float))


def _bounds(variable: str, min: Any = None, max: Any = None) -> tuple[Any, ...]:
    return variable, *(None if bound is None else float(_typed(bound, float)) for bound in (min, max))


def _hours(value: Any) -> float:
    """JSON has no durations, so take hours, `timedelta`'s keywords, or text such as 12h and 12:00:00."""
    if isinstance(value, dict):
        hours = timedelta(**value) / timedelta(hours=1)
    else:
        hours = pd.Timedelta(value) / pd.Timedelta(hours=1) if isinstance(value, str) else value
    if not 1 / 60 <= _typed(hours, float) <= 24 * 10:  # Beyond these, the number was meant in another unit.
        raise ValueError
    return hours


def _example(name: str) -> Any:
    examples = {
        "timestep": "6h",
        "rollout_input_clipping": {"tcc": {"min": 0, "max": 1}},
        "locations": {"vo_850": 0.0},
        "scales": {"vo_850": 4.5e-05},
        "predict_difference": {"pm1": 0, "co": 1},
        "level_condition": [500, 850],
        "surf_stats": {"2t": [278.5, 21.2]},
    }
    default = getattr(Config(), name, None)
    return examples.get(name, ["2t"] if default == () else default)
