"""Statistics over members, gathered while the members come one after another."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from aurora_jax import variables
from aurora_jax.channels import Channel
from aurora_jax.data.values import conversion
from aurora_jax.errors import UserError
from aurora_jax.forecast.contents import select
from aurora_jax.forecast.interface import Model
from aurora_jax.forecast.options import Options, items
from aurora_jax.forecast.stores import Store

_QUANTILES = {"min": 0, "median": 50, "max": 100}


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
    Quantiles alone need all of the start's members.
    """

    def __init__(self, products: Sequence[Product], members: int, leads: int, shape: tuple[int, ...]) -> None:
        self._members = members
        self._products: dict[Channel, list[Product]] = {}
        self._sums: dict[Product, int] = {}
        self._kept: dict[Channel, int] = {}
        for product in products:
            self._products.setdefault(product.channel, []).append(product)
            if product.kind == "quantile":
                self._kept.setdefault(product.channel, len(self._kept))
            elif product.kind != "members":
                if product.kind == "spread":
                    self._sums.setdefault(Product(product.channel, "mean"), len(self._sums))
                self._sums.setdefault(product, len(self._sums))
        sums = (leads, len(self._sums), *shape)
        shapes = {"sums-0": sums, "sums-1": sums, "members": (leads, len(self._kept), members, *shape)}
        self.shapes = {name: shape for name, shape in shapes.items() if all(shape)}
        """Of the arrays that it needs."""

    def add(
        self, store: Store, turn: int, before: int, lead: int, channel: Channel, fields: np.ndarray
    ) -> Iterator[tuple[Product, np.ndarray]]:
        """Take `fields`, [member, ...], after `before` others. With the last member come the statistics."""
        count = before + len(fields)
        sums = {
            product: store.read(f"sums-{1 - turn % 2}", (lead, row)) if before else np.zeros_like(fields[0])
            for product in dict.fromkeys([Product(channel, "mean"), *self._products[channel]])
            if (row := self._sums.get(product)) is not None
        }
        for seen, field in enumerate(fields, before + 1):
            sums = _updated(sums, field, seen, channel)
        if count < self._members:
            for product, values in sums.items():
                store.write(f"sums-{turn % 2}", (lead, self._sums[product]), values)
            if channel in self._kept:
                store.write("members", (lead, self._kept[channel], slice(before, count)), fields)
            return
        if channel in self._kept:
            earlier = store.read("members", (lead, self._kept[channel], slice(before)))
            fields = np.concatenate([earlier, fields])
            fields.sort(0)
        for product in self._products[channel]:
            if product.kind == "quantile":
                rank, share = divmod(product.value / 100 * (count - 1), 1)
                low, high = fields[int(rank)], fields[min(int(rank) + 1, count - 1)]
                yield product, low + np.float32(share) * (high - low)
            elif product.kind == "spread":
                yield product, np.sqrt(sums[product] / np.float32(count - 1))
            else:
                yield product, sums[product] / np.float32(1 if product.kind == "mean" else count)


def _updated(
    sums: dict[Product, np.ndarray], field: np.ndarray, seen: int, channel: Channel
) -> dict[Product, np.ndarray]:
    """Welford's update of the mean and the squared deviations, and counts for the thresholds."""
    deviation = field - sums.get(Product(channel, "mean"), 0)

    def change(product: Product) -> np.ndarray:
        if product.kind == "mean":
            return deviation / np.float32(seen)
        if product.kind == "spread":
            return deviation**2 * np.float32(1 - 1 / seen)
        beyond = field > product.value if product.kind == "above" else field < product.value
        return np.where(np.isnan(field), field, beyond)

    return {product: values + change(product) for product, values in sums.items()}
