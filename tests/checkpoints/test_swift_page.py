"""docs/swift.md, followed word for word, with a stand-in for Hugging Face and input on a finer grid."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from aurora_jax.channels import Channel
from aurora_jax.checkpoints.folder import open_model
from aurora_jax.cli import main
from aurora_jax.errors import UserError
from aurora_jax.grid import Grid
from tests.checkpoints import swift_files as files
from tests.checkpoints.test_published import PINNED, hub  # noqa: F401
from tests.data import weather

PAGE = (Path(__file__).parents[2] / "docs" / "swift.md").read_text()
REVISION = PINNED.split("/")[-2]


@pytest.fixture
def published(hub, tmp_path, monkeypatch):  # noqa: F811
    """The repository has no coordinates and no 12 h statistics, and the working folder a copy of it."""
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(home)
    run = files.repository(home, steps=(6, 24), data__dataset__forcings=files.PUBLISHED_FORCINGS)
    earlier = shutil.copytree(run, run.with_name("015000")) / "checkpoints"
    (earlier / "checkpoint-020000.pt").rename(earlier / "checkpoint-015000.pt")
    hub.files = {
        f"/stockeh/swift-era5-1.4/resolve/{revision}/{file.relative_to(home)}": file.read_bytes()
        for file in filter(Path.is_file, home.rglob("*"))
        for revision in (["main"] if file.suffix == ".yaml" else [REVISION])
    }
    return hub


def test_the_examples(published):
    channels = [Channel("2t"), Channel("msl"), Channel("z", 500), Channel("t", 850)]
    weather.dataset(channels, [files.START], grid=Grid.regular(73, 144)).to_netcdf("era5.nc")
    for line in "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.S)).splitlines():
        # The tiny model has no wind, and a shorter forecast tells as much.
        line = line.replace("u850", "t850").replace("--lead 15d", "--lead 6h")
        assert main(shlex.split(line)[1:]) == 0, line
    laura, season, twice = (xr.open_zarr(f"{name}.zarr") for name in ("laura", "season", "twice"))
    assert (laura.sizes["number"], season.sizes["prediction_timedelta"], twice.network_evaluations) == (
        12,
        75,
        2,
    )
    np.testing.assert_array_equal(laura.latitude, files.LAT[::-1])
    assert Path("exported/checkpoints/checkpoint-020000.pt").is_file()

    page = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.S)), page)
    xr.testing.assert_equal(
        page["forecast"]["2m_temperature"][:, :1], season["2m_temperature"][:, :, :2].compute()
    )
    assert page["prediction"].shape == (1, 4, 16, 32) and np.isfinite(page["prediction"]).all()

    published.requests.clear()
    model = open_model("Swift-B")
    assert not published.requests and model.static_fields["lsm"][-1].all()
    assert (model.origin["revision"], model.origin["examples"]) == (REVISION, 15_000_000)


def test_a_repository_without_its_statistics_caches_no_model(published, tmp_path):
    published.files = {name: data for name, data in published.files.items() if "diff_std_6" not in name}
    with pytest.raises(UserError, match=r"Could not download sample-data/normalize_diff_std_6.npz"):
        open_model("swift")
    assert not list((tmp_path / "cache").glob("models/[!.]*"))
    assert not any(path.endswith(".pt") for _, path in published.requests)
