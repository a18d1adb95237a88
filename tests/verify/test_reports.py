"""The three reports, made on a Dask cluster and opened in a browser."""

import errno
import html
import json
import os
import re
import shutil
import socket
import subprocess

import distributed
import numpy as np
import pandas as pd
import pytest

from aurora_jax.cli import main
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from aurora_jax.verify import workers
from aurora_jax.verify.cyclones.evaluation import cyclones
from aurora_jax.verify.extremes.evaluation import extremes
from aurora_jax.verify.verification import Verification, verify
from tests.verify import examples
from tests.verify.examples import START, T2M, hours

MARKUP = "<img src=x onerror=alert(1)>$^$"
PROBE = """<script>addEventListener("load", () => { document.body.dataset.probe = JSON.stringify({
    pictures: [...document.images].map(image => image.naturalWidth),
    inline: [...document.querySelectorAll("[src], [href]")].every(e => (e.src || e.href).startsWith("data:")),
    overflows: document.documentElement.scrollWidth > innerWidth,
    shaded: [...document.querySelectorAll("td[style]")].map(td => getComputedStyle(td).backgroundColor),
    text: document.body.innerText,
}) })</script>"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Inputs, and the reports that the commands made of them on a cluster of one other process."""
    folder = tmp_path_factory.mktemp("reports")
    truth = examples.truth(30)[[T2M]]
    truth.to_netcdf(folder / "truth.nc")
    forecast = examples.forecast(truth, truth.time.values[4:100:8], hours(6, 12, 18, 24))
    forecast.to_zarr(folder / "forecast.zarr", consolidated=False)
    storms = [examples.storm(name=MARKUP)]
    (folder / "ibtracs.csv").write_text(examples.ibtracs_text(*storms))
    for name, drifts in (("ens", (-1, 0.2, 1)), ("old", (0.25,))):
        tracks = examples.storm_forecast(
            storms, Grid.regular(91, 180), START + hours(0, 6), hours(6, 18, 30), drifts
        )
        tracks.to_netcdf(folder / f"{name}.nc")
    scored = [folder / "forecast.zarr", "--truth", folder / "truth.nc", "--climatology", folder / "truth.nc"]
    commands = {
        "verify": [*scored, "--baseline", "persistence", "--region", "<b>=0,30,0,90"],
        "cyclones": [folder / "ens.nc", folder / "old.nc", "--best-track", folder / "ibtracs.csv"],
        "extremes": [*scored, "--baseline", "persistence"],
    }
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_port": 0}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=2, **local) as cluster:
        for name, arguments in commands.items():
            done = cluster.scheduler.n_tasks
            options = ["--out", folder / name, "--scheduler", cluster.scheduler_address]
            assert main([name, *map(str, arguments + options)]) == 0
            assert cluster.scheduler.n_tasks > done + 2
    return folder


def test_a_cluster_gives_what_one_machine_does(folder):
    forecast, truth = folder / "forecast.zarr", folder / "truth.nc"
    scores = verify(forecast, truth, "persistence", climatology=truth, regions=["<b>=0,30,0,90"]).scores
    tracks = cyclones([folder / "ens.nc", folder / "old.nc"], folder / "ibtracs.csv").tracks
    for name, column, table in (
        ("verify/scores.csv", "value", scores),
        ("cyclones/tracks.csv", "error_km", tracks),
        ("extremes/events.csv", "crps", extremes(forecast, truth, truth, "persistence").events),
    ):
        np.testing.assert_allclose(pd.read_csv(folder / name)[column], table[column], rtol=1e-8)


def test_a_report_of_one_perfect_point_at_lead_0_has_no_nan(tmp_path):
    truth = examples.truth()[[T2M]].isel(latitude=[3], longitude=[4])
    forecast = examples.forecast(truth, leads=hours(0, 6), members=1, error=0)
    page = verify(forecast, truth, "persistence", leads="0h").write(tmp_path).read_text("utf-8")
    assert "<b>0 K</b>" in page and not re.search(r"\bnan\b", re.sub(r'base64,[^"]*', "", page))


def test_a_scheduler_that_does_not_answer_is_named(monkeypatch):
    monkeypatch.setattr(workers, "CONNECT_SECONDS", 0.3)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(UserError, match="No Dask scheduler answers"):
            list(workers.Workers(address).map(abs, [1], 1, ""))


@pytest.mark.parametrize(
    ("name", "pictures", "words"),
    [
        ("verify", 8, ["100.0%", "Scorecard", "Rank histograms", "13 × 24 grid", "truth.nc", "<b>"]),
        ("cyclones", 3, ["ens median", "30 h", "Rank histograms"]),
        ("extremes", 4, ["tmax > p95", "95% interval", "persistence"]),
    ],
)
def test_a_browser_shows_the_report_with_nothing_beside_it(folder, tmp_path, name, pictures, words):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    page = tmp_path / "report.html"
    page.write_text((folder / name / "report.html").read_text("utf-8") + PROBE, "utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --window-size=800,900 --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search(r'data-probe="([^"]*)"', dom)[1]))
    assert len(seen["pictures"]) == pictures and min(seen["pictures"]) > 400
    assert seen["inline"] and not seen["overflows"]
    assert seen["shaded"] and all(colour.startswith("rgba(33, 102, 172") for colour in seen["shaded"])
    assert [word for word in words if word not in seen["text"]] == []
    assert not re.search(r"\bnan\b", seen["text"])


@pytest.mark.parametrize("accident", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_an_accident_or_a_second_run_leaves_the_earlier_report_whole(tmp_path, monkeypatch, capsys, accident):
    truth = examples.truth(days=5)
    truth.to_netcdf(tmp_path / "truth.nc")
    examples.forecast(truth).to_netcdf(tmp_path / "forecast.nc")
    earlier = {"report.html": "earlier", "scores.csv": "earlier", "notes.txt": "mine"}
    (out := tmp_path / "out").mkdir()
    for name, text in earlier.items():
        (out / name).write_text(text)
    (out / "report.html.partial").mkdir()  # As a killed run leaves it.
    command = f"verify {tmp_path}/forecast.nc --truth {tmp_path}/truth.nc --out {out} --overwrite".split()

    def fail(self):
        assert main(command) == 1
        raise accident

    monkeypatch.setattr(Verification, "report", fail)
    assert main(command) in (1, 130)
    said = capsys.readouterr().err
    assert said.count("Scoring") == 1 and "Another run is writing" in said
    assert re.search("Interrupted|disk filled up", said)
    assert {path.name: path.read_text() for path in out.iterdir()} == earlier
