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
