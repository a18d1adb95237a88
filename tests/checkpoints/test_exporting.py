import json
import struct
import zipfile

import numpy as np
import pytest
import safetensors.numpy

from aurora_jax.checkpoints.converting import open_torch_model
from aurora_jax.checkpoints.exporting import export, state_dict
from aurora_jax.checkpoints.folder import ModelDescription, save_model
from aurora_jax.cli import main
from aurora_jax.model import examples
from convert import check
from tests.checkpoints.files import ARGUMENTS, LIGHTNING, arguments, packed, saved, weights


def test_an_export_converts_back_to_the_same_model(converted, tmp_path):
    export(converted.path, tmp_path / "model.ckpt")
    found = open_torch_model(tmp_path / "model.ckpt")
    np.testing.assert_equal(state_dict(found.load_params()), weights())
    assert (found.description.config, found.description.statistics) == (
        converted.config,
        converted.statistics,
    )
    data = (tmp_path / "model.ckpt").read_bytes()
    with zipfile.ZipFile(tmp_path / "model.ckpt") as archive:
        headers = [member.header_offset for member in archive.infolist() if "/data/" in member.filename]
    assert {(at + 30 + sum(struct.unpack_from("<HH", data, at + 26))) % 64 for at in headers} == {0}


def test_a_model_with_no_static_field_gets_one_that_does_nothing(converted, tmp_path):
    config = converted.config.replace(static_vars=())
    description = ModelDescription(config, converted.statistics, converted.grid)
    save_model(tmp_path / "model", description, examples.random_parameters(config))
    export(tmp_path / "model", tmp_path / "model.ckpt")
    found = open_torch_model(tmp_path / "model.ckpt")
    assert found.description.config == config.replace(static_vars=("lsm",))
    assert not found.load_params()["encoder"]["surf_token_embeds"]["kernel_lsm"].any()


def test_the_command_writes_safetensors_and_overwrites_nothing(converted, tmp_path, capsys):
    path = tmp_path / "model.safetensors"
    command = ["export", str(converted.path), str(path)]
    assert main(command) == 0
    np.testing.assert_equal(safetensors.numpy.load_file(path), weights())
    assert main(command) == 1 and "already exists" in capsys.readouterr().err
    assert main([*command, "--overwrite"]) == 0
    assert main([*command[:2], str(tmp_path), "--overwrite"]) == 1 and path.exists()
    for own in ("model.json", "model", "static.npz"):
        assert main([*command[:2], str(converted.path / own), "--overwrite"]) == 1
        assert "would replace the input" in capsys.readouterr().err


def test_the_check_fails_at_the_first_layer_that_differs(capsys):
    assert check.report({"encoder": 1e-6, "decoder": 9e-5}, 1e-4) == 0
    assert check.report({"encoder": 1e-6, "backbone": float("nan"), "decoder": 1}, 1e-4) == 1
    assert "first in backbone" in capsys.readouterr().out


@pytest.mark.upstream
def test_upstream_loads_an_export_strictly(converted, tmp_path):
    import aurora
    import torch

    export(converted.path, tmp_path / "model.ckpt")
    given = {k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(ARGUMENTS.read_text()).items()}
    del given["levels"]
    model = aurora.AuroraV1p5Ensemble(**given)
    model.load_checkpoint_local(tmp_path / "model.ckpt", strict=True)
    for state in (model.state_dict(), torch.load(tmp_path / "model.ckpt", mmap=True)):
        np.testing.assert_equal({name: tensor.numpy() for name, tensor in state.items()}, weights())


@pytest.mark.upstream
def test_the_check_passes_and_sees_a_wrong_unpacking(converted, tmp_path, monkeypatch, capsys):
    import torch

    from aurora_jax.checkpoints import layouts

    config = converted.config
    tensors = packed(weights(), config.surf_vars, config.static_vars, config.atmos_vars)
    torch.save({name: torch.tensor(array) for name, array in tensors.items()}, tmp_path / "packed.ckpt")
    command = [str(tmp_path / "packed.ckpt"), "--config", str(ARGUMENTS)]
    assert check.main(command) == 0
    assert "our reader" not in capsys.readouterr().err
    assert check.main([str(LIGHTNING), *command[1:]]) == 0
    longer = arguments(tmp_path, max_history_size=3)
    assert check.main([str(saved(tmp_path, weights())), "--config", str(longer)]) == 0

    right = layouts._split_head
    monkeypatch.setattr(layouts, "_split_head", lambda *a: right(*a[:-1], a[-1][::-1]))
    assert check.main(command) == 1
    assert "first in decoder" in capsys.readouterr().out
