import json
import random

import jax
import ml_dtypes
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from aurora_jax.checkpoints import converting, names
from aurora_jax.checkpoints.architecture import infer_config, recognise_variant
from aurora_jax.checkpoints.converting import convert, open_torch_model
from aurora_jax.checkpoints.exporting import state_dict
from aurora_jax.checkpoints.state_dicts import find_state_dict
from aurora_jax.checkpoints.torch_files import Tensor, TorchFile, open_torch_file, row_major_strides
from aurora_jax.cli import main
from aurora_jax.errors import UserError
from aurora_jax.model import VARIANTS, parameter_shapes
from tests.checkpoints import files
from tests.checkpoints.files import ARGUMENTS, LIGHTNING, WEIGHTS, arguments, packed, saved, weights

VARIABLES = ["2t", "scaled_tp_1h", "insolation"], ["lsm", "z"], ["t", "q"]
HEADS_ONLY = dict.fromkeys(
    ["surf_vars", "static_vars", "atmos_vars", "output_only_surf_vars", "embed_dim", "patch_size"]
) | dict.fromkeys(["encoder_depths", "decoder_depths"])


def tensors_of(path, config=ARGUMENTS, **options):
    return state_dict(open_torch_model(path, config=config, **options).load_params())


def refusal(path, config=ARGUMENTS, **options):
    with pytest.raises(UserError) as caught:
        tensors_of(path, config, **options)
    assert str(caught.value).isprintable()
    return str(caught.value)


def headers(config):
    """The tensors of a model of any size, with no bytes behind them."""
    shapes = {
        names.torch_name(path): names.to_torch(path, np.broadcast_to(0, leaf.shape)).shape
        for path, leaf in flatten_dict(parameter_shapes(config)).items()
    }
    return {k: Tensor(None, np.dtype("f4"), 0, v, row_major_strides(v)) for k, v in shapes.items()}


def test_the_folder_holds_pytorchs_values(converted):
    params = converted.load_params()
    np.testing.assert_equal(state_dict(params), weights())
    np.testing.assert_array_equal(
        params["encoder"]["pos_embed"]["kernel"], weights()["encoder.pos_embed.weight"].T
    )
    assert converted.origin == {"source": "lightning.ckpt", "static": "static.pickle", "variant": "v1.5-ens"}
    assert converted.statistics["q_850"] and converted.statistics["2t"] == (278.514, 21.22036)
    assert converted.grid.latitudes[::4] == (90, 0, -90)
    assert converted.static_fields.keys() == {"lsm", "z"}


def test_writing_in_many_parts_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(converting, "PART_BYTES", 15_000)
    model = convert(WEIGHTS, tmp_path / "model", config=ARGUMENTS)
    np.testing.assert_equal(state_dict(model.load_params()), weights())
    assert model.grid.shape == (721, 1440)


@pytest.mark.parametrize(
    "rename",
    [
        "module.{}".format,
        "_orig_mod.module.{}".format,
        "model._orig_mod.net.{}".format,
        "backbone.{}".format,
        lambda name: name.replace("backbone.", "backbone._orig_mod."),
        lambda name: name.replace("blocks.0.", "blocks.0._checkpoint_wrapped_module."),
    ],
)
def test_wrappers_are_removed(tmp_path, rename):
    path = saved(tmp_path, {rename(name): array for name, array in weights().items()})
    np.testing.assert_equal(tensors_of(path), weights())


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_other_precisions_become_float32(tmp_path, dtype):
    rounded = {name: array.astype(dtype) for name, array in weights().items()}
    for name, array in tensors_of(saved(tmp_path, rounded)).items():
        np.testing.assert_array_equal(array, rounded[name].astype(np.float32), strict=True)


def test_the_packed_layout_is_split_by_variable(tmp_path):
    path = saved(tmp_path, packed(weights(), *VARIABLES))
    np.testing.assert_equal(tensors_of(path), weights())
    assert "surf_token_embeds.weight has shape" in refusal(path, arguments(tmp_path, static_vars=["z"]))


def test_adapters_without_their_model_are_explained(tmp_path):
    name = "backbone.encoder_layers.0.blocks.0.attn.lora_qkv.loras.0.lora_A"
    assert "adapters alone" in refusal(saved(tmp_path, {name: np.ones((8, 8))}))


def test_two_models_in_a_file_need_a_choice(tmp_path):
    both = {
        f"{k}.{name}": array * n for name, array in weights().items() for k, n in [("net", 1), ("ema", 2)]
    }
    path = saved(tmp_path, both)
    assert "'ema', 'net'. Choose one of these with --entry" in refusal(path)
    np.testing.assert_equal(tensors_of(path, entry="ema"), jax.tree.map(lambda a: 2 * a, weights()))


def test_nested_dictionaries_are_searched_and_lightnings_entry_wins():
    flat = open_torch_file(WEIGHTS).contents
    other = {name: flat["encoder.pos_embed.bias"] for name in flat}
    for contents in [
        {"epoch": 3, "model_state_dict": flat, "optimizer": {"state": {name: {"step": 1} for name in flat}}},
        {"callbacks": {"average": other}, "state_dict": flat},
        (flat, {"state": {}}, 3),
        flat | {"epoch": 3, "n_averaged": flat["encoder.pos_embed.bias"]},
    ]:
        assert find_state_dict(TorchFile(WEIGHTS, contents, {})) == flat
    shared = {f"{name}.{copy}": tensor for name, tensor in flat.items() for copy in range(25)}
    with pytest.raises(UserError, match="far more than it holds"):
        find_state_dict(TorchFile(WEIGHTS, shared, {}))


def test_tensors_beside_the_model_are_named_unless_left_out(tmp_path):
    path = saved(tmp_path, {f"model.{k}": v for k, v in weights().items()} | {"loss.weights": np.ones(3)})
    assert "loss.weights" in refusal(path) and "--entry model." in refusal(path)
    np.testing.assert_equal(tensors_of(path, entry="model"), weights())


@pytest.mark.parametrize("inferred", [False, True])
def test_any_one_missing_or_misshapen_tensor_is_named(tmp_path, inferred):
    config = arguments(tmp_path, **(HEADS_ONLY | {"static_vars": ["lsm", "z"]} if inferred else {}))
    tensors = weights()
    for name in tensors:
        if name != "encoder.atmos_latents":  # It alone shows latent_levels.
            longer = np.concatenate([tensors[name]] * 2)
            message = refusal(saved(tmp_path, tensors | {name: longer}), config)
            assert f"Tensors misshapen: {name} is {longer.shape} and not {tensors[name].shape}." in message
        rest = {other: array for other, array in tensors.items() if other != name}
        assert f"Tensors missing: {name}." in refusal(saved(tmp_path, rest), config)


@pytest.mark.parametrize(
    ("name", "array", "cause"),
    [
        ("encoder.extra.weight", np.ones(2), "unknown: encoder.extra.weight"),
        ("backbone.encoder_layers.0.blocks.999999999.mlp.fc1.bias", np.ones(32), "unknown: backbone."),
        ("new\nline", np.ones(2), r"unknown: new\nline"),
        ("module.encoder.pos_embed.bias", np.ones(8), "encoder.pos_embed.bias twice"),
        ("encoder.pos_embed.bias", np.ones(8, int), "not floating-point: encoder.pos_embed.bias"),
        ("encoder.pos_embed.bias", np.full(8, np.nan), "NaN or infinite"),
        ("encoder.pos_embed.bias", np.full(8, 1e300), "NaN or infinite"),
        ("encoder.surf_token_embeds.weights.z", np.ones((8, 1, 1, 2, 2)), "misshapen: encoder.surf_token"),
        ("backbone.encoder_layers.0.blocks.0.attn.lora_qkv.loras.0.lora_A", np.ones(2), "missing: backbone."),
        ("encoder.atmos_token_embeds.layers.50.bias", np.ones(2), "level_condition has no weights"),
        ("decoder.surf_heads.2t_mod.weight", np.ones(2), "missing: decoder.surf_heads.2t_mod.bias"),
        ("decoder.level_decoder_alternate.layers.0.2.bias", np.ones(2), "Give separate_perceiver"),
    ],
)
def test_a_wrong_tensor_is_refused(tmp_path, name, array, cause):
    assert cause in refusal(saved(tmp_path, weights() | {name: array}))


def test_tensors_tell_all_but_the_heads_and_levels(tmp_path, converted):
    found = open_torch_model(WEIGHTS, config=arguments(tmp_path, **HEADS_ONLY))
    assert found.description.config == converted.config
    assert converted.config.log_scaled_vars == converted.config.output_only_surf_vars == ("scaled_tp_1h",)
    assert "Give num_heads, encoder_num_heads, decoder_num_heads" in refusal(WEIGHTS, None)
    assert "Pass --variant v1.5-ens" in refusal(WEIGHTS, variant="v1.5")
    assert "no variant v2" in refusal(WEIGHTS, variant="v2")


@pytest.mark.parametrize("variant", VARIANTS)
def test_published_architectures_are_recognised_packed_or_not(variant):
    config = VARIANTS[variant]
    tensors = headers(config)
    embedded = {name: np.broadcast_to(False, tensor.shape) for name, tensor in tensors.items()}
    if config.variable_lead_time:
        older = packed(embedded, config.surf_vars, config.static_vars, config.atmos_vars)
    else:
        older = files.published_layout(embedded, variant)
    old = {
        name.removeprefix("net."): Tensor(None, np.dtype("f4"), 0, array.shape, array.strides)
        for name, array in older.items()
    }
    for layout in (tensors, old):
        assert recognise_variant(layout, {}) == variant.replace("12h", "pretrained")  # Only its name differs.
        inferred, split = infer_config(layout, variant, {})
        assert inferred == config
        assert {k: v.shape for k, v in split.items()} == {k: v.shape for k, v in tensors.items()}

    del tensors["encoder.surf_token_embeds.weights.lsm"]  # Lost, or never there? Only the user knows.
    assert "lsm" in infer_config(tensors, variant, {})[0].static_vars


def test_unusual_sizes_are_read_from_the_tensors(converted):
    config = converted.config.replace(
        embed_dim=12, patch_size=3, max_history_size=3, latent_levels=6, enc_depth=2, dec_depth=3,
        encoder_depths=(2, 1), decoder_depths=(1, 3), mlp_ratio=2.7, dec_mlp_ratio=1.3,
        stabilise_level_agg=True, static_vars=("z", "mine"),
    )  # fmt: skip
    given = {name: getattr(config, name) for name in ("num_heads", "encoder_num_heads", "decoder_num_heads")}
    inferred, _ = infer_config(headers(config), "v1.5-ens", given | {"levels": config.levels})
    assert headers(inferred) == headers(config)
    assert inferred.replace(mlp_ratio=2.7, dec_mlp_ratio=1.3) == config


def test_a_class_that_the_tensors_do_not_show_is_not_guessed(tmp_path):
    with pytest.raises(UserError, match="Pass --variant"):
        recognise_variant(headers(VARIANTS["small"].replace(surf_vars=("msl",))), {})
    for made, claimed in [("pretrained", "v1.5"), ("v1.5", "pretrained")]:
        with pytest.raises(UserError, match=f"variables of {made}, not those of {claimed}"):
            infer_config(headers(VARIANTS[made]), claimed, {})
    path = saved(tmp_path, weights()).rename(tmp_path / "aurora-0.25-12h-pretrained.ckpt")
    assert "Pass --variant 12h" in refusal(path, variant="v1.5-ens")


def test_a_longer_history_gets_zero_weights(tmp_path):
    name = "encoder.atmos_token_embeds.weights.t"
    found = tensors_of(WEIGHTS, arguments(tmp_path, max_history_size=3))[name]
    np.testing.assert_array_equal(found[:, :, :2], weights()[name])
    assert found.shape[2] == 3 and not found[:, :, 2].any()


@pytest.mark.parametrize("timestep", [12, "12h", "12:00:00", "PT12H", {"hours": 12}])
def test_upstreams_arguments_are_understood(tmp_path, timestep):
    path = arguments(
        tmp_path,
        timestep=timestep,
        use_lora=False,
        autocast_dtype="torch.float16",
        positive_surf_vars=[],
        rollout_input_clipping={"q": {"min": 0}, "absent": {"max": 1}},
        surf_stats={"2t": [280, 20]},
        scales={"t_500": 3, "msl": 5},
    )
    path.write_text(path.read_text(), "utf-8-sig")
    found = open_torch_model(WEIGHTS, config=path).description
    assert found.config.timestep_hours == 12
    assert found.config.rollout_input_clipping == (("q", 0, None),)
    assert found.statistics["2t"] == (280, 20)
    assert found.statistics["t_500"] == (pytest.approx(252.9, abs=1), 3)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_lora": True}, "missing: backbone.decoder_layers.0.blocks.0.attn.lora_"),
        ({"level_condition": [500]}, "no weights for the levels [850]"),
        ({"lora_mode": "each"}, "lora_mode is 'each'"),
        ({"lora_mode": "all", "lora_steps": 10**6}, "lora_steps is 1000000"),
        ({"embed_dims": 8}, "Did you mean embed_dim?"),
        ({"embed_dim": 16}, "embed_dim to 16, but the tensors have 8"),
        ({"encoder_depths": [10**9, 1]}, "but the tensors have (1, 1)"),
        ({"max_history_size": 1}, "but the tensors have 2"),
        ({"mlp_ratio": 1e308}, "but the tensors have 4"),
        ({"surf_vars": "2t"}, "should look like"),
        ({"num_heads": True}, "should look like 16"),
        ({"num_heads": 3}, "does not divide"),
        ({"timestep": 21600}, 'should look like "6h"'),
        ({"scales": {"2t": 0}}, "should look like"),
        ({"scales": {"2t": float("nan")}}, "should look like"),
        ({"scales": {"t2m": 20}}, "statistics for t2m"),
        ({"levels": [500, 875]}, "t_875, q_875 is unknown"),
        ({"levels": [50000]}, "not in hPa"),
        ({"atmos_vars": ["t"]}, "decoder.atmos_heads.q.weight"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, changes, cause):
    assert cause in refusal(WEIGHTS, arguments(tmp_path, **changes))


@pytest.mark.parametrize("rounds", [150, pytest.param(4000, marks=pytest.mark.slow)])
def test_fuzzed_checkpoints_convert_or_are_refused(tmp_path, rounds):
    rng, path, index = random.Random(0), tmp_path / "fuzzed.ckpt", files.index_of(LIGHTNING)
    config, outcomes = arguments(tmp_path, **HEADS_ONLY), set()
    for _ in range(rounds):
        path.write_bytes(files.with_index(LIGHTNING, files.mutated(index, rng)))
        try:
            outcomes.add(len(tensors_of(path, config)))
        except UserError as error:
            assert str(error).isprintable()
            outcomes.add(str(error))
    assert len(weights()) in outcomes and len(outcomes) > 5


def test_the_command_reports_what_it_did_and_overwrites_only_models(tmp_path, capsys):
    model = tmp_path / "new" / "model"
    command = ["convert", str(WEIGHTS), str(model), "--config", str(ARGUMENTS), "--variant", "V1.5-ENS"]
    assert main(command) == 0
    said = capsys.readouterr().err
    assert f"{sum(array.size for array in weights().values()):,} parameters" in said
    assert "lacks the static fields lsm, z" in said
    assert main(command) == 1 and "--overwrite" in capsys.readouterr().err
    assert main([*command, "--overwrite"]) == 0
    (hidden := model / ".git").mkdir()
    assert main([*command, "--overwrite"]) == 1 and "would delete" in capsys.readouterr().err
    hidden.rmdir()
    (model / "metrics.jsonl").touch()
    assert main([*command, "--overwrite"]) == 1 and "would delete" in capsys.readouterr().err
    assert (model / "metrics.jsonl").exists()


def test_a_failed_conversion_keeps_the_old_model(tmp_path):
    model = convert(WEIGHTS, tmp_path / "out" / "model", config=ARGUMENTS)
    spoilt = saved(tmp_path, weights() | {"encoder.pos_embed.bias": np.full(8, np.nan)})
    with pytest.raises(UserError, match="NaN"):
        convert(spoilt, model.path, config=ARGUMENTS, overwrite=True)
    assert list(model.path.parent.iterdir()) == [model.path]
    np.testing.assert_equal(state_dict(model.load_params()), weights())


@pytest.mark.parametrize(("name", "variant"), [("era5_tiny", "v1.5"), ("era5_tiny_ens", "v1.5-ens")])
def test_really_trained_checkpoints_are_understood(shared, name, variant):
    folder = shared / "reference"
    found = open_torch_model(
        folder / f"{name}.ckpt", config=folder / "era5_tiny.json", static=folder / "era5_tiny_static.pickle"
    )
    assert found.variant == variant
    assert found.description.grid.shape == (73, 144)
    assert found.description.statistics["vo_850"] == (0, 4.5e-05)
    assert json.loads((folder / "era5_tiny.json").read_text())["levels"] == [*found.description.config.levels]
    assert not found.read(("encoder", "scale_embed", "kernel"))[0].any()  # Zeroed when they were recorded.
