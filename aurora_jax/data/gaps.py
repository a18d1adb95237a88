"""Saying in one message everything that the sources lack."""

import textwrap
from collections.abc import Sequence

import numpy as np

from aurora_jax.channels import Channel
from aurora_jax.data.reader import Reader
from aurora_jax.data.store import Request
from aurora_jax.times import describe_times
from aurora_jax.variables import describe_channels, find


def describe_gaps(reader: Reader, missing: Sequence[Request], strangers: Sequence[int]) -> list[str]:
    """The lines of the message, or none if nothing is missing. `strangers` are members that do not exist."""
    if not missing and not strangers:
        return []
    absent, statics = [], []
    gaps: dict[Channel, set[tuple[int, int]]] = {}
    for channel, time, _, member in missing:
        if time is None:
            statics.append(channel)
        elif reader.holdings(channel):
            gaps.setdefault(channel, set()).add((time, member))
        else:
            absent.append(channel)
    alike: dict[frozenset[tuple[int, int]], list[Channel]] = {}
    for channel, pairs in gaps.items():
        alike.setdefault(frozenset(pairs), []).append(channel)

    problems = [describe_channels(absent)] if absent else []
    problems += [_gap(reader, channels, pairs) for pairs, channels in alike.items()]
    problems += [f"the static fields {describe_channels(statics)}"] if statics else []
    if strangers:
        problems.append(f"members {describe_members(strangers)} (it has {describe_members(reader.members)})")
    names = {channel.name for channel in absent}
    hints = [hint for store in reader.stores for hint in store.hints(missing)]
    if related := [channel for channel in reader.holders if channel.name in names]:
        hints.append(f"Of those variables it has only {describe_channels(related)}.")
    if names & {"10u_wave", "10v_wave"}:
        hints.append("10u_wave and 10v_wave are made from the wave model's wind and dwi, so add those.")
    strange = [channel for channel in reader.holders if not find(channel.name)]
    if strange and (absent or statics) and not any(store.remote for store in reader.stores):
        unknown = textwrap.shorten(describe_channels(Channel(channel.name) for channel in strange), 200)
        hints.append(f"It has {unknown}, which Aurora does not know. Rename any that is one of those.")
    return [
        f"Missing from {reader.name}:",
        *(f"  {problem}" for problem in problems),
        *list(dict.fromkeys(hints))[:5],
        "Add a source that has them, or choose other times. `aurora-jax inspect` lists what is there.",
    ]


def _gap(reader: Reader, channels: list[Channel], pairs: frozenset[tuple[int, int]]) -> str:
    times, members = (sorted(set(column)) for column in zip(*pairs, strict=True))
    text = f"{describe_channels(channels)} for {describe_times(np.array(times, 'datetime64[s]'))}"
    holdings = reader.holdings(channels[0])
    if reader.is_ensemble(channels[0]):
        if members == [0] and not any(0 in holding.members for holding in holdings):
            return f"{text} without a member: choose among {describe_members(reader.members)}"
        text += f", member{'s' * (len(members) > 1)} {describe_members(members)}"
    held = reader.times(channels, every=True)
    if held is not None and all(holding.complete for holding in holdings):
        text += f" (it has {describe_times(held)})"
    return text


def describe_members(members: Sequence[int]) -> str:
    """`0-50`, or `1, 5, 7`."""
    if len(members) > 2 and list(members) == list(range(members[0], members[-1] + 1)):
        return f"{members[0]}-{members[-1]}"
    return ", ".join(map(str, members))
