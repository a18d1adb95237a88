"""The files that Swift's authors keep around a checkpoint.

RUN/.hydra/config.yaml                 the network, its fields and its loss
RUN/checkpoints/checkpoint-020000.pt   after 20,000 thousand examples
DATA/normalize_{mean,std}.npz          statistics by field name, and normalize_diff_std_6.npz for each step
DATA/lat.npy, lon.npy                  the coordinates, rising whatever the order of the fields' rows
DATA/test/2020_0937.h5                 a state, with the static fields
"""

import contextlib
import dataclasses
import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.checkpoints.published import (
    SWIFT_CHECKPOINTS,
    SWIFT_REPOSITORY,
    NotPublishedError,
    PublishedFile,
)
from aurora_jax.checkpoints.state_dicts import listing
from aurora_jax.errors import UserError
from aurora_jax.swift import SwiftConfig, residual_key

CONFIGURATION = ".hydra/config.yaml"
MEANS, DEVIATIONS = "normalize_mean.npz", "normalize_std.npz"
COORDINATES = "lat.npy", "lon.npy"
_PUBLISHED_DATA = "sample-data"


@dataclasses.dataclass(frozen=True)
class Run:
    """One checkpoint of a run, whose other files may or may not be there."""

    checkpoint: Path
    origin: Mapping[str, Any]

    @property
    def folder(self) -> Path:
        if companion(self.checkpoint).is_dir():
            return companion(self.checkpoint)
        return _holder(self.checkpoint, "checkpoints")

    def data(self, root: Path | None, configuration: Path | None) -> Path:
        """The folder of statistics: the run's own, the one it trained on, or that of the published layout."""
        homes = [self.folder, *([_holder(configuration, ".hydra")] if configuration else [])]
        samples = (folder / _PUBLISHED_DATA for home in homes for folder in [home, *home.parents][:4])
        return _with_statistics(
            [*homes, self.checkpoint.parent, *([root] if root else []), *samples],
            f"The statistics that {self.checkpoint} was trained with are not beside it",
        )


def _holder(file: Path, usual: str) -> Path:
    """The run that a file belongs to, in its usual subfolder or not."""
    parent = file.absolute().parent
    return parent.parent if parent.name == usual else parent


def find_configuration(place: Path) -> Path | None:
    """A file itself, or that of the run in a folder."""
    return next(filter(Path.is_file, (place, place / CONFIGURATION, place / "config.yaml")), None)


def named_data(path: Path) -> Path:
    """The folder that --statistics means: it may name one of its files, or the published repository."""
    folder = path.parent if path.is_file() else path
    return _with_statistics([folder, folder / _PUBLISHED_DATA], f"There is no {folder / MEANS}")


def _with_statistics(places: Sequence[Path], complaint: str) -> Path:
    for place in places:
        # Unlike Path's, this passes over a root on a cluster that the user may not read.
        if os.path.isfile(place / MEANS):  # noqa: PTH113
            return place
    raise UserError(
        f"{complaint}. Name the folder that holds {MEANS}, {DEVIATIONS} and {changes_file(6)} with "
        "--statistics. Each has a number under each field's name: its mean, its standard deviation, and that "
        "of its change over 6 h."
    )


def companion(checkpoint: Path) -> Path:
    """Where `export` describes a lone checkpoint file."""
    return Path(f"{checkpoint}.run")


def changes_file(hours: float) -> str:
    return f"normalize_diff_std_{hours:g}.npz"


def find_run(path: Path) -> Run:
    """A checkpoint file, or the latest one in a run's folder."""
    if path.is_dir():
        found = [*path.glob("checkpoints/checkpoint*.pt"), *path.glob("checkpoint*.pt")]
        if not found:
            below = (path.glob("*/" * depth + "checkpoints/checkpoint*.pt") for depth in (1, 2, 3))
            runs = sorted({str(file.parents[1]) for files in below for file in files})
            raise UserError(
                f"{path} is not a file, nor a Swift run with checkpoints/checkpoint-NNNNNN.pt. Name "
                + (
                    f"one of {listing(runs)}."
                    if runs
                    else "one .ckpt, .pt or .safetensors file, or such a run."
                )
            )
        path = max(found, key=_examples)
    return Run(path, {"source": path.name} | ({"examples": _examples(path)} if _examples(path) else {}))


def _examples(checkpoint: Path) -> int:
    match = re.fullmatch(r"checkpoint-(\d+)", checkpoint.stem)
    return 1000 * int(match[1]) if match else 0


def download_run(name: str) -> Run:
    """A published run in Hugging Face's cache, with all its files from one revision."""
    checkpoint = SWIFT_CHECKPOINTS[name]
    configuration = f"{checkpoint.partition('/checkpoints/')[0]}/{CONFIGURATION}"
    first = PublishedFile(configuration, "main", SWIFT_REPOSITORY).download()
    revision = first.parents[configuration.count("/")].name

    def download(file: str) -> Path:
        return PublishedFile(file, revision, SWIFT_REPOSITORY).download()

    for file in MEANS, DEVIATIONS, changes_file(6):
        download(f"{_PUBLISHED_DATA}/{file}")
    for file in changes_file(12), changes_file(24), *COORDINATES, "test/2020_0937.h5":
        with contextlib.suppress(NotPublishedError):
            download(f"{_PUBLISHED_DATA}/{file}")
    run = find_run(download(checkpoint))
    return Run(
        run.checkpoint, {**run.origin, "source": f"{SWIFT_REPOSITORY}/{checkpoint}", "revision": revision}
    )


def field_name(channel: Channel) -> str:
    """The authors' spelling: `geopotential_500`."""
    return variables.lookup(channel).long_name + ("" if channel.level is None else f"_{channel.level:g}")


def read_statistics(folder: Path, config: SwiftConfig) -> dict[str, tuple[float, float]]:
    """Those of the fields, and those of each step that has its archive."""
    fields = [*config.channels, *map(Channel, config.forcings)]
    means, deviations = _archive(folder / MEANS, fields, -np.inf), _archive(folder / DEVIATIONS, fields, 0)
    statistics = {channel.key: (means[channel], deviations[channel]) for channel in fields}
    for hours in steps_in(folder, config.step_hours):
        changes = _archive(folder / changes_file(hours), config.channels, 0)
        statistics |= {residual_key(channel, hours): (0.0, change) for channel, change in changes.items()}
    return statistics


def steps_in(folder: Path, steps: Sequence[float]) -> list[float]:
    if found := [hours for hours in steps if (folder / changes_file(hours)).is_file()]:
        return found
    raise UserError(
        f"{folder} has no {changes_file(min(steps))}, which scales the network's output. Name the folder of "
        "the statistics that the model was trained with in --statistics."
    )


def _archive(path: Path, channels: Sequence[Channel], above: float) -> dict[Channel, float]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            names = {variables.parse_channel(name): name for name in archive}
            names |= {channel: field_name(channel) for channel in channels if field_name(channel) in archive}
            values = {
                channel: float(archive[names[channel]].item()) for channel in channels if channel in names
            }
    except (ValueError, TypeError, EOFError, OSError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is not a whole archive with a number for each field ({error}).") from None
    if unfit := [field_name(c) for c in channels if not above < values.get(c, np.nan) < np.inf]:
        raise UserError(
            f"{path} has no usable value for {listing(unfit)}. Use the statistics of the model's training."
        )
    return values


def read_coordinates(folder: Path) -> tuple[np.ndarray, np.ndarray] | None:
    """Latitudes and longitudes, if the folder has both."""
    if not all((folder / name).is_file() for name in COORDINATES):
        return None
    try:
        lat, lon = (np.load(folder / name, allow_pickle=False).astype(float).ravel() for name in COORDINATES)
    except (ValueError, EOFError) as error:
        raise UserError(f"lat.npy or lon.npy in {folder} is damaged ({error}). Fetch it again.") from None
    return lat, lon


def find_state(folder: Path) -> Path | None:
    """Any one of the authors' files of a state."""
    return next(
        (file for split in ("", "test", "val", "train") for file in (folder / split).glob("*.h5")), None
    )
