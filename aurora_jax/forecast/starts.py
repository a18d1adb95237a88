"""Where forecasts start: fitting a model to its input, and saying all that is wrong in one message."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from aurora_jax.channels import published_statistics
from aurora_jax.checkpoints.folder import ModelDescription
from aurora_jax.data import Source, open_sources
from aurora_jax.data.opening import Sources
from aurora_jax.data.points import unwrapped
from aurora_jax.errors import UserError
from aurora_jax.forecast.configuring import configure
from aurora_jax.forecast.options import Options, items
from aurora_jax.grid import TOLERANCE, Grid
from aurora_jax.model import Aurora, Compute
from aurora_jax.swift import Swift
from aurora_jax.times import TimeLike, parse_times

MAX_MEMBERS = 100_000


@dataclasses.dataclass(frozen=True, eq=False)
class Starts:
    """A model on the grid that it will run on, and the input that is known to hold all it needs."""

    model: Aurora | Swift
    source: Source
    times: np.ndarray
    members: tuple[int, ...]
    own_static: Mapping[str, np.ndarray]
    """The static fields that come from the model's folder."""
    learnt_leads: Sequence[float] | None

    @property
    def perturbed(self) -> bool:
        """Whether each member has a start of its own."""
        return _are_own(self.members, self.source)

    @property
    def is_ensemble(self) -> bool:
        return self.perturbed or self.model.noise_shape is not None

    @property
    def lacking_static(self) -> list[str]:
        return [name for name in self.model.config.static_vars if name not in self.own_static]

    def read(self, time: np.datetime64, member: int) -> np.ndarray:
        """[time, input channel, latitude, longitude], in physical units."""
        model = self.model
        return self.source.read(
            model.inputs, time + model.history, member if self.perturbed else None, grid=model.grid
        )

    def read_static(self) -> dict[str, np.ndarray]:
        names = self.lacking_static
        fields = self.source.read_static(names, grid=self.model.grid) if names else ()
        return {**self.own_static, **dict(zip(names, fields, strict=True))}

    def origins(self) -> dict[str, list[str]]:
        """Where each field came from. It is complete only once the starts have been read."""
        found = {name: {"the model's folder": None} for name in self.own_static}
        times = self.times[:, None] + self.model.history
        for member in self.members if self.perturbed else [None]:
            origins = self.source.origins(self.model.inputs, times, member, statics=self.lacking_static)
            for key, names in origins.items():
                found.setdefault(key, {}).update(dict.fromkeys(names))
        return {key: list(names) for key, names in found.items()}


def open_input(
    stored: ModelDescription, sources: Sources, regrid: str | None = None, progress: bool = False
) -> Source:
    """A saved `Batch` has its times a step of the Aurora apart. Swift reads only the latest."""
    step = f"{stored.config.timestep_hours}h" if stored.architecture == "aurora" else None
    return open_sources(sources, regrid=regrid, progress=progress, step=step)


def find_starts(
    stored: ModelDescription,
    compute: Compute,
    source: Source,
    init: TimeLike | Iterable[TimeLike],
    options: Options,
) -> Starts:
    """Raise one `UserError` with everything that the input lacks, before any field is read."""
    config, problems = configure(stored, source, options)
    model = config.model(stored.grid, {**published_statistics(), **stored.statistics}, compute)
    if isinstance(init, str) and init.strip().lower() == "latest":
        init = source.latest(model.inputs, model.history, fall_back=True)
    times = np.sort(parse_times(init))
    members = _members(options, source, model.noise_shape is not None)
    needs = model.inputs, times[:, None] + model.history, members if _are_own(members, source) else None
    if source.remote:
        source.check(*needs)  # A service knows its grid only once it has found some data.

    fits = bool(source.regrid) or is_cropped_to(source.grid, model.grid)
    if not fits and options.any_grid:
        if unwrapped(source.grid)[0][0]:
            raise UserError(
                "The input's region crosses 0°. Aurora takes longitudes that rise within 0° to 360°, so "
                "it would join the region's two outer edges. Give global input, and save a --region."
            )
        model, fits = dataclasses.replace(model, grid=source.grid), True
    elif not fits and (method := stored.origin.get("regrid")) and _is_finer(source.grid, model.grid):
        source, fits = open_sources(source, regrid=method), True
    elif not fits:
        other = ", or --any-grid to run on the input's" if isinstance(model, Aurora) else ""
        problems.append(
            f"The input is on {source.grid}, but the model was trained on {stored.grid}. Pass --regrid "
            f"conservative to bring the input to the model's grid{other}."
        )
    starts = Starts(model, source, times, members, _own_static(stored, model.grid, source), stored.leads)
    try:
        source.check(*needs, statics=starts.lacking_static, grid=model.grid if fits else None)
    except UserError as error:
        problems.insert(0, str(error))
    if problems:
        raise UserError("\n".join(problems))
    return starts


def is_cropped_to(grid: Grid, cropped: Grid) -> bool:
    """Whether a grid is the cropped one, with or without a further row in the south."""
    rows = len(cropped.latitudes)
    return grid.shape[0] <= rows + 1 and Grid(grid.latitudes[:rows], grid.longitudes).matches(cropped)


def _is_finer(grid: Grid, other: Grid) -> bool:
    """A model whose training data was regridded from a finer grid takes finer input the same way, unasked."""
    return all(np.greater_equal(grid.shape, other.shape))


def _own_static(stored: ModelDescription, grid: Grid, source: Source) -> dict[str, np.ndarray]:
    """The folder's static fields on `grid`.

    Where that has other points, the input's own fields are better. Failing those the nearest point is taken,
    which keeps masks and classes whole.
    """
    trained, fields = stored.grid, stored.static_fields
    north = np.abs(grid.lat[:, None] - trained.lat)
    east = np.abs((grid.lon[:, None] - trained.lon + 180) % 360 - 180)
    distance = max(north.min(1).max(), east.min(1).max())
    names = [name for name in stored.config.static_vars if name in fields]
    if distance > TOLERANCE:
        covered = distance <= np.abs(np.diff(trained.lat)).max()
        names = [name for name in names if covered and not _has_static(source, name, grid)]
    rows, columns = north.argmin(1), east.argmin(1)
    if np.array_equal(columns, np.arange(trained.shape[1])) and np.array_equal(rows, np.arange(len(rows))):
        return {name: fields[name][: len(rows)] for name in names}
    return {name: fields[name][np.ix_(rows, columns)] for name in names}


def _has_static(source: Source, name: str, grid: Grid) -> bool:
    try:
        source.check([], [], statics=[name], grid=grid)
    except UserError:
        return False
    return True


def _are_own(members: tuple[int, ...], source: Source) -> bool:
    """Whether these are the input's members. A lone member of an ensemble is a start for any."""
    return len(source.members) > 1 or source.members == members


def _members(options: Options, source: Source, stochastic: bool) -> tuple[int, ...]:
    if options.member_ids is not None:
        if options.members is not None:
            raise UserError("Give either --members or --member-ids, not both.")
        members = _member_ids(items(options.member_ids))
    else:
        count = 1 if options.members is None else options.members
        if not isinstance(count, int | np.integer) or not 1 <= count <= MAX_MEMBERS:
            raise UserError(f"--members must be a whole number from 1 to {MAX_MEMBERS:,}, not {count!r}.")
        if 1 < len(source.members) < count:
            raise UserError(
                f"{source.name} has starts for {len(source.members)} members, not {count}. Ask for fewer, or "
                "give one start that all members share."
            )
        members = source.members[:count] if count <= len(source.members) else tuple(range(count))
    if len(members) > 1 and not (stochastic or _are_own(members, source)):
        raise UserError(
            "This model is deterministic and the input has one start, so all members would be the same. "
            "Use an ensemble model such as v1.5-ens, or an input with a start for each member."
        )
    return members


def _member_ids(entries: Sequence[str]) -> tuple[int, ...]:
    members: set[int] = set()
    for entry in entries or [""]:
        match = re.fullmatch(r"(\d{1,9})(?:\s*-\s*(\d{1,9}))?", entry)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(span) <= MAX_MEMBERS:
            raise UserError(f"{entry!r} is not a member's number. Write --member-ids as in 5,7 or 0-9.")
        members.update(span)
    return tuple(sorted(members))
