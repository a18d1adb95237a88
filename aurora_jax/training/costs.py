"""Counting a program's arithmetic and communication. XLA's own analysis counts a loop's body only once."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend import core

_COLLECTIVE = re.compile(
    r" = (?P<shapes>.*?) (?P<kind>all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)"
    r"(?P<start>-start)?\("
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_CALLS = re.compile(r"(?:body|calls|to_apply|\w+_computations?)=(\{[^}]*\}|[^\s,]+)")


class Collective(NamedTuple):
    kind: str
    shapes: tuple[tuple[int, ...], ...]
    """Of its results on one device."""
    result_bytes: int
    group: int
    trips: int

    @property
    def sent_bytes(self) -> float:
        """By each device over all trips, if the group is a ring."""
        others = (self.group - 1) / self.group
        shares = {"all-reduce": 2 * others, "reduce-scatter": self.group - 1, "collective-permute": 1}
        return self.trips * self.result_bytes * shares.get(self.kind, others)


def product_flops(jaxpr: Any, devices: int) -> float:
    """Each device's floating-point operations in matrix products, recomputed ones included.

    Products outside `shard_map` are taken to be spread evenly over the `devices`.
    """
    total = 0.0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * depth * math.prod(equation.outvars[0].aval.shape) / devices
        for inner in core.jaxprs_in_params(equation.params):
            trips = equation.params["length"] if name == "scan" else 1
            total += trips * product_flops(inner, 1 if name == "shard_map" else devices)
    return total


def collectives(hlo: str, devices: int) -> list[Collective]:
    """Every collective of a compiled program, given as text, with the number of times that it runs."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%?([\w.-]+) \(.*\{\n((?: .*\n)*)\}", hlo, re.MULTILINE))
    entry = re.findall(r"^ENTRY %?([\w.-]+)", hlo, re.MULTILINE)[0]

    def visit(name: str, trips: int) -> Iterator[Collective]:
        for line in bodies[name].splitlines():
            if found := _COLLECTIVE.search(line):
                arrays = _ARRAY.findall(re.sub(r"\b[su]32\[\]", "", found["shapes"]))
                if found["start"] and found["kind"] != "all-reduce":  # These list their operands first.
                    arrays = arrays[len(arrays) // 2 :]
                shapes = tuple(tuple(int(n) for n in sizes.split(",") if n) for _, sizes in arrays)
                bits = sum(
                    int(array[0] or 8) * math.prod(shape) for array, shape in zip(arrays, shapes, strict=True)
                )
                yield Collective(found["kind"], shapes, bits // 8, _group(line, devices), trips)
            elif "-done(" not in line and "-update(" not in line:
                loop = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                for callee in re.findall(r"[\w.-]+", " ".join(_CALLS.findall(line))):
                    yield from visit(callee, trips * int(loop[1] if loop else 1))

    return list(visit(entry, 1))


def sent_by_kind(found: list[Collective]) -> Counter[str]:
    sent: Any = Counter()
    for each in found:
        sent[each.kind] += round(each.sent_bytes)
    return sent


def _group(line: str, devices: int) -> int:
    """XLA spells groups as lists of devices, as [groups,size], or as axes of a mesh."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", line):
        return listed[1].count(",") + 1
    if table := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(table[1])
    if named := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", line):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
        return math.prod(
            int(part or sizes[axis]) for axis, part in re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", named[2])
        )
    return devices
