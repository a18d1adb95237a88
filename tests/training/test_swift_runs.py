"""Swift's three stages as they are typed: what they learn, what they leave, and how they hand on."""

import jax
import numpy as np
import pytest
import xarray as xr

import aurora_jax
from aurora_jax import mesh
from aurora_jax.channels import Channel
from aurora_jax.checkpoints.folder import RAW, ModelDescription, open_model, save_model
from aurora_jax.grid import Grid
from aurora_jax.swift import SwiftConfig
from aurora_jax.swift.config import LEVELS
from aurora_jax.training import command
from aurora_jax.training.groups import by_path, selects
from aurora_jax.training.loop import Loop
from aurora_jax.training.plan import plan
from aurora_jax.training.recipe import new_recipe
from aurora_jax.training.runs import train_step
from aurora_jax.training.settings import Conduct
from aurora_jax.training.stages import STAGES
from tests.training.small import GRID, assert_same_run, cut_back, every, launch, losses, stage, weather
from tests.training.test_samples import recipe

pytestmark = pytest.mark.usefixtures("quick_compiles")

CHANNELS = [Channel("msl"), Channel("t", 850)]
SWIFT_STAGES = ["swift_diffusion", "swift_consistency", "swift_finetune"]
QUICK = ["--batch", 2, "--validation-samples", 2, "--validate", "2024-01-09/2024-01-10"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("weather") / "weather.nc"
    fields = weather(CHANNELS, grid=Grid.regular(9, 16))
    fields["land_sea_mask"] = ("latitude", "longitude"), np.random.default_rng(0).random((9, 16))
    fields.to_netcdf(path)
    return path


def run(tmp_path_factory, *arguments):
    out = tmp_path_factory.mktemp("runs") / "run"
    assert stage(*arguments, "--out", out) == 0
    return out


@pytest.fixture(scope="module")
def diffusion(data, tmp_path_factory):
    options = (
        "--size tiny --architecture embed_dim=32 depth=1 --steps 200 --rate 1e-2 --condition-dropout 0.1"
    )
    return run(tmp_path_factory, "swift_diffusion", "--data", data, *QUICK, *options.split(), *seldom(200))


@pytest.fixture(scope="module")
def distilling(data, diffusion):
    """Into a new and narrower student."""
    options = "--size tiny --architecture embed_dim=24 depth=1 --steps 200 --rate 1e-2 --ema-half-life 20"
    return [
        "swift_consistency",
        "--data",
        data,
        "--teacher",
        diffusion,
        *QUICK,
        *options.split(),
        *seldom(180),
    ]


@pytest.fixture(scope="module")
def distilled(distilling, tmp_path_factory):
    return run(tmp_path_factory, *distilling)


def seldom(steps):
    return ["--checkpoint-every", steps]


def test_diffusion_learns_and_distilling_brings_its_skill_to_one_evaluation(diffusion, distilled):
    for folder, evaluations in (diffusion, 39), (distilled, 1):
        (_, first), *_, (_, last) = losses(folder, "validation_loss")
        assert last < min(0.8 * first, 0.6 * losses(folder, "persistence_loss")[0][1])
        assert open_model(folder).config.network_evaluations == evaluations
    assert open_model(distilled).origin["examples"] == 2 * 200


def test_the_residuals_are_measured_on_the_training_period(diffusion, data):
    with xr.open_dataset(data) as fields:
        seen = fields.mean_sea_level_pressure[:32].to_numpy().astype(float)
    for steps in 1, 2, 4:
        expected = (seen[steps:] - seen[:-steps]).std()
        assert open_model(diffusion).statistics[f"msl/{6 * steps}h"] == pytest.approx((0, expected), rel=0.01)


def test_a_run_resumes_bit_for_bit_with_its_average_and_its_teacher(distilling, distilled, tmp_path):
    cut_back(distilled, tmp_path / "run", 180)
    assert stage(*distilling, "--out", tmp_path / "run") == 0
    assert_same_run(tmp_path / "run", distilled)


def test_a_run_does_not_resume_under_a_teacher_with_other_weights(
    distilling, distilled, diffusion, tmp_path, capsys
):
    cut_back(distilled, tmp_path / "run", 180)
    stored = open_model(diffusion)
    other = save_model(
        tmp_path / "other", stored, jax.tree.map(lambda leaf: leaf * 1.1, stored.load_params())
    )
    original = stored.checkpoint.rename(tmp_path / "original")
    other.checkpoint.rename(stored.checkpoint)
    try:
        assert stage(*distilling, "--out", tmp_path / "run") == 1
    finally:
        stored.checkpoint.rename(other.checkpoint)
        original.rename(stored.checkpoint)
    assert "has other weights than when this run began" in capsys.readouterr().err
    assert open_model(tmp_path / "run").step == 180


def test_the_next_stage_goes_on_from_the_raw_weights_and_keeps_the_average(distilled, data):
    stored = open_model(distilled)
    average, raw = stored.load_params(), stored.load_params(item=RAW)
    assert np.abs(average["head"]["kernel"] - raw["head"]["kernel"]).max() > 1e-5
    given = {"data": [str(data)], "from_": str(distilled), "validate": "2024-01-09/2024-01-10"}
    made = new_recipe(STAGES["swift_finetune"], given, 1, print)
    state = made.first_state(train_step(made.model, made.model.compute, made.brief, Conduct()))
    jax.tree.map(np.testing.assert_array_equal, jax.device_get((state.params, state.average)), (raw, average))


def test_fine_tuning_adapters_through_a_curriculum_changes_nothing_else_and_forecasts(
    distilled, data, tmp_path_factory
):
    options = ["--steps", 150, "--curriculum", "1=1,2=4", "--lora", 2, "--rate", 1e-2, *seldom(150)]
    tuned = run(tmp_path_factory, "swift_finetune", "--data", data, "--from", distilled, *QUICK, *options)
    (_, first), *_, (_, last) = losses(tuned, "validation_loss")
    assert last < first
    before, after = (by_path(open_model(folder).load_params()) for folder in (distilled, tuned))
    assert all(leaf.any() if "lora" in path else (leaf == before[path]).all() for path, leaf in after.items())
    forecast = aurora_jax.load(tuned).forecast(data, "2024-01-09", "6h", members=2)
    assert open_model(tuned).origin["examples"] == 2 * (200 + 150)
    assert forecast.attrs["network_evaluations"] == 1
    assert forecast.mean_sea_level_pressure.std("number").mean() > 0


def test_a_converted_model_gains_a_field_and_the_statistics_that_it_lacks(distilled, tmp_path):
    """As the published one may, it has only the 6 h step's, and does not say how long it was trained."""
    stored = open_model(distilled)
    known = {key: pair for key, pair in stored.statistics.items() if not key.endswith(("/12h", "/24h"))}
    save_model(tmp_path / "model", ModelDescription(stored.config, known, stored.grid), stored.load_params())
    fields = weather([*CHANNELS, Channel("2t")], every(6, 60), stored.grid)
    fields["land_sea_mask"] = ("latitude", "longitude"), stored.static_fields["lsm"]
    given = {"from_": str(tmp_path / "model"), "add_variables": ["2t"], "freeze": ["base"], "steps": 100}
    made = recipe("swift_finetune", fields, tmp_path=tmp_path, **given)
    assert known.items() < made.description.statistics.items()
    assert made.description.statistics["msl/24h"] == pytest.approx(stored.statistics["msl/24h"], rel=0.1)
    assert made.description.statistics["2t/12h"][1] > 0
    trained = {path for path in by_path(made.first_parameters()) if not selects(made.settings.freeze, path)}
    assert trained == {"patch_embed/kernel", "head/kernel"}
    # Its average goes on, with a half-life that lets so short a run show in it.
    assert made.samples_before > 10**8
    assert made.settings.ema_half_life == made.settings.samples / 10


def test_a_curriculums_samples_are_rollouts_of_their_own_step(tmp_path):
    fields = weather(CHANNELS, every(6, 80))
    made = recipe("swift_finetune", fields, tmp_path=tmp_path, size="tiny", steps=10, batch=3, turn=0)
    samples = list(made.samples())
    assert [len(sample.targets) for sample in samples[::3]] == [1, 1, 1, 2, 2, 2, 3, 3, 4, 8]
    assert {sample.lead_hours for sample in samples} == {6, 12, 24}
    assert [sample.seen for sample in samples] == [3 * (number // 3) for number in range(30)]
    for sample in samples:
        times = every(int(sample.lead_hours), len(sample.targets) + 1, sample.start)
        found = made.model.normalisation(CHANNELS).denormalise(np.concatenate([sample.state, sample.targets]))
        np.testing.assert_allclose(
            found[:, 0], fields.mean_sea_level_pressure.sel(time=times)[:, :16], rtol=1e-6
        )
        assert times[-1] <= made.times.train[-1]


@pytest.mark.parametrize(
    ("shape", "count", "hours", "patch", "width", "steps"),
    [
        ((73, 144), 2, 6, 4, 96, (6, 12, 24)),
        ((181, 360), 1, 12, 6, 96, (12, 24)),
        ((32, 64), 13, 48, 2, 128, (48,)),
        ((11, 13), 1, 4, 1, 96, (12, 24)),
    ],
)
def test_the_architecture_suits_the_data(shape, count, hours, patch, width, steps, tmp_path):
    channels = [Channel("t", level) for level in LEVELS[:count]]
    fields = weather(channels, every(hours, 16), Grid.regular(*shape))
    config = recipe("swift_consistency", fields, tmp_path=tmp_path, size="tiny").model.config
    assert (config.patch_size, config.embed_dim, config.step_hours) == (patch, width, steps)
    assert min(config.window_size) > 1


def test_at_full_size_the_authors_fields_are_picked_out_and_brought_to_their_grid(tmp_path):
    fields = weather([Channel("tcc"), *SwiftConfig().channels], every(6, 8), GRID)
    for name in "land_sea_mask", "geopotential_at_surface", "soil_type":
        fields[name] = ("latitude", "longitude"), np.random.default_rng(0).random(GRID.shape)
    fields.to_netcdf(tmp_path / "era5.nc")
    seen = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("aurora_jax.training.runs.Loop", lambda made, *_: seen.append(made) or exit())
        words = command.real_command(STAGES["swift_consistency"], "1").split()[3:]
        words = [tmp_path / "era5.nc" if word == "arco-era5" else word for word in words]
        with pytest.raises(SystemExit):
            stage(
                "swift_consistency",
                *words,
                "--train",
                2024,
                "--validate",
                "2024-01-02T12/2025",
                "--out",
                tmp_path / "run",
            )
    assert seen[0].model.config == SwiftConfig()
    np.testing.assert_allclose(seen[0].model.grid.lat[::-1], -89.296875 + 1.40625 * np.arange(128))


def test_a_plan_counts_the_average_and_the_teacher_and_no_moments_of_what_is_frozen(diffusion):
    made = plan(STAGES["swift_consistency"], mesh.MeshShape().build(), teacher=str(diffusion), lora=2)
    adapters = 4 * 2 * (32 + 96 + 32 + 32)
    assert made.memory["weights"] == made.memory["teacher's weights"] + adapters
    assert made.memory["average of the weights"] == adapters
    assert made.memory["optimiser state"] == 2 * adapters + 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("swift_finetune", "runs/swift_consistency is not a finished run"),
        ("swift_finetune --from DIFFUSION", "Distil it first"),
        ("swift_finetune --from AURORA", "names a model of Aurora"),
        ("stage1 --from DISTILLED", "Its stages are swift_diffusion"),
        ("swift_finetune --from DISTILLED --curriculum 2", "takes ROLLOUT=SAMPLES"),
        ("swift_finetune --from DISTILLED --curriculum 1=1 --rollout 2", "only one of them"),
        ("swift_finetune --from DISTILLED --rollout 40", "a sample of 240 h"),
        ("swift_finetune --from DISTILLED --members 1", "at least two members"),
        ("swift_finetune --from DISTILLED --freeze", "no parameter to train"),
        ("swift_finetune --from DISTILLED --data OTHER_GRID", "tied to a 9 × 16 grid"),
        ("swift_consistency --teacher DISTILLED", "not a diffusion model"),
        ("swift_consistency --teacher DIFFUSION --leads 18", "no steps of 18 h"),
        ("swift_consistency --teacher DIFFUSION --size tiny --out DIFFUSION", "which it starts from"),
        ("swift_consistency --size tiny --condition-dropout 1", "condition_dropout is 1"),
        ("swift_consistency --size tiny --leads 0", "step_hours"),
        ("swift_consistency --size tiny --architecture window_size=3,3", "do not tile"),
        ("swift_consistency --size tiny --architecture window_size=3", "wrong kind"),
        ("swift_consistency --size tiny --architecture grid_shape=4,8", "--regrid conservative"),
        ("swift_consistency --size tiny --mesh 1x1x3", "do not split evenly"),
        ("swift_consistency --size tiny --betas 0.9", "two numbers"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(
    arguments, message, data, diffusion, distilled, model_folder, weather_file, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(Loop, "run")
    names = {
        "DIFFUSION": diffusion,
        "DISTILLED": distilled,
        "AURORA": model_folder,
        "OTHER_GRID": weather_file,
    }
    words = [names.get(word, word) for word in arguments.split()]
    assert stage(*words, *["--data", data] * ("--data" not in words)) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.slow
@pytest.mark.parametrize("name", SWIFT_STAGES)
def test_a_rehearsal_learns_on_a_mesh(name, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    with launch(name, "--mesh", "2x2x2", "--out", tmp_path / "run") as process:
        assert "8 virtual CPU devices" in process.communicate()[1].splitlines()[0]
    assert process.returncode == 0
    (_, first), *_, (_, last) = losses(tmp_path / "run", "validation_loss")
    assert last < min(first, losses(tmp_path / "run", "persistence_loss")[0][1])


@pytest.mark.slow
@pytest.mark.parametrize("name", SWIFT_STAGES)
def test_the_full_model_is_planned(name):
    assert "225,980,976 parameters" in str(plan(STAGES[name], mesh.MeshShape(2, 2).build()))
