"""What the speed benchmark's figures are held to, and the table that shows it."""

from collections.abc import Iterable, Sequence

from aurora_jax.model.variants import GRID_SHAPES
from benchmarks import workloads
from benchmarks.workloads import OURS, SHIPPED, TUNED, Figure, Workload

CARDS = ("H100", "H200")

ON_HOPPER = {
    workloads.ENS_STEP: 0.22,
    workloads.DETERMINISTIC_STEP: 0.19,
    workloads.HOURLY: 1.25,
    workloads.FORECAST_MEMORY: 9,
    workloads.TRAINING_STEP: 2.2,
    workloads.TRAINING_MEMORY: 38,
    workloads.COLD: 45,
    workloads.CACHED: 5,
    workloads.COMMAND_OVERHEAD: 1.2,
    "10-day member, first run: peak memory": 9,
    "highres peak memory": 24,
}
"""The most that ours may take at full size and 0.25° on one of `CARDS`, in each figure's own unit."""

VARIANT_SPEED_UP = 2
"""Over upstream as shipped, under the same conditions."""

EVERYWHERE = {workloads.ERROR_RATIO: 1.5, workloads.COMPILED_AGAIN: 0}
"""For figures whose work ends with these words."""


def limits(figures: Sequence[Figure], workload: Workload, device: str) -> dict[str, float]:
    """The limit of each work that has one under these conditions."""
    found: dict[str, float] = {
        figure.work: most
        for figure in figures
        for ending, most in EVERYWHERE.items()
        if figure.work.endswith(ending)
    }
    if (workload.size, workload.shape) != ("full", GRID_SHAPES["v1.5"]) or not any(
        c in device for c in CARDS
    ):
        return found
    steps = {f"{name} step" for name in workloads.OTHER_VARIANTS}
    shipped = [figure for figure in figures if figure.contender == SHIPPED and figure.work in steps]
    return found | ON_HOPPER | {figure.work: figure.value / VARIANT_SPEED_UP for figure in shipped}


def missed(figures: Iterable[Figure], most: dict[str, float]) -> list[str]:
    """NaN is a miss too."""
    ours = (figure for figure in figures if figure.contender == OURS and figure.work in most)
    return [figure.work for figure in ours if not figure.value <= most[figure.work]]


def table(figures: Sequence[Figure], most: dict[str, float]) -> str:
    contenders, misses = (SHIPPED, TUNED, OURS), missed(figures, most)
    lines = [["Work", *contenders, "ours, at most", "best peer / ours"], ["---"] * 6]
    for work in dict.fromkeys(figure.work for figure in figures):
        row = {figure.contender: figure for figure in figures if figure.work == work}
        cells = [
            f"{row[name].value:.3g} {row[name].unit}".strip() if name in row else "" for name in contenders
        ]
        limit = ratio = ""
        if OURS in row and work in most:
            limit = f"{most[work]:.3g}, {'MISSED' if work in misses else 'met'}"
        if OURS in row and len(row) > 1:
            best = min(figure.value for name, figure in row.items() if name != OURS)
            ratio = f"{best / row[OURS].value:.2f}"
        lines.append([work, *cells, limit, ratio])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
