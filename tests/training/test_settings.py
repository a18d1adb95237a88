import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from aurora_jax.checkpoints.names import torch_name
from aurora_jax.errors import UserError
from aurora_jax.model import parameter_shapes
from aurora_jax.swift import SwiftConfig
from aurora_jax.training import command
from aurora_jax.training.defaults import choose_settings
from aurora_jax.training.groups import with_groups
from aurora_jax.training.loop import Loop
from aurora_jax.training.optimiser import Optimiser
from aurora_jax.training.recipe import optimiser_for
from aurora_jax.training.runs import with_whole_paths
from aurora_jax.training.settings import Settings
from aurora_jax.training.stages import STAGES
from tests.training.small import CONFIG, stage

TABLE_2 = {
    "stage1": (32, 3.76e6, 5e-5, "cosine", 2e-4, 1, 1, 13, 0.1),
    "stage1a": (8, 376e3, 3e-6, "constant", None, 2, 1, 0, 0.1),
    "stage1b": (8, 26e3, 3e-6, "constant", None, 2, 1, 0, 0),
    "stage2": (32, 1.9e6, 5e-5, "cosine", 2e-4, 1, 2, 13, 0),
    "stage2a": (32, 128e3, 5e-6, "constant", None, 4, 2, 0, 0),
    "stage2b": (24, 26e3, 3e-6, "constant", None, 4, 2, 0, 0),
}


def settings(name, groups=1, **given):
    """For a published model on real data."""
    return choose_settings(STAGES[name], given, {"variant": "v1.5"}, groups, rehearsal=False)


@pytest.mark.parametrize("name", TABLE_2)
def test_the_defaults_are_table_2(name):
    s, (gpus, samples, *rest) = settings(name), TABLE_2[name]
    assert (s.batch, s.steps) == (gpus, np.ceil(samples / gpus))
    assert [s.rate, s.schedule, s.special_rate, s.rollout, s.members, len(s.leads), s.drop_path] == rest
    assert s.stop_gradient == (name in ("stage2a", "stage2b"))


def test_one_setting_carries_those_that_follow_from_it():
    assert settings("stage2", batch=64).steps == 29_688
    assert (settings("stage2").warmup, settings("stage2", steps=200).warmup) == (1000, 20)
    assert settings("stage2", rate=1e-3).special_rate == pytest.approx(4e-3)
    assert settings("stage2", rate=1e-3, special_rate=1e-5).special_rate == 1e-5
    assert settings("stage2", rollout=2).leads == ()
    assert (settings("stage2b", groups=32).batch, settings("stage2b", groups=32).steps) == (32, 813)


@pytest.mark.parametrize("name", [*TABLE_2, "swift_finetune"])
def test_what_a_run_adds_gets_a_rate_at_which_it_can_learn(name):
    def rates(new, **given):
        optimiser = optimiser_for(with_groups(settings(name, undecayed=(), **given), CONFIG, new))
        added = flatten_dict(new.parameter_shapes()).keys() - flatten_dict(CONFIG.parameter_shapes())
        return {optimiser.highest_rate("/".join(path)) for path in added}

    assert rates(CONFIG.replace(atmos_vars=("z", "t", "w")), add_variables=["w"]) == {2e-4}
    assert rates(CONFIG.replace(use_lora=True), lora=8) == {2e-4}
    assert rates(CONFIG.replace(use_lora=True), lora=8, rate=1e-5) == {1e-5}


def special_in_upstreams_names(name, old, new):
    optimiser = optimiser_for(with_groups(settings(name), old, new))
    paths = flatten_dict(parameter_shapes(new))
    return {torch_name(p): optimiser.highest_rate("/".join(p)) == 2e-4 for p in paths}


def test_stage_1_favours_surface_time_norm_and_new_weights():
    found = special_in_upstreams_names("stage1", CONFIG, CONFIG.replace(atmos_vars=("z", "t", "w")))
    words = (
        "surf_token_embeds",
        "surf_heads",
        "time_embed",
        "time_mlp",
        "norm",
        ".layers.0.2.",
        ".layers.0.3.",
    )
    for name, special in found.items():
        new = name.endswith("weights.w") or "atmos_heads.w." in name
        assert special == (new or any(word in name for word in words)), name


def test_stage_2_favours_the_noise_and_the_backbones_norms():
    for name, special in special_in_upstreams_names(
        "stage2", CONFIG, CONFIG.replace(stochastic=True)
    ).items():
        words = "noise_mlp", "context_down", "norm"
        assert special == (name.startswith("backbone") and any(word in name for word in words)), name


def test_the_optimiser_is_adamw_with_each_groups_rate_on_a_warm_cosine():
    optimiser = Optimiser(0.1, 12, "cosine", 2, 0.4, special=("b",), freeze=("c",), weight_decay=0.05)
    transformation, random = optimiser.transformation(), np.random.default_rng(0)
    update = jax.jit(transformation.update)
    params = {name: np.ones(3, np.float32) for name in "abc"}
    state, expected, m, v = transformation.init(params), np.ones((3, 3)), 0, 0
    for step in range(12):
        g = random.standard_normal((3, 3), np.float32)
        updates, state = update(dict(zip("abc", g, strict=True)), state, params)
        params = {name: params[name] + np.asarray(updates[name]) for name in params}
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        share = (step + 1) / 2 if step < 2 else (1 + np.cos(np.pi * (step - 2) / 10)) / 2
        adam = m / (1 - 0.9 ** (step + 1)) / (np.sqrt(v / (1 - 0.999 ** (step + 1))) + 1e-8)
        expected -= share * np.array([[0.1], [0.4], [0]]) * (adam + 0.05 * expected)
    np.testing.assert_allclose([*params.values()], expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_muon_moves_a_hidden_matrix_along_its_gradients_singular_vectors_and_the_rest_as_adam(shape):
    gradient = np.random.default_rng(0).standard_normal(shape, np.float32)
    params = {"backbone": {"blocks_0": {"qkv": {"kernel": 0 * gradient}, "norm1": {"kernel": 0 * gradient}}}}
    muon = Optimiser(1.0, 1, muon=True).transformation()
    updates = jax.jit(muon.update)(jax.tree.map(lambda _: gradient, params), muon.init(params), params)[0]
    left, _, right = np.linalg.svd(gradient, full_matrices=False)
    along = -left.T @ updates["backbone"]["blocks_0"]["qkv"]["kernel"] @ right.T / (0.2 * 48**0.5)
    np.testing.assert_allclose(along, np.diag(np.diag(along)), atol=1e-3)
    np.testing.assert_allclose(np.diag(along), 1, atol=0.35)
    np.testing.assert_allclose(
        updates["backbone"]["blocks_0"]["norm1"]["kernel"], -np.sign(gradient), atol=1e-3
    )


@pytest.mark.parametrize("pattern", ["noise", "backbone/nothing", "("])
def test_a_pattern_that_selects_nothing_is_refused(pattern):
    chosen = settings("stage1", freeze=[pattern])
    if pattern == "noise":  # A model may be without it.
        assert with_groups(chosen, None, CONFIG).freeze == ("noise",)
    else:
        with pytest.raises(UserError, match="matches no parameter"):
            with_groups(chosen, None, CONFIG)


@pytest.mark.parametrize(("config", "group"), [(CONFIG, "blocks"), (SwiftConfig(), "backbone")])
def test_a_group_of_the_other_architecture_is_refused(config, group):
    with pytest.raises(UserError, match=f"--freeze {group} matches no parameter"):
        with_groups(Settings(freeze=(group,)), None, config)


def test_from_python_one_value_needs_no_list():
    given = with_whole_paths({"data": "arco-era5", "variables": "msl", "leads": 6, "size": "tiny"})
    assert given == {"data": ["arco-era5"], "variables": ["msl"], "leads": [6], "size": "tiny"}


@pytest.mark.parametrize("name", TABLE_2)
def test_the_real_command_that_a_rehearsal_prints_can_be_typed(name, monkeypatch):
    seen = []
    monkeypatch.setattr(command, "_run", lambda _, arguments: seen.append(arguments))
    stage(name, *command.real_command(STAGES[name], None).split()[3:])
    analyses = name.endswith("b")
    assert seen[0].data == ["weatherbench2-hres-t0"] * analyses + ["arco-era5"]
    assert seen[0].train == ("2018/2023" if analyses else "1981/2023")
    assert np.prod([*map(int, seen[0].mesh.split("x"))]) == TABLE_2[name][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--steps 0", "--steps is 0"),
        ("--rate nan", "--rate is nan"),
        ("--size huge", "Choose from tiny, small, full"),
        ("--size tiny --from MODEL", "only one"),
        ("", "runs/stage1 is not a finished run"),
        ("--from nowhere", "There is no model nowhere"),
        ("--from MODEL --mesh 8y4", "is not DxF"),
        ("--from MODEL --mesh 2x2 --batch 6", "must divide the batch"),
        ("--from MODEL --mesh 1x1x3", "do not split evenly"),
        ("--from MODEL --micro-batch 5", "does not divide"),
        ("--from MODEL --train 1999", "outside the data"),
        (
            "--from MODEL --train 2024-01-01T00/2024-01-01T06 --validate 2024-01-05/2024-01-09",
            "no whole sample",
        ),
        ("--from MODEL --train 2024-01-02 --validate 2024", "leaves nothing"),
        ("--from MODEL --add-variables rain", "no variable rain"),
        ("--from MODEL --output-only 2t", "not among the variables being added"),
        ("--from MODEL --variable-weights msl=-1", "weight of at least 0"),
        ("--from MODEL --rollout 2 --leads 3h", "Leave out --leads"),
        ("--from MODEL --leads 1h,3h", "cannot supply --leads 1, 3 h"),
        ("--from MODEL --drop-path 1", "drop_path is 1"),
        ("--from MODEL --out MODEL", "not a training run"),
        ("--size tiny --architecture width=3", "cannot set width"),
        ("--size tiny --architecture embed_dim=wide", "not a number"),
        ("--from MODEL --coordinator localhost:1", "together"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(
    arguments, message, weather_file, model_folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(Loop, "run")
    assert (
        stage("stage2", "--data", weather_file, *arguments.replace("MODEL", str(model_folder)).split()) == 1
    )
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
