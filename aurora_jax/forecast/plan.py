"""Everything about a forecast that is settled, and checked, before any work."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from aurora_jax.errors import UserError
from aurora_jax.forecast import batching, noise, rollout, stepping
from aurora_jax.forecast.contents import Contents, saved_channels, saved_leads
from aurora_jax.forecast.journal import checksum
from aurora_jax.forecast.layout import Layout
from aurora_jax.forecast.options import Options
from aurora_jax.forecast.places import find_place
from aurora_jax.forecast.starts import Starts
from aurora_jax.forecast.summaries import Summary, find_products
from aurora_jax.swift import Swift
from aurora_jax.times import HOUR, DurationLike, format_duration, format_hours


class Run(NamedTuple):
    """One member from one start, by their places in the output."""

    start: int
    member: int


class Plan:
    def __init__(self, starts: Starts, lead: DurationLike, options: Options) -> None:
        model, members = starts.model, starts.members
        if not isinstance(options.seed, int | np.integer):
            raise UserError(f"The seed must be a whole number, not {options.seed!r}.")
        leads = saved_leads(model, lead, options.every)
        model = model.for_steps(rollout.split_lead(model, leads[-1])[0] + 1)
        self.starts, self.model, self.options = starts, model, options
        self.place = find_place(model.grid, options)
        self.products = find_products(model, saved_channels(model, options), options, len(members))
        self.summary = None
        if self.products[0].kind != "members":
            self.summary = Summary(
                self.products, len(members), len(leads), self.place.shape, model.may_be_absent
            )
        numbered = starts.is_ensemble and not self.summary
        self.layout = Layout(self.products, starts.times, members if numbered else None, leads, self.place)

        self.storms = None
        if options.best_track is not None:
            from aurora_jax.verify.cyclones.tracking import StormTracks  # It brings SciPy.

            self.storms = StormTracks(Path(options.best_track), model.grid, model.outputs)
            self.storms.check(starts.times)
        elif options.tracks is not None:
            raise UserError("--tracks needs --best-track, the IBTrACS file that says where the storms start.")

        channels = list(dict.fromkeys(product.channel for product in self.products))
        self.contents = Contents(model, leads, channels, self.storms.channels if self.storms else ())
        self._interval = np.gcd.reduce(np.array([*self.contents.wanted, model.timestep]).astype(int))
        self._check_leads()
        self._draws = None if options.noise is None else self._read_draws(options.noise)

        self.run_count = len(starts.times) * len(members)
        # Statistics are gathered for one start at a time, so then a batch keeps to one start.
        self._group = len(members) if self.summary else self.run_count
        self.batch_size = batching.batch_size(model, self._group, options.batch)

    def _check_leads(self) -> None:
        """At a lead that it never saw, a model gives plausible weather of some other time."""
        model, known, step = self.model, self.starts.learnt_leads, self.model.timestep
        fix = f"Use a multiple of {format_duration(step)} for --every"
        needed = {lead % step or step for lead in self.contents.wanted}
        if isinstance(model, Swift) and needed != {step}:
            shorter = ", or a shorter --step" * (min(model.config.step_hours) < model.config.timestep_hours)
            raise UserError(f"Swift predicts nothing within a step. {fix}{shorter}.")
        if known is None:
            return
        needed |= {step} if self.contents.leads[-1] > step else set()
        hours = sorted(lead / HOUR for lead in needed)
        if unseen := [lead for lead in hours if not np.isclose(lead, known).any()]:
            advice = f"{fix}, and no totals" if step / HOUR in known else "Keep to those"
            raise UserError(
                f"This model was trained for leads of {format_hours(known)}, and this forecast needs "
                f"{unseen[0]:g} h. {advice}, or train it on such --leads."
            )

    @property
    def sampler(self) -> dict[str, Any]:
        """How Swift is sampled, under the options' names."""
        if not isinstance(self.model, Swift):
            return {}
        config = self.model.config
        return {
            "step": config.timestep_hours,
            "sampler_steps": config.sampler_steps,
            "guidance": config.guidance,
        }

    @property
    def inputs(self) -> list[object]:
        """All that may name a file which the forecast reads."""
        options = self.options
        points = options.points if isinstance(options.points, list | tuple) else [options.points]
        return [*self.starts.source.files, *points, options.noise, options.best_track]

    def runs(self, first: int, count: int) -> list[Run]:
        return [Run(*divmod(number, len(self.starts.members))) for number in range(first, first + count)]

    def batches(self, first: int) -> list[range]:
        """The numbers of the runs from `first` on, in groups that the devices take at once."""
        group = self._group
        return [
            range(number, min(number + self.batch_size, end))
            for end in range(group, self.run_count + 1, group)
            for number in range(max(first, end - group), end, self.batch_size)
        ]

    def times(self, runs: Sequence[Run]) -> np.ndarray:
        return self.starts.times[[run.start for run in runs]]

    def noise(self, runs: Sequence[Run]) -> stepping.Noise:
        shape, draws = self.model.noise_shape, self._draws
        if shape is None:
            return None
        members = [run.member for run in runs]
        if draws is None:
            numbers = np.array(self.starts.members)[members]
            return noise.member_keys(self.options.seed, self.times(runs), numbers)

        def given(lead: np.timedelta64) -> np.ndarray:
            first = lead.astype(int) // self._interval - 1
            window = draws[first : first + self._substeps, members]
            return noise.fifo(window, self._substeps).reshape(len(runs), *shape)

        return given

    @property
    def _substeps(self) -> int:
        return int(self.model.timestep.astype(int) // self._interval)

    def _read_draws(self, given: str | os.PathLike[str] | np.ndarray) -> np.ndarray:
        shape, members = self.model.noise_shape, len(self.starts.members)
        if shape is None:
            raise UserError("This model is deterministic, so it takes no --noise.")
        try:
            if isinstance(given, str | os.PathLike):
                given = np.lib.format.open_memmap(given, "r")
            draws = np.asarray(given)
        except ValueError as error:
            raise UserError(f"The noise is not an array as numpy.save writes it ({error}).") from None
        count = int(self.contents.leads[-1].astype(int) // self._interval) + self._substeps - 1
        needed: tuple[int, ...] = (count, members, math.prod(shape[:-1]), shape[-1])
        if (
            draws.dtype.kind != "f"
            or draws.shape[1:] not in (needed[1:], (members, *shape))
            or len(draws) < count
        ):
            axes = "(draw, member, token, feature)"
            if isinstance(self.model, Swift):
                needed, axes = (count, members, *shape), "(step, member, draw, channel, latitude, longitude)"
            raise UserError(
                f"The noise must be floats of shape {needed}, which is {axes}, not {draws.dtype} of shape "
                f"{draws.shape}."
            )
        return draws[:count]

    def settings(self) -> dict[str, Any]:
        """All that the saved values depend on, but for the model and the input's own values."""
        place = repr([np.asarray(coordinate[1]).tolist() for coordinate in self.place.coordinates.values()])
        return {
            "starts": checksum(self.starts.times.astype(np.int64)),
            "members": checksum(self.starts.members),
            "leads": [str(self.contents.leads[0]), len(self.contents.leads)],
            "seed": int(self.options.seed),
            "noise": None if self._draws is None else checksum(self._draws),
            "variables": [[product.name, product.level] for product in self.products],
            "region or points": checksum(place),
            "precision": self.model.compute.precision,
            "--raw": self.options.raw,
            "storms": self.storms and checksum(list(self.storms.storms)),
            **{f"--{name.replace('_', '-')}": value for name, value in self.sampler.items()},
        }
