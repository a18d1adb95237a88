"""What goes wrong at the end of a forecast, or has gone wrong with its model."""

import errno
import shutil

import jax
import pytest
import xarray as xr

import aurora_jax
from aurora_jax.errors import UserError
from aurora_jax.forecast import destinations, stepping
from tests.forecast.small import INIT, T2M


@pytest.mark.parametrize("name", ["out.zarr", "out.nc"])
@pytest.mark.parametrize("accident", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_an_accident_at_the_very_end_costs_no_member(
    forecaster, analysis, ensemble, tmp_path, monkeypatch, name, accident
):
    out, finish = tmp_path / name, destinations.Destination.finish

    def failing(*arguments):
        finish(*arguments)
        raise accident

    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, UserError)):
        patch.setattr(destinations.Destination, "finish", failing)
        forecaster.save(out, analysis, INIT, "12h", members=2, variables="2t")
    assert [path.name for path in tmp_path.iterdir()] == [f"{name}.work.partial"]
    monkeypatch.delattr(stepping, "frames")
    forecaster.save(out, analysis, INIT, "12h", members=2, variables="2t")
    with xr.open_dataset(out) as saved:
        xr.testing.assert_equal(saved[T2M], ensemble[T2M][:1, :2])


def test_a_journal_whose_fields_are_gone_is_void(forecaster, analysis, ensemble, tmp_path, monkeypatch):
    out = tmp_path / "out.zarr"
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr(destinations.Destination, "finish")
        forecaster.save(out, analysis, INIT, "12h", variables="2t")
    shutil.rmtree(tmp_path / "out.zarr.work.partial/fields")
    forecaster.save(out, analysis, INIT, "12h", variables="2t")
    xr.testing.assert_equal(xr.open_zarr(out, chunks=None)[T2M], ensemble[T2M][:1, :1])


def test_weights_with_a_hole_in_them_are_refused(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    weights = aurora_jax.load(copy).load_params()
    largest = max(jax.tree.leaves(weights), key=lambda leaf: leaf.size).tobytes()[:64]
    (file,) = (file for file in copy.rglob("*") if file.is_file() and largest in file.read_bytes())
    file.write_bytes(file.read_bytes().replace(largest, bytes(64)))
    with pytest.raises(UserError, match=r"damaged.*checksum"):
        aurora_jax.load(copy).load_params()
