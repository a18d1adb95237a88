"""Time aurora-jax and microsoft-aurora side by side, on whatever device is there. Needs the `torch` extra.

python -m benchmarks.speed                                       # on a GPU: full size at 0.25°
python -m benchmarks.speed forecast --size small --grid 73x144   # what two cores can do
"""

import argparse
import multiprocessing
import os
import pkgutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.workloads import OTHER_VARIANTS, SIZES, Figure, Workload

# Each case has a process to itself, so that its peak memory and its compiling are its own.
PARTS: dict[str, list[tuple[str, dict[str, Any]]]] = {
    "forecast": [
        ("ours:forecast", {"ensemble": True}),
        ("peer:forecast", {"ensemble": True, "tuned": False}),
        ("peer:forecast", {"ensemble": True, "tuned": True}),
        ("ours:forecast", {"ensemble": False}),
        ("peer:forecast", {"ensemble": False, "tuned": False}),
        ("ours:forecast", {"ensemble": True, "cached": True}),
    ],
    "variants": [
        (case, {"name": name, **options})
        for name in OTHER_VARIANTS
        for case, options in [
            ("ours:variant", {}),
            ("peer:variant", {"tuned": False}),
            ("peer:variant", {"tuned": True}),
        ]
    ],
    "training": [("ours:training", {}), ("peer:training", {})],
    "accuracy": [("accuracy:accuracy", {})],
    "command": [("command:command", {})],
}
CONTENDERS = ("peer as shipped", "peer tuned", "ours")


def run_case(name: str, workload: Workload, options: dict[str, Any]) -> list[Figure]:
    return pkgutil.resolve_name(f"benchmarks.{name}")(workload, **options)


def device_name() -> str:
    import jax

    return f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, jax {jax.__version__}"


def in_own_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def table(figures: list[Figure]) -> str:
    lines = [["Work", *CONTENDERS, "best peer / ours"], ["---"] * 5]
    for work in dict.fromkeys(figure.work for figure in figures):
        row = {figure.contender: figure for figure in figures if figure.work == work}
        cells = [
            f"{row[name].value:.3g} {row[name].unit}".strip() if name in row else "" for name in CONTENDERS
        ]
        peers = [figure.value for name, figure in row.items() if name != "ours"]
        lines.append(
            [work, *cells, f"{min(peers) / row['ours'].value:.2f}" if peers and "ours" in row else ""]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument("--grid", default="721x1440", help="rows x columns")
    parser.add_argument("--repeats", type=int, default=9, help="timed steps, of which the median is taken")
    parser.add_argument("--no-peer", action="store_true", help="time only ours")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")
    rows, columns = map(int, arguments.grid.split("x"))
    workload, figures = Workload(arguments.size, (rows, columns), arguments.repeats), []

    with tempfile.TemporaryDirectory() as cache:
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        os.environ |= {"AURORA_JAX_CACHE": cache, "TORCHINDUCTOR_CACHE_DIR": cache, "TZ": "UTC"}
        print(f"{arguments.size} size, {arguments.grid}, {in_own_process(device_name)}", flush=True)
        for part in arguments.parts or PARTS:
            for name, options in PARTS[part]:
                if arguments.no_peer and name.startswith("peer"):
                    continue
                # Where JAX shares the card with PyTorch or a command, it must not take most of it at once.
                os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = str(name.startswith("ours")).lower()
                for figure in in_own_process(run_case, name, workload, options):
                    print(
                        f"  {figure.contender}: {figure.work}: {figure.value:.4g} {figure.unit}", flush=True
                    )
                    figures.append(figure)
    print(f"\n{table(figures)}")


if __name__ == "__main__":
    main()
