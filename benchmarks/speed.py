"""Time aurora-jax and microsoft-aurora side by side, on whatever device is there. Needs the `torch` extra.

python -m benchmarks.speed                                       # on a GPU: full size at 0.25°
python -m benchmarks.speed forecast --size small --grid 73x144   # what two cores can do

It exits with 1 if a case fails or a target is missed.
"""

import argparse
import multiprocessing
import os
import pkgutil
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks import targets
from benchmarks.workloads import OTHER_VARIANTS, SIZES, Figure, Workload

Case = tuple[str, dict[str, Any]]
"""A function in this package, and its options."""

PARTS: dict[str, list[Case]] = {
    "forecast": [
        ("ours:product", {}),
        ("peer:product", {}),
        ("ours:forecast", {"ensemble": True}),
        ("peer:forecast", {"ensemble": True, "tuned": False}),
        ("peer:forecast", {"ensemble": True, "tuned": True}),
        ("ours:forecast", {"ensemble": False}),
        ("peer:forecast", {"ensemble": False, "tuned": False}),
        ("ours:forecast", {"ensemble": True, "cached": True}),
    ],
    "accuracy": [("accuracy:accuracy", {})],
    "training": [("ours:training", {}), ("peer:training", {})],
    "command": [("command:command", {})],
    **{
        name: [
            ("ours:variant", {"name": name}),
            ("peer:variant", {"name": name, "tuned": False}),
            ("peer:variant", {"name": name, "tuned": True}),
        ]
        for name in OTHER_VARIANTS
    },
}
GROUPS = {"variants": OTHER_VARIANTS}


def run_case(name: str, workload: Workload, options: dict[str, Any]) -> list[Figure]:
    return pkgutil.resolve_name(f"benchmarks.{name}")(workload, **options)


def device_name() -> str:
    import jax

    return f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, jax {jax.__version__}"


def in_own_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run_part(cases: Sequence[Case], workload: Workload) -> tuple[list[Figure], list[str]]:
    """The figures, and the cases that failed. Caches start empty, and each case has a new process."""
    figures, failed = [], []
    with tempfile.TemporaryDirectory() as cache:
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        os.environ |= {"AURORA_JAX_CACHE": cache, "TORCHINDUCTOR_CACHE_DIR": cache, "TZ": "UTC"}
        for name, options in cases:
            # Where JAX shares the card with PyTorch or a command, it must not take most of it at once.
            os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = str(name.startswith("ours")).lower()
            try:
                results = in_own_process(run_case, name, workload, options)
            except Exception:  # Such as running out of memory, which says nothing of the other cases.
                traceback.print_exc()
                failed.append(f"{name} {options}")
                continue
            for figure in results:
                print(f"  {figure.contender}: {figure.work}: {figure.value:.4g} {figure.unit}", flush=True)
            figures += results
    return figures, failed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = ", ".join([*PARTS, *GROUPS])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {names}; by default all")
    parser.add_argument("--size", choices=SIZES, default="full")
    parser.add_argument("--grid", default="721x1440", help="rows x columns")
    parser.add_argument("--repeats", type=int, default=9, help="timed steps, of which the median is taken")
    parser.add_argument("--no-peer", action="store_true", help="time only ours")
    arguments = parser.parse_args()
    parts = [part for name in arguments.parts or PARTS for part in GROUPS.get(name, [name])]
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")
    rows, columns = map(int, arguments.grid.split("x"))
    workload = Workload(arguments.size, (rows, columns), arguments.repeats)
    device = in_own_process(device_name)

    print(f"{arguments.size} size, {arguments.grid}, {device}", flush=True)
    figures, failed = [], []
    for part in parts:
        start = time.perf_counter()
        cases = [case for case in PARTS[part] if not (arguments.no_peer and case[0].startswith("peer"))]
        results, failures = run_part(cases, workload)
        figures += results
        failed += failures
        print(f"{part} took {time.perf_counter() - start:.0f} s", flush=True)
    most = targets.limits(figures, workload, device)
    print(f"\n{targets.table(figures, most)}")
    problems = [f"Failed: {case}" for case in failed] + [
        f"Missed: {w}" for w in targets.missed(figures, most)
    ]
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
