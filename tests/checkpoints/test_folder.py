import dataclasses
import json
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from orbax.checkpoint import v1 as ocp

from aurora_jax.checkpoints.converting import convert
from aurora_jax.checkpoints.exporting import state_dict
from aurora_jax.checkpoints.folder import CHECKPOINTS, PARAMS, open_model, save_model, write_description
from aurora_jax.errors import UserError
from tests.checkpoints.files import ARGUMENTS, DATA, WEIGHTS, weights


@pytest.fixture
def copy(converted, tmp_path):
    return shutil.copytree(converted.path, tmp_path / "copy")


def test_a_saved_model_comes_back_whole(converted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    params = jax.tree.map(lambda leaf: jax.device_put(leaf + 1), converted.load_params())
    save_model("model", dataclasses.replace(converted, origin={"by": "a test"}), params)
    found = open_model("model")
    assert (found.config, found.grid, found.statistics) == (
        converted.config,
        converted.grid,
        converted.statistics,
    )
    assert found.origin == {"by": "a test"}
    np.testing.assert_equal(found.static_fields, converted.static_fields)
    np.testing.assert_equal(found.load_params(), jax.device_get(params))
    np.testing.assert_equal(
        jax.device_get(ocp.load(tmp_path / "model/checkpoints/0")), jax.device_get(params)
    )
    del params["encoder"]["pos_embed"]["bias"]
    with pytest.raises(UserError, match="encoder/pos_embed/bias is missing"):
        save_model("other", converted, params)


def test_a_folder_of_format_1_still_opens():
    model = open_model(DATA / "format_1")
    np.testing.assert_equal(state_dict(model.load_params()), weights())
    assert model.config.levels == (500, 850) and model.static_fields["z"].shape == model.grid.shape


def test_parameters_load_straight_into_shardings(converted):
    mesh = Mesh(np.array(jax.devices()[:2]), ("f",))
    plain = converted.load_params()
    split = jax.tree.map(lambda a: NamedSharding(mesh, PartitionSpec(*[None] * (a.ndim - 1), "f")), plain)
    for shardings, columns in [(split, 4), (NamedSharding(mesh, PartitionSpec()), 8)]:
        params = converted.load_params(shardings)
        shards = params["encoder"]["pos_embed"]["kernel"].addressable_shards
        assert [shard.data.shape for shard in shards] == [(8, columns)] * 2
        np.testing.assert_equal(jax.device_get(params), plain)


def test_a_run_opens_at_its_latest_complete_checkpoint(converted, tmp_path):
    run, params = tmp_path / "run", converted.load_params()
    write_description(run, converted)
    with pytest.raises(UserError, match="no complete checkpoint"):
        open_model(run)
    with ocp.training.Checkpointer(run / CHECKPOINTS) as checkpointer:
        for step in (9, 10):
            now = jax.tree.map(lambda leaf, step=step: jax.device_put(leaf + step, jax.devices()[1]), params)
            checkpointer.save_checkpointables(step, {PARAMS: now, "optimizer": {"count": np.int32([step])}})
    shutil.copytree(run / CHECKPOINTS / "9", run / CHECKPOINTS / "11.orbax-checkpoint-tmp")
    for name, step in [(run, 10), (run / CHECKPOINTS / "9", 9)]:
        model = open_model(name)
        assert model.step == step
        np.testing.assert_equal(model.load_params(), jax.tree.map(lambda leaf, n=step: leaf + n, params))
    with pytest.raises(UserError, match="would delete"):
        save_model(run, converted, params, overwrite=True)


def test_opening_reads_no_weights_and_damage_is_reported(copy):
    for file in (copy / CHECKPOINTS).rglob("d/*"):
        file.write_bytes(file.read_bytes()[:100])
    assert open_model(copy).config.stochastic
    command = [sys.executable, "-m", "aurora_jax", "export", copy, copy / "model.ckpt"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert process.returncode == 1
    assert "damaged" in process.stderr and process.stderr.count("\n") == 1


def test_edited_descriptions_are_refused(copy):
    record = json.loads((copy / "model.json").read_text())
    for text, cause in [
        (json.dumps({"format_version": 2}), "Upgrade aurora-jax"),
        (json.dumps(record | {"config": record["config"] | {"mlp_ratio": 2}}), "not those of its model.json"),
        (json.dumps(record)[:-5], "unreadable"),
        ("[]", "unreadable"),
    ]:
        (copy / "model.json").write_text(text)
        with pytest.raises(UserError, match=cause):
            open_model(copy).load_params()


def test_pickled_static_fields_are_never_loaded(copy):
    np.savez(copy / "static.npz", z=np.full((9, 16), None))
    with pytest.raises(UserError, match="allow_pickle"):
        open_model(copy)


def test_what_is_not_a_model_is_refused_with_the_fix(tmp_path):
    for name, fix in [(WEIGHTS, "aurora-jax convert"), (tmp_path, "no model.json"), ("v1.6", "v1.5-ens")]:
        with pytest.raises(UserError, match=fix):
            open_model(name)


KILLED_WHILE_WRITING = """
import os, signal, sys
from orbax.checkpoint import v1 as ocp
from aurora_jax.cli import main

def and_die(*arguments, write=getattr(ocp.partial, sys.argv[1])):
    write(*arguments)
    assert "torch" not in sys.modules
    os.kill(os.getpid(), signal.SIGKILL)

setattr(ocp.partial, sys.argv[1], and_die)
main(sys.argv[2:])
"""


@pytest.mark.parametrize("moment", ["finalize", pytest.param("save", marks=pytest.mark.slow)])
def test_a_killed_conversion_leaves_nothing_that_opens(tmp_path, moment):
    model = tmp_path / "model"
    command = ["convert", WEIGHTS, model, "--config", ARGUMENTS]
    process = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, moment, *command], timeout=120)
    assert process.returncode == -signal.SIGKILL
    assert any(tmp_path.rglob("_METADATA"))
    for path in [model, *tmp_path.glob("*"), *tmp_path.glob("*/checkpoints/*")]:
        with pytest.raises(UserError):
            open_model(path)
    np.testing.assert_equal(state_dict(convert(WEIGHTS, model, config=ARGUMENTS).load_params()), weights())
    assert list(tmp_path.iterdir()) == [model]
