"""Statistics over members, gathered while the members come one after another."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.data import angles
from aurora_jax.data.values import conversion
from aurora_jax.errors import UserError
from aurora_jax.forecast.contents import select
from aurora_jax.forecast.interface import Model
from aurora_jax.forecast.options import Options, items
from aurora_jax.forecast.stores import Store

_QUANTILES = {"min": 0, "median": 50, "max": 100}
_Sum = tuple[str, float]
"""What is summed over members, and the threshold if it is a count of those beyond one."""
_COUNT, _MEAN, _SQUARES, _COSINE, _SINE = (
    (kind, 0.0) for kind in ("count", "mean", "squares", "cosine", "sine")
)


@dataclasses.dataclass(frozen=True)
class Product:
    """One saved field: a channel's members, or a statistic of them."""

    channel: Channel
    kind: Literal["members", "mean", "spread", "quantile", "above", "below"] = "members"
    value: float = 0
    """The quantile in percent, or the threshold."""

    @property
    def level(self) -> float | None:
        """Its place on the `level` axis. A threshold is for one level, which is in its name instead."""
        return None if self.kind in ("above", "below") else self.channel.level

    @property
    def name(self) -> str:
        """The mean keeps the variable's name, so that it can be scored and plotted like any forecast."""
        name = variables.lookup(self.channel).long_name
        if self.kind in ("above", "below"):
            level = "" if self.channel.level is None else f"_{self.channel.level:g}"
            return f"{name}{level}_{self.kind}_{self.value:.7g}"
        return name + {"spread": "_spread", "quantile": f"_q{self.value:g}"}.get(self.kind, "")

    @property
    def attributes(self) -> dict[str, str]:
        variable = variables.lookup(self.channel)
        own = variable.attributes
        if self.kind == "members":
            return own
        if self.kind == "mean":
            return own | {"cell_methods": f"{own.get('cell_methods', '')} realization: mean".strip()}
        if self.kind in ("above", "below"):
            meaning = f"share of members with {self.channel} {self.kind} {self.value:.7g} {variable.units}"
            return {"long_name": meaning.strip(), "units": "1"}
        what = "standard deviation" if self.kind == "spread" else f"{self.value:g}% quantile"
        kept: dict[str, str] = {key: own[key] for key in ("units", "accumulation_window") if key in own}
        return {"long_name": f"{what} over members of {own['long_name']}", **kept}


def find_products(model: Model, channels: Sequence[Channel], options: Options, members: int) -> list[Product]:
    statistics = list(dict.fromkeys(map(_statistic, items(options.statistics))))
    products = [Product(channel, *statistic) for statistic in statistics for channel in channels]
    if unordered := [p for p in products if p.kind == "quantile" and variables.lookup(p.channel).is_angle]:
        products = [product for product in products if product not in unordered]
        if not products:
            raise UserError("Directions have no quantiles. Ask for their mean or spread.")
    products += [_threshold(model, "above", text) for text in items(options.above)]
    products += [_threshold(model, "below", text) for text in items(options.below)]
    if not products:
        return [Product(channel) for channel in channels]
    if members < 2:
        raise UserError("Statistics over members need at least two of them. Pass --members.")
    if options.variables is not None and not statistics:
        raise UserError(
            "--above and --below save shares in place of members, so nothing of --variables would be saved. "
            "Add --statistics mean, or leave --variables out."
        )
    return list(dict.fromkeys(products))


def _statistic(text: str) -> tuple[Any, float]:
    word = text.lower()
    if word in ("mean", "spread", "std"):
        return word.replace("std", "spread"), 0
    if word in _QUANTILES:
        return "quantile", _QUANTILES[word]
    match = re.fullmatch(r"[qp](\d+(?:\.\d+)?)", word)
    if not match or float(match[1]) > 100:
        raise UserError(
            f"{text!r} is not a statistic. Choose from mean, spread, min, median, max, and quantiles in "
            "percent such as q10 or q99.5."
        )
    if 0 < float(match[1]) < 1 and word[0] == "q":
        raise UserError(
            f"{text!r} is ambiguous. Write q{100 * float(match[1]):g}, or p{match[1]} for {match[1]}%."
        )
    return "quantile", float(match[1])


def _threshold(model: Model, kind: Literal["above", "below"], text: str) -> Product:
    match = re.fullmatch(r"(.+?)\s*[=:]\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(.*)", text)
    if not match:
        raise UserError(f"{text!r} is not a threshold. Write --{kind} as in 2t=30C or tp_24h=20mm.")
    channel, *others = select(model, [match[1]])
    if others:
        raise UserError(f"The threshold {text!r} needs a level, as in {channel.key}={match[2]}.")
    if variables.lookup(channel).is_angle:
        raise UserError(
            f"{channel} is a direction, which is neither above nor below another. Ask for its mean."
        )
    try:
        factor, offset = conversion(channel, match[3]) or (1, 0)
    except UserError:
        raise UserError(
            f"{match[3]!r} is not a unit of {channel}. Leave it out for the saved units."
        ) from None
    value, (least, most) = float(match[2]) * factor + offset, variables.plausible_range(channel)
    variable = variables.lookup(channel)
    if variable.window_hours and variable.units == "m" and not match[3]:
        most = 0.4  # More rain than this is meant in millimetres.
    if not least <= value <= most:
        raise UserError(
            f"{value:g} {variable.units} is not a likely {channel}. "
            "State the unit, as in 2t=30C or tp_24h=20mm."
        )
    return Product(channel, kind, value)


class Summary:
    """Keeps running sums for one start in a store, so that neither memory nor they grow with the members.

    Each batch reads one copy of the sums and writes the other, so one that was cut short can be run again.
    Quantiles alone need all of the start's members. In the channels of `may_be_absent`, a member with no
    value in a cell is left out there, and counts as neither above nor below a threshold.
    """

    def __init__(
        self,
        products: Sequence[Product],
        members: int,
        leads: int,
        shape: tuple[int, ...],
        may_be_absent: Collection[Channel] = (),
    ) -> None:
        self._members, self._may_be_absent = members, may_be_absent
        self._products: dict[Channel, list[Product]] = {}
        self._rows: dict[Channel, dict[_Sum, int]] = {}
        self._kept: dict[Channel, int] = {}
        count = 0
        for product in products:
            self._products.setdefault(product.channel, []).append(product)
            rows = self._rows.setdefault(product.channel, {})
            if product.kind == "quantile":
                self._kept.setdefault(product.channel, len(self._kept))
            for needed in self._sums_for(product):
                if needed not in rows:
                    rows[needed], count = count, count + 1
        sums = (leads, count, *shape)
        shapes = {"sums-0": sums, "sums-1": sums, "members": (leads, len(self._kept), members, *shape)}
        self.shapes = {name: shape for name, shape in shapes.items() if all(shape)}
        """Of the arrays that it needs."""

    def _sums_for(self, product: Product) -> list[_Sum]:
        sums = [_COUNT] if product.channel in self._may_be_absent else []
        if product.kind in ("above", "below"):
            return [*sums, (product.kind, product.value)]
        if variables.lookup(product.channel).is_angle:
            return [*sums, _COSINE, _SINE]
        return sums + {"mean": [_MEAN], "spread": [_MEAN, _SQUARES]}.get(product.kind, [])

    def add(
        self, store: Store, turn: int, before: int, lead: int, channel: Channel, fields: np.ndarray
    ) -> Iterator[tuple[Product, np.ndarray]]:
        """Take `fields`, [member, ...], after `before` others. With the last member come the statistics."""
        count, rows = before + len(fields), self._rows[channel]
        sums = {
            name: store.read(f"sums-{1 - turn % 2}", (lead, row)) if before else np.zeros_like(fields[0])
            for name, row in rows.items()
        }
        for seen, field in enumerate(fields, before + 1):
            sums = _updated(sums, field, seen)
        if count < self._members:
            for name, values in sums.items():
                store.write(f"sums-{turn % 2}", (lead, rows[name]), values)
            if channel in self._kept:
                store.write("members", (lead, self._kept[channel], slice(before, count)), fields)
            return
        if channel in self._kept:
            earlier = store.read("members", (lead, self._kept[channel], slice(before)))
            fields = np.concatenate([earlier, fields])
            fields.sort(0)  # NaN goes last.
        for product in self._products[channel]:
            with np.errstate(invalid="ignore", divide="ignore"):
                values = _finished(product, sums, fields, count)
            yield product, np.where(sums[_COUNT], values, np.nan) if _COUNT in sums else values


def _updated(sums: dict[_Sum, np.ndarray], field: np.ndarray, seen: int) -> dict[_Sum, np.ndarray]:
    """Welford's update of the mean and the squared deviations, and plain sums for the rest."""
    deviation = field - sums[_MEAN] if _MEAN in sums else field
    count = sums[_COUNT] + 1 if _COUNT in sums else seen

    def change(kind: str, value: float) -> np.ndarray:
        match kind:
            case "count":
                return np.ones_like(field)
            case "mean":
                return deviation / np.float32(count)
            case "squares":
                return deviation**2 * np.float32(1 - 1 / count)
            case "cosine" | "sine":
                return (np.cos if kind == "cosine" else np.sin)(np.deg2rad(field))
        return np.where(np.isnan(field), field, field > value if kind == "above" else field < value)

    if _COUNT in sums:
        return {name: values + np.where(np.isnan(field), 0, change(*name)) for name, values in sums.items()}
    return {name: values + change(*name) for name, values in sums.items()}


def _finished(
    product: Product, sums: dict[_Sum, np.ndarray], ordered: np.ndarray, members: int
) -> np.ndarray:
    count = sums.get(_COUNT, np.float32(members))
    if product.kind in ("above", "below"):
        return sums[product.kind, product.value] / np.float32(members)
    if product.kind == "quantile":
        last = np.maximum(np.asarray(count, int) - 1, 0)
        rank, share = divmod(product.value / 100 * last, 1)
        low, high = (
            np.take_along_axis(ordered, row[None], 0)[0] if row.ndim else ordered[row]
            for row in (rank.astype(int), np.minimum(rank.astype(int) + 1, last))
        )
        return low + np.float32(share) * (high - low)
    if _SINE in sums:
        resultant = (sums[_COSINE] + 1j * sums[_SINE]) / count
        if product.kind == "mean":
            return angles.direction(resultant)
        return np.rad2deg(np.sqrt(2 * np.abs(np.log(np.minimum(np.abs(resultant), 1)))))
    return sums[_MEAN] if product.kind == "mean" else np.sqrt(sums[_SQUARES] / (count - 1))
