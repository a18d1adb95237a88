import shutil
import types

import pytest

from aurora_jax import outputs
from aurora_jax.errors import UserError


def test_the_old_output_stays_until_the_new_one_is_whole(tmp_path):
    path = tmp_path / "out"
    path.write_text("old")
    with pytest.raises(UserError, match="--overwrite"), outputs.staged(path):
        pass
    with pytest.raises(KeyboardInterrupt), outputs.staged(path, overwrite=True) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("out", "old")]
    with outputs.staged(path, overwrite=True) as partial:
        partial.write_text("new")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("out", "new")]


def test_a_second_writer_is_turned_away(tmp_path):
    with outputs.staged(tmp_path / "out") as partial:
        partial.write_text("first")
        with pytest.raises(UserError, match="Another run"), outputs.staged(tmp_path / "out"):
            pass
    assert (tmp_path / "out").read_text() == "first"


def test_the_working_folder_is_never_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="working folder"):
        outputs.check_free(tmp_path.parent, overwrite=True)


def test_a_folder_that_was_finished_when_its_run_was_killed_is_kept(tmp_path):
    for name in ".out.replaced", "out.partial":
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
    with pytest.raises(UserError, match="already exists"), outputs.staged(tmp_path / "out"):
        pass
    assert [file.read_text() for file in tmp_path.glob("*/file")] == ["out.partial"]


@pytest.mark.parametrize(
    ("message", "free", "reported", "words"),
    [
        ("RESOURCE_EXHAUSTED: [OS error 28: No space left on device]", 10**9, UserError, "disk filled up"),
        ("NetCDF: HDF error", 0, UserError, "disk filled up"),
        ("NetCDF: HDF error", 10**9, UserError, "quota"),
        ("File too large [os_error_code='27']", 10**9, UserError, "ulimit"),
        ("a fault of the program", 10**9, RuntimeError, "a fault"),
    ],
)
def test_no_room_is_named_however_a_library_reports_it(tmp_path, monkeypatch, message, free, reported, words):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=free))
    with pytest.raises(reported, match=words), outputs.staged(tmp_path / "out"):
        raise RuntimeError(message)


def test_a_place_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"Cannot write .*out"), outputs.staged(tmp_path / "file" / "out"):
        pass
