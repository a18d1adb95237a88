"""The speed benchmark's verdicts. Nothing here is timed."""

import math
import os
from unittest import mock

import pytest

from benchmarks import speed, targets, workloads
from benchmarks.workloads import OURS, SHIPPED, TUNED, Figure, Workload

FULL, H100 = Workload("full", (721, 1440), 9), "NVIDIA H100 80GB HBM3, 16 cores"
NOT_A_NUMBER = f"ordinary weights, step 8: {workloads.ERROR_RATIO}"
FIGURES = [
    Figure(workloads.ENS_STEP, SHIPPED, 0.8, "s"),
    Figure(workloads.ENS_STEP, TUNED, 0.45, "s"),
    Figure(workloads.ENS_STEP, OURS, 0.225, "s"),
    Figure(workloads.FORECAST_MEMORY, OURS, 9, "GiB"),
    Figure("wave step", SHIPPED, 1, "s"),
    Figure("wave step", OURS, 0.51, "s"),
    Figure(NOT_A_NUMBER, OURS, math.nan, ""),
]


@pytest.mark.parametrize(
    ("workload", "device", "missed"),
    [
        (FULL, H100, [workloads.ENS_STEP, "wave step", NOT_A_NUMBER]),
        (FULL, "cpu, 2 cores", [NOT_A_NUMBER]),
        (Workload("full", (73, 144), 9), H100, [NOT_A_NUMBER]),
    ],
)
def test_speed_is_judged_where_it_has_targets_and_accuracy_everywhere(workload, device, missed):
    assert targets.missed(FIGURES, targets.limits(FIGURES, workload, device)) == missed


def test_the_table_has_ours_beside_the_peers_with_its_limit():
    rows = targets.table(FIGURES, targets.limits(FIGURES, FULL, H100)).splitlines()
    assert rows[2] == "| 1.5 ENS step | 0.8 s | 0.45 s | 0.225 s | 0.22, MISSED | 2.00 |"
    assert rows[3] == "| forecast peak memory |  |  | 9 GiB | 9, met |  |"


def test_a_case_that_fails_costs_no_other_and_fails_the_benchmark(monkeypatch, capsys):
    results = [H100, MemoryError(), [Figure(workloads.TRAINING_STEP, TUNED, 6, "s")]]
    monkeypatch.setattr(speed, "in_own_process", mock.Mock(side_effect=results))
    monkeypatch.setattr("sys.argv", ["speed", "training"])
    with mock.patch.dict(os.environ), pytest.raises(SystemExit, match="Failed: ours:training"):
        speed.main()
    assert "| stage 2 optimiser step, 2 members |  | 6 s |" in capsys.readouterr().out
