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
from aurora_jax.model import VARIANTS, Config, examples, lora
from convert import check
from tests.checkpoints.files import ARGUMENTS, LIGHTNING, arguments, packed, saved, weights
from tests.model.test_transforms import AIR, WAVE
from tests.reference.published import CASES, SIZE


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


def round_trip(config, folder):
    """The config and parameters that go in, and those that a conversion of their export gives."""
    params = examples.random_parameters(config)
    save_model(folder / "model", ModelDescription(config, WAVE.statistics, WAVE.grid), params)
    export(folder / "model", folder / "model.ckpt")
    found = open_torch_model(folder / "model.ckpt")
    return params, found.description.config, found.load_params()


@pytest.mark.parametrize(
    "config",
    [
        WAVE.config,
        AIR.config,
        AIR.config.replace(use_lora=False, simulate_indexing_bug=False, clamp_at_first_step=True),
        VARIANTS["12h"].replace(**SIZE, use_lora=True, lora_mode="all", lora_steps=2),
    ],
)
def test_every_option_survives_an_export(config, tmp_path):
    params, found, back = round_trip(config, tmp_path)
    assert found == config
    np.testing.assert_equal(back, params)


@pytest.mark.parametrize("rank", [3, 12])
def test_adapters_of_another_rank_are_exported_as_upstream_can_load_them(rank, tmp_path):
    config = lora.with_rank(VARIANTS["pretrained"].replace(**SIZE), rank)
    params, found, back = round_trip(config, tmp_path)
    assert (found.use_lora, found.lora_r) == (rank < 8, 8)
    merged = [state_dict(lora.merged(*pair)) for pair in [(params, config), (back, found)]]
    for name, array in merged[0].items():
        np.testing.assert_allclose(merged[1][name], array, atol=1e-6)


def test_adapters_can_be_left_out_on_conversion(tmp_path):
    CASES["finetuned"].write(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(SIZE | {"use_lora": False}))
    found = open_torch_model(tmp_path / CASES["finetuned"].file, config=tmp_path / "config.json")
    np.testing.assert_equal(found.load_params(), examples.random_parameters(Config(**SIZE)))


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
@pytest.mark.parametrize("name", CASES)
def test_the_check_covers_every_variant(name, tmp_path, capsys):
    CASES[name].write(tmp_path)
    assert check.main([str(tmp_path / CASES[name].file), "--config", str(tmp_path / "config.json")]) == 0
    said = capsys.readouterr()
    assert f"as {CASES[name].variant} on" in said.err and "our reader" not in said.err
    assert "prediction" in said.out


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
