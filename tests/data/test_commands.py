"""`prepare` and `inspect`."""

import json

import numpy as np
import pytest
import xarray as xr

from aurora_jax.channels import Channel
from aurora_jax.cli import main
from aurora_jax.data import Source, open_sources, preparing
from aurora_jax.grid import Grid
from tests.data import stand_ins
from tests.data.weather import HOURS, START, assert_close, dataset, expected

CHANNELS = [Channel("2t"), Channel("scaled_tp_1h"), Channel("z", 500), Channel("z", 850)]
DAY = START + np.arange(-6, 18, 3) * HOURS


def run(*words):
    return main(list(map(str, words)))


@pytest.fixture
def weather(tmp_path):
    folder = tmp_path / "weather"
    folder.mkdir()
    dataset(CHANNELS, DAY).to_netcdf(folder / "a.nc")
    dataset([Channel("t", 850), Channel("z")], DAY).to_netcdf(folder / "b.nc")
    return folder


def test_a_copy_has_the_values_statistics_and_origins(weather, tmp_path):
    out, channels = tmp_path / "out.zarr", [*CHANNELS, Channel("t", 850)]
    assert (
        run(
            "prepare",
            "--input",
            weather,
            "--period",
            "2024-09-24T03/2024-09-24",
            "--every",
            "6h",
            "--out",
            out,
        )
        == 0
    )
    copy, wanted = open_sources(out), expected(channels, DAY[2::2])
    assert set(copy.channels) == set(channels) and copy.times.tolist() == DAY[2::2].tolist()
    np.testing.assert_array_equal(copy.read(channels, copy.times), wanted)
    np.testing.assert_array_equal(copy.read_static(["z"]), expected([Channel("z")], DAY[:1])[0])
    wanted[:, 1] = np.log1p(wanted[:, 1] / 1e-3)
    for channel, values in zip(channels, wanted.swapaxes(0, 1).astype(float), strict=True):
        np.testing.assert_allclose(copy.statistics[channel.key], (values.mean(), values.std()), rtol=1e-6)
    plain = xr.open_zarr(out)
    assert plain.geopotential.encoding["chunks"] == (1, 2, 13, 24)
    assert json.loads(plain.input_origins)["t_850"] == [f"{weather}/b.nc"]
    assert run("prepare", "--input", weather, "--out", out) == 1


def test_a_coarser_copy(weather, tmp_path):
    assert (
        run("prepare", "--input", weather, "--variables", "z500", "--resolution", 30, "--out", tmp_path / "o")
        == 0
    )
    copy, grid = open_sources(tmp_path / "o"), Grid.regular(7, 12)
    assert copy.grid == grid and copy.channels == (Channel("z", 500),)
    wanted = open_sources(weather, regrid="conservative").read(copy.channels, DAY, grid=grid)
    np.testing.assert_array_equal(copy.read(copy.channels, DAY), wanted)


def test_an_interrupted_copy_resumes(weather, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(preparing, "_BLOCK_TIMES", 2)
    original, asked = Source.read, []

    def read(source, channels, times, *more, **options):
        asked.extend(times)
        if len(asked) == 6:
            raise KeyboardInterrupt
        return original(source, channels, times, *more, **options)

    command = ("prepare", "--input", weather, "--out")
    assert run(*command, tmp_path / "whole") == 0
    monkeypatch.setattr(Source, "read", read)
    assert run(*command, tmp_path / "out") == 130 and not (tmp_path / "out").exists()
    with (tmp_path / "out.partial/journal.jsonl").open("a") as journal:
        journal.write('{"index": 4, "mom')
    assert (
        run(*command, tmp_path / "out", "--every", "6h") == 1 and "other settings" in capsys.readouterr().err
    )
    assert run(*command, tmp_path / "out") == 0
    assert asked[6:] == list(DAY[4:])
    xr.testing.assert_identical(xr.open_zarr(tmp_path / "out"), xr.open_zarr(tmp_path / "whole"))


def test_a_blank_arco_time_is_skipped_and_counted(server, tmp_path, capsys):
    channels = [Channel("2t"), Channel("ci")]
    command = (
        "prepare",
        "--input",
        stand_ins.arco(server, tmp_path / "arco", "2024-09-24", channels, [START]),
    )
    assert run(*command, "--out", tmp_path / "out") == 1 and "--period" in capsys.readouterr().err
    assert run(*command, "--period", "2024", "--out", tmp_path / "out") == 0
    assert "Skipped 1 unusable times. The first is 2024-09-24T06" in capsys.readouterr().err
    copy, times = open_sources(tmp_path / "out"), DAY[[0, 4, 6]]
    assert copy.times.tolist() == times.tolist()
    wanted = expected(channels, times)
    wanted[:, 1, stand_ins.land()] = 0
    assert_close(copy.read(channels, times), wanted)
    assert copy.statistics["ci"][0] == pytest.approx(wanted[:, 1].mean(), rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--period", "2020"], "No time fits"),
        (["--resolution", "7"], "divide 180"),
        (["--variables", "q"], "no variable q"),
    ],
)
def test_mistakes_leave_nothing(weather, tmp_path, capsys, flags, words):
    assert run("prepare", "--input", weather, "--out", tmp_path / "out", *flags) == 1
    assert words in capsys.readouterr().err and list(tmp_path.iterdir()) == [weather]


def test_a_copy_replaces_neither_its_input_nor_other_things(weather, tmp_path, capsys):
    thesis = tmp_path / "mine" / "thesis.tex"
    thesis.parent.mkdir()
    thesis.write_text("mine")
    for source, out, words in [
        (weather / "a.nc", weather, "would replace the input"),
        (weather, weather / "a.nc", "would replace the input"),
        (weather, thesis.parent, "folder of other things"),
        (weather, thesis, "file of another kind"),
        (weather, tmp_path / "copy.nc", "End its name with .zarr"),
        (weather, "gs://bucket/copy.zarr", "local disk"),
    ]:
        assert run("prepare", "--input", source, "--out", out, "--overwrite") == 1
        assert words in capsys.readouterr().err
    assert (weather / "a.nc").is_file() and thesis.read_text() == "mine"


def test_inspect_names_needs_offers_and_gaps(weather, capsys):
    assert run("inspect", "--model", "small", "--input", weather) == 1
    printed = " ".join(capsys.readouterr().out.split())
    for words in (
        "needs 2t, 10u",
        "2024-09-24T00 to 2024-09-24T21 every 3h",
        ": 10u, 10v, msl; z at 50,",
        "--regrid",
    ):
        assert words in printed
