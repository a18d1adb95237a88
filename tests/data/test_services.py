import pickle

import fsspec
import numpy as np
import pytest
import xarray as xr
from ecmwf.opendata import Client

from aurora_jax.channels import Channel
from aurora_jax.data import BadField, fetching, inventories, open_forecast, open_sources
from aurora_jax.data.services import SERVICES, find_service
from aurora_jax.errors import UserError
from aurora_jax.model.variants import V1_5
from tests.data import stand_ins
from tests.data.weather import GRID, HOURS, START, TIMES, assert_close, dataset, expected

FEW = [Channel("2t"), Channel("z", 500)]
HISTORY = np.array([-6, 0]) * HOURS
NOON = np.datetime64("2026-06-01T12", "s")


def publish(server, runs, channels=FEW, **more):
    for run in runs:
        server.files |= stand_ins.open_data(run, channels, **more)
    return f"ecmwf-open-data@{server.url}"


def set_clock(monkeypatch, time):
    monkeypatch.setattr(inventories, "now", lambda: int(np.datetime64(time, "s").astype(int)))


def test_open_data_gives_every_input_and_states_its_recipe(server, capsys):
    source = open_sources(publish(server, [NOON], V1_5.inputs))
    assert not server.log
    assert_close(source.read(V1_5.inputs, [NOON], grid=GRID), stand_ins.after_recipe(V1_5.inputs, [NOON]))
    assert_close(source.read_static(["z"]), expected([Channel("z")], [NOON])[0])
    said = capsys.readouterr().err
    assert said.count("AIFS") == said.count("ice thickness") == 1
    origins = source.origins(V1_5.inputs, [NOON])
    assert origins["2t"] == ["ecmwf-open-data"]
    assert "AIFS, hour 6" in origins["lcc"][0] and "thickness" in origins["ci"][0]
    messages = server.asked("grib2$")
    assert len(messages) == len(set(messages)) == len(V1_5.inputs) + 1 and all(span for _, span in messages)


def test_a_later_source_goes_before_the_recipe(server):
    channels = [Channel("2t"), Channel("lcc"), Channel("ci")]
    source = open_sources([publish(server, [NOON], channels), dataset(channels[1:], [NOON])])
    assert_close(source.read(channels, [NOON], grid=GRID), expected(channels, [NOON]))
    assert source.origins(channels, [NOON])["ci"] == ["the given dataset"]
    assert not server.asked("aifs")


def test_without_aifs_the_cloud_is_missing_and_not_zero(server):
    server.files |= stand_ins.ecmwf_step(NOON, FEW)
    with pytest.raises(UserError, match="lcc, ci for 2026-06-01T12"):
        open_sources(f"ecmwf-open-data@{server.url}").read([*FEW, Channel("lcc"), Channel("ci")], [NOON])


@pytest.mark.parametrize(("west", "height"), [(180, True), (0, False)])
def test_the_stream_change_of_may_2026(server, west, height):
    runs = np.datetime64("2026-05-11T18", "s") + np.array([0, 6, 12]) * HOURS
    for run, stream in zip(runs, ("scda", "oper", "oper"), strict=True):
        name = publish(server, [run], stream=stream, west=west, height=height)
    assert_close(open_sources(name).read(FEW, runs, grid=GRID), expected(FEW, runs))


@pytest.mark.parametrize(
    ("run", "step", "request_"),
    [
        ("2026-05-11T18", {"stream": "scda"}, {}),
        ("2026-05-12T06", {"model": "aifs-single", "lead": 6}, {"model": "aifs-single", "step": 6}),
        ("2026-05-12T06", {"stream": "enfo", "members": [1]}, {"stream": "enfo", "type": "pf", "number": 1}),
    ],
)
def test_ecmwfs_own_client_accepts_the_stand_in(server, tmp_path, run, step, request_):
    server.files |= stand_ins.ecmwf_step(np.datetime64(run, "s"), FEW, **step)
    client = Client(server.url, request_.get("model", "ifs"), source_accept_ranges=True, maximum_retries=1)
    client.retrieve(date=run[:10], time=int(run[11:]), param="2t", target=str(tmp_path / "got"), **request_)
    time = np.datetime64(run, "s") + step.get("lead", 0) * HOURS
    assert_close(
        open_sources(tmp_path / "got").read(FEW[:1], [time]),
        expected(FEW[:1], [time], request_.get("number", 0)),
    )


def test_real_open_data_bytes(server, shared):
    path = shared / "layouts/ifs_opendata_0.25deg_2t_msl.grib2"
    content, stem = path.read_bytes(), "20250115/18z/ifs/0p25/scda/20250115180000-24h-scda-fc"
    first = int.from_bytes(content[8:16])
    line = '{{"param": "{}", "levtype": "sfc", "_offset": {}, "_length": {}}}\n'
    index = line.format("msl", 0, first) + line.format("2t", first, len(content) - first)
    server.files |= {f"{stem}.grib2": content, f"{stem}.index": index.encode()}
    channels = [Channel("2t"), Channel("msl")]
    fetched = open_forecast(f"ecmwf-open-data@{server.url}").read(channels, "2025-01-15T18", "24h")
    np.testing.assert_array_equal(fetched, open_sources(path).read(channels, ["2025-01-16T18"]))


def test_latest_passes_over_runs_that_are_not_published(server, monkeypatch):
    set_clock(monkeypatch, NOON + 13 * HOURS)
    source = open_sources(publish(server, NOON + np.array([-12, -6, 0]) * HOURS))
    assert source.latest(FEW, HISTORY) == NOON
    with pytest.raises(UserError, match=r"no run of 2026-06-01T18\. It is not published yet.*--init latest"):
        source.check(FEW, NOON + 6 * HOURS + HISTORY)
    with pytest.raises(BadField, match="no run of 2026-05-01T00"):
        source.read(FEW, ["2026-05-01"])
    with pytest.raises(UserError, match="00, 06, 12 and 18"):
        source.check(FEW, [NOON + HOURS])
    with pytest.raises(UserError, match="msl for 2026-06-01T06, 2026-06-01T12"):
        source.latest([*FEW, Channel("msl")], HISTORY)


def test_latest_of_an_empty_mirror_gives_up(server):
    with pytest.raises(UserError, match="no recent start"):
        open_sources(f"gfs@{server.url}").latest(FEW, HISTORY)
    assert len(server.log) < 20


def test_members_start_from_hours_0_and_6_of_one_run(server, monkeypatch):
    set_clock(monkeypatch, NOON + 9 * HOURS)
    channels = [*FEW, Channel("lcc"), Channel("ci")]
    for lead in (0, 6):
        server.files |= stand_ins.ecmwf_step(NOON, FEW, lead, stream="enfo", members=(1, 2))
        server.files |= stand_ins.ecmwf_step(NOON, [Channel("ci"), Channel("lsm")], lead)
        server.files |= stand_ins.ecmwf_step(NOON - lead * HOURS, stand_ins.CLOUDS, 6, model="aifs-single")
    source = open_sources(f"ecmwf-open-data-ens@{server.url}")
    times = source.latest(channels, HISTORY) + HISTORY
    assert times[0] == NOON and source.members == tuple(range(1, 51))
    assert_close(source.read(channels, times, 2), stand_ins.after_recipe(channels, times, 2))
    assert_close(source.read_static(["lsm"]), expected([Channel("lsm")], [NOON])[0])
    with pytest.raises(UserError, match=r"(?s)member 3.*members 51 \(it has 1-50\)"):
        source.check(channels, times[None], [1, 2, 3, 51])


@pytest.mark.parametrize("file", ["grib2", "index"])
@pytest.mark.parametrize("fault", [429, 503, "short", "hang up", "garbage"])
def test_passing_faults_end_in_the_right_values(server, pauses, fault, file):
    source = open_sources(publish(server, [NOON]))
    server.faults[file] = [fault, fault]
    assert_close(source.read(FEW[:1], [NOON], grid=GRID), expected(FEW[:1], [NOON]))
    assert pauses == ([7, 7] if fault == 429 else [1, 2])


@pytest.mark.parametrize(
    ("fault", "words", "tries"),
    [
        (404, "listed but is not there", 1),
        (403, "403 Forbidden", 1),
        (429, "6 tries: it answered 429", 6),
        (503, "6 tries: it answered 503", 6),
        ("short", r"sent \d+ bytes of", 6),
        ("hang up", "cut short", 6),
        ("garbage", "not the GRIB message of 2t", 6),
        ("ignore range", "ignores requests for part of a file", 1),
    ],
)
def test_lasting_faults_end_in_one_message_and_are_not_cached(server, tmp_path, fault, words, tries):
    source = open_sources(publish(server, [NOON]))
    server.faults["grib2"] = [fault] * 20
    with pytest.raises(UserError, match=words):
        source.read(FEW[:1], [NOON], grid=GRID)
    assert len(server.asked("grib2$")) == tries
    assert not list(tmp_path.glob("cache/downloads/*"))


def test_an_index_that_points_at_another_field_is_caught(server):
    source = open_sources(publish(server, [NOON], [Channel("2t"), Channel("2d")]))
    for path in [path for path in server.files if path.endswith("index")]:
        server.files[path] = server.files[path].replace(b'"2t"', b'"x"').replace(b'"2d"', b'"2t"')
    with pytest.raises(UserError, match="not the GRIB message of 2t"):
        source.read(FEW[:1], [NOON], grid=GRID)


def test_the_cache_serves_again_and_survives_damage(server, tmp_path):
    source = open_sources(publish(server, [NOON]))
    first = source.read(FEW, [NOON], grid=GRID)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(source)).read(FEW, [NOON], grid=GRID), first)
    assert len(server.asked("grib2$")) == 2
    for entry in tmp_path.glob("cache/downloads/*"):
        content = bytearray(entry.read_bytes())
        content[-30] ^= 255
        entry.write_bytes(content)
    np.testing.assert_array_equal(source.read(FEW, [NOON], grid=GRID), first)


def test_the_cache_keeps_to_its_size(server, tmp_path, monkeypatch):
    monkeypatch.setenv("AURORA_JAX_CACHE_GB", "1e-5")
    for number in range(40):
        fetching.keep(str(number), bytes(600))
        assert sum(entry.stat().st_size for entry in tmp_path.glob("cache/downloads/*")) <= 10_000
    assert fetching.recall("39") == bytes(600) and fetching.recall("0") is None


def test_gfs_gives_every_input(server):
    server.files |= stand_ins.gfs(START)
    wanted = stand_ins.gfs_filled(V1_5.inputs, [START])
    source = open_sources(f"gfs@{server.url}")
    assert_close(source.read(V1_5.inputs, [START], grid=GRID), wanted)
    assert_close(source.read_static(["z", "lsm"]), expected([Channel("z"), Channel("lsm")], [START])[0])


def test_gfs_across_its_change_of_folders(server, monkeypatch):
    runs = np.datetime64("2021-03-22T12", "s") + HISTORY
    server.files |= stand_ins.gfs(runs[0], FEW, folder="") | stand_ins.gfs(runs[1], FEW)
    monkeypatch.setenv("AURORA_JAX_GFS_URL", server.url)
    assert_close(open_sources("GFS").read(FEW, runs, grid=GRID), expected(FEW, runs))


ON_LEVELS = [Channel("2t"), *(Channel(name, level) for name in "zu" for level in (500, 850))]


def test_arco_fetches_no_chunk_twice(server, tmp_path):
    source = open_sources(stand_ins.arco(server, tmp_path / "arco", "2024-09-24", ON_LEVELS))
    assert source.latest(ON_LEVELS, HISTORY) == START + 12 * HOURS
    for times in (TIMES[:2], TIMES[1:]):
        assert_close(source.read(ON_LEVELS, times), expected(ON_LEVELS, times))
    assert_close(source.read_static(["z"]), expected([Channel("z")], TIMES[:1])[0])
    chunks = server.asked(r"/[\d.]+$")
    assert len(chunks) == len(set(chunks)) and len(server.asked(r"v3/geopotential/\d")) == 3
    with pytest.raises(UserError, match=r"2024-09-25T00 \(it has 2024-09-24T00 to 2024-09-24T18 every 6h"):
        source.check(ON_LEVELS, ["2024-09-25"])


def test_a_blank_arco_time_is_refused_filled_by_a_later_source_and_not_cached(server, tmp_path):
    channels = [Channel("ci"), Channel("2t")]
    name = stand_ins.arco(server, tmp_path / "arco", "2024-09-24", channels, blank=[START])
    with pytest.raises(BadField, match="ci for 2024-09-24T06 in arco-era5: it is blank"):
        open_sources(name).read(channels, [START])
    assert not list(tmp_path.glob("cache/downloads/*"))
    both = open_sources([name, dataset(channels)])
    assert_close(both.read(channels[1:], TIMES), expected(channels[1:]))
    assert both.origins(channels[1:], TIMES) == {"2t": ["arco-era5", "the given dataset"]}


def test_a_damaged_chunk_is_refused_and_not_cached(server, tmp_path):
    source = open_sources(stand_ins.arco(server, tmp_path / "arco", "2024-09-24", FEW))
    server.faults["2m_temperature/2.0.0"] = ["garbage", 503, "hang up"]
    with pytest.raises(UserError, match="Cannot read 2m_temperature in arco-era5"):
        source.read(FEW, [START])
    assert_close(pickle.loads(pickle.dumps(source)).read(FEW, [START]), expected(FEW, [START]))


def test_weatherbench_forecasts_by_name(server, tmp_path):
    leads = np.array([0, 6]) * HOURS
    steps = [dataset(FEW, TIMES[:2] + lead).assign_coords(time=TIMES[:2]) for lead in leads]
    stored = xr.concat(steps, "prediction_timedelta").assign_coords(prediction_timedelta=leads)
    stored.sortby("latitude").to_zarr(tmp_path / "hres", zarr_format=2)
    path = "weatherbench2/datasets/hres/2016-2022-0012-1440x721.zarr"
    assert SERVICES["weatherbench2-hres"].address.endswith(path)
    server.serve_folder(tmp_path / "hres", path)
    forecast = open_forecast(f"wb2-hres@{server.url}/{path}")
    assert_close(forecast.read(FEW, START, "6h"), expected(FEW, TIMES[2:]))


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_urls_of_files_and_stores(server, tmp_path):
    data = dataset(FEW)
    data.to_netcdf(tmp_path / "a.nc")
    sharded = {"2m_temperature": {"chunks": (1, 13, 24), "shards": (3, 13, 24)}}
    data.to_zarr(tmp_path / "a.zarr", encoding=sharded)
    data.to_zarr(tmp_path / "bare.zarr", consolidated=False)
    server.serve_folder(tmp_path, "x")
    for name in ("a.nc", "a.zarr"):
        source = open_sources(f"{server.url}/x/{name}?token=secret")
        assert_close(source.read(FEW, TIMES[1:2]), expected(FEW, TIMES[1:2]))
        assert source.origins(FEW, TIMES)["2t"] == [f"{server.url}/x/{name}"]
    assert_close(open_sources((tmp_path / "a.nc").as_uri()).read(FEW, TIMES), expected(FEW))
    for name, words in {"b.nc": "404", "b.zarr": "absent", "bare.zarr": "consolidated"}.items():
        with pytest.raises(UserError, match=words):
            open_sources(f"{server.url}/x/{name}")


def test_names_of_services():
    assert find_service("ECMWF_OpenData@aws")[1].address == "aws"
    with pytest.raises(UserError, match="Did you mean the service arco-era5"):
        open_sources("arco")
    with pytest.raises(UserError, match="google, aws, ecmwf"):
        find_service("ecmwf-open-data@azure")


def test_other_file_systems_go_through_fsspec(server, tmp_path):
    data = dataset(FEW)
    data.to_zarr("memory://bucket/a.zarr", mode="w", zarr_format=2)
    data.to_netcdf(tmp_path / "a.nc")
    fsspec.filesystem("memory").put(str(tmp_path / "a.nc"), "bucket/a.nc")
    for name in ("a.zarr", "a.nc"):
        assert_close(open_sources(f"memory://bucket/{name}").read(FEW, TIMES), expected(FEW))
    with pytest.raises(UserError, match="Cannot fetch memory"):
        open_sources("memory://bucket/b.nc")


def test_messages_that_decode_to_nonsense_are_not_cached(server, tmp_path, monkeypatch):
    monkeypatch.setattr(stand_ins, "truth", lambda *given: np.zeros(GRID.shape))
    source = open_sources(publish(server, [NOON]))
    for channel, words in ((Channel("2t"), "belong between"), (Channel("lcc"), "zero everywhere")):
        with pytest.raises(BadField, match=words):
            source.read([channel], [NOON], grid=GRID)
    assert not list(tmp_path.glob("cache/downloads/*"))
