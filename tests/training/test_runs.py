"""Whole runs: what they leave, and that they survive kills, other meshes and bad numbers."""

import contextlib
import dataclasses
import errno
import json
import os
import shutil
import signal
import socket
import time
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboardX.record_writer import RecordWriter

import aurora_jax
from aurora_jax import outputs
from aurora_jax.channels import Channel
from aurora_jax.checkpoints.folder import latest_step, open_model
from aurora_jax.errors import UserError
from aurora_jax.forecast.forecaster import Forecaster
from aurora_jax.training import loop, plan
from aurora_jax.training.log import read_metrics
from aurora_jax.training.stages import STAGES
from aurora_jax.training.step import TrainStep
from tests.training.small import (
    assert_same_gradients,
    assert_same_run,
    cut_back,
    launch,
    losses,
    saved,
    stage,
    weather,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")

STEPS = 60


@pytest.fixture(scope="module")
def command(weather_file, model_folder):
    """Stage 2 from a deterministic model, with drop path and turning, so that all that is random is on."""
    options = f"--steps {STEPS} --batch 2 --rate 3e-3 --drop-path 0.2 --turn 0.5 --checkpoint-every 10"
    return ["stage2", "--data", weather_file, "--from", model_folder, *options.split()]


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "unbroken"
    assert stage(*command, "--out", run, "--keep", 9) == 0
    return run


def wait_for_step(process, run, step):
    while not any(record["step"] >= step for record in read_metrics(run)):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def flip_a_bit(folder):
    """In the last value of a large array, found by its bytes: Orbax lays its files out anew each time."""
    checkpoint = next(path for path in folder.parents if path.parent.name == "checkpoints")
    files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    arrays = sorted(saved(checkpoint.parents[1], checkpoint.name).values(), key=np.size, reverse=True)
    ends = (array.tobytes()[-16:] for array in arrays if array.all())
    file, end = next((file, end) for end in ends for file, data in files.items() if end in data)
    file.write_bytes(files[file].replace(end, end[:-1] + bytes([end[-1] ^ 1])))


def test_a_run_learns_logs_and_forecasts_an_ensemble(unbroken, weather_file):
    validations = losses(unbroken, "validation_loss")
    assert [step for step, _ in validations] == [*range(0, STEPS + 1, 10)]
    assert validations[-1][1] < 0.5 * validations[0][1]
    assert [step for step, _ in losses(unbroken, "data_wait")] == [*range(1, STEPS + 1)]
    events = EventAccumulator(str(unbroken / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == losses(unbroken)
    assert (unbroken / "loss.png").read_bytes().startswith(b"\x89PNG")
    forecast = aurora_jax.load(unbroken).forecast(weather_file, "2024-01-09", "6h", members=2)
    assert forecast["2m_temperature"].std("number").mean() > 0


def test_a_lead_that_training_never_saw_is_refused(unbroken, weather_file):
    stored = open_model(unbroken)
    model = Forecaster(dataclasses.replace(stored, origin={"leads": [0, 3, 6, 12]}))
    assert model.forecast(weather_file, "2024-01-09", "6h", every="3h").sizes["prediction_timedelta"] == 2
    with pytest.raises(UserError, match="leads of 0, 3, 6, 12 h, and this forecast needs 2 h"):
        model.forecast(weather_file, "2024-01-09", "12h", every="2h")
    model = Forecaster(dataclasses.replace(stored, origin={"leads": [2, 4]}))
    with pytest.raises(UserError, match="needs 6 h"):  # to be fed back, though it is never saved
        model.forecast(weather_file, "2024-01-09", "8h", every="4h")


def test_persistence_is_scored_on_the_validation_samples(unbroken, weather_file):
    with xr.open_dataset(weather_file) as data:
        change = abs(data["2m_temperature"][-3:, :16].diff("time")).mean()
    expected = float(change) / open_model(unbroken).statistics["2t"][1]
    assert losses(unbroken, "persistence/2t")[0][1] == pytest.approx(expected, rel=1e-4)


def test_a_finished_run_says_so_and_no_other_command_touches_it(command, unbroken, capsys):
    before = {path: path.stat().st_mtime_ns for path in unbroken.rglob("*")}
    assert stage(*command, "--out", unbroken, "--seed", 0) == 0
    assert "already finished" in capsys.readouterr().err
    for arguments, message in [
        ([*command, "--rate", 1], "its --rate is 0.003, not 1.0"),
        (["stage2a", *command[1:]], "it is of stage2"),
        (["stage2"], "it was given --data"),
        ([*command, "--from", unbroken, "--overwrite"], "which it starts from"),
    ]:
        assert stage(*arguments, "--out", unbroken) == 1
        assert message in capsys.readouterr().err
    with outputs.exclusive(unbroken):
        assert stage(*command, "--out", unbroken, "--overwrite") == 1
    assert "Another run is writing" in capsys.readouterr().err
    assert before == {path: path.stat().st_mtime_ns for path in unbroken.rglob("*")}


def test_the_same_command_is_recognised_after_its_starting_model_is_gone(
    command, unbroken, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    record = shutil.copytree(unbroken, tmp_path / "run") / "run.json"
    record.write_text(record.read_text().replace(str(command[4]), str(tmp_path / "deleted")))
    assert stage(*command, "--from", "deleted", "--out", "run") == 0
    assert stage(*command, "--from", "another", "--out", "run") == 1
    assert "its --from is" in capsys.readouterr().err


def test_the_stage_before_is_never_overwritten_and_is_what_a_plan_starts_from(
    unbroken, weather_file, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    before = shutil.copytree(unbroken, tmp_path / "runs" / "stage2")
    assert stage("stage2a", "--data", weather_file, "--steps", 1, "--out", before, "--overwrite") == 1
    assert "which it starts from" in capsys.readouterr().err
    assert latest_step(before) == STEPS
    config = plan._design(STAGES["stage2a"], {"data": [str(weather_file)]}, 1)[1]
    assert config.parameter_shapes() == open_model(before).config.parameter_shapes()


def test_a_run_of_a_later_release_is_refused(command, unbroken, tmp_path, capsys):
    cut_back(unbroken, tmp_path / "run", 10)
    record = tmp_path / "run" / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 99}))
    assert stage(*command, "--out", tmp_path / "run") == 1
    assert "Upgrade aurora-jax" in capsys.readouterr().err


def test_sigterm_saves_and_after_sigkill_a_run_ends_bit_for_bit(command, unbroken, tmp_path, monkeypatch):
    run = tmp_path / "run"
    with launch(*command, "--out", run) as process:
        wait_for_step(process, run, 31)  # The checkpoint of step 30 is being written.
        process.kill()
    assert latest_step(run) in (20, 30, 40)

    call, calls = TrainStep.__call__, []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        return call(*arguments)

    monkeypatch.setattr(TrainStep, "__call__", interrupted)
    resumed = latest_step(run)
    assert stage(*command, "--out", run) == 128 + signal.SIGTERM
    assert latest_step(run) == resumed + 3
    assert stage(*command, "--out", run) == 0
    assert_same_run(run, unbroken)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["50", "60"]


@pytest.mark.slow
def test_sigkill_at_many_moments(command, unbroken, tmp_path):
    """While the folder is first written, and then at random within steps, saves and deletions."""
    run, random = tmp_path / "run", np.random.default_rng(0)
    arguments = [*command, "--out", run, "--checkpoint-every", 2, "--keep", 1]
    for moment in range(12):
        with launch(*arguments) as process:
            while moment == 0 and not run.exists():
                time.sleep(0.001)
            if moment:
                wait_for_step(process, run, 4 * moment)
                time.sleep(random.uniform(0, 0.6))
            process.kill()
    assert latest_step(run) < STEPS
    assert stage(*arguments) == 0
    assert_same_run(run, unbroken)


def free_port():
    """Among those that JAX derives from a Slurm job's number."""
    for port in range(61_440 + os.getpid() % 4000, 2**16):
        with socket.socket() as free, contextlib.suppress(OSError):
            free.bind(("localhost", port))
            return port


@pytest.mark.parametrize("launcher", ["addresses", pytest.param("slurm", marks=pytest.mark.slow)])
def test_two_real_processes_resume_one_devices_run_with_its_gradients(launcher, command, unbroken, tmp_path):
    """The parameters are split between them, and each reads one sample. SIGTERM to one stops both.

    Adam's first moment is a running mean of the raw gradients, so it shows any difference in them.
    """
    run = tmp_path / "run"
    cut_back(unbroken, run, 40)
    (run / "metrics.jsonl").write_text("")
    port, arguments = free_port(), [*command, "--out", run, "--mesh", "1x2", "--keep", 9]
    environment = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}

    def process(number):
        if launcher == "addresses":
            cluster = ["--coordinator", f"localhost:{port}", "--processes", 2, "--process-id", number]
            return launch(*arguments, *cluster, env=environment)
        job = {"JOB_ID": port, "STEP_NODELIST": "localhost", "NTASKS": 2, "STEP_NUM_TASKS": 2}
        job |= {"PROCID": number, "LOCALID": number}
        return launch(
            *arguments, env=environment | {f"SLURM_{key}": str(value) for key, value in job.items()}
        )

    with process(0) as first, process(1) as second:
        try:
            wait_for_step(first, run, 50)
            second.terminate()
            messages = [process.communicate(timeout=300)[1] for process in (first, second)]
        finally:
            first.kill()
            second.kill()
    assert first.returncode == second.returncode == 128 + signal.SIGTERM, messages
    assert 50 < latest_step(run) < STEPS
    found, expected = saved(run, 50), saved(unbroken, 50)
    moments = [{k: v for k, v in each.items() if k.startswith("first")} for each in (found, expected)]
    assert_same_gradients(*moments, tolerance=5e-3)  # Ten steps let rounding grow.
    np.testing.assert_allclose(losses(run)[:10], losses(unbroken)[40:50], rtol=1e-4)
    np.testing.assert_allclose(
        losses(run, "validation_loss"), losses(unbroken, "validation_loss")[5:6], rtol=1e-4
    )
    open_model(run / "checkpoints/50").load_params()  # NumPy's sum is that of the two processes.
    flip_a_bit(run / "checkpoints/50/state/ocdbt.process_1")
    with pytest.raises(UserError, match="checksum"):
        open_model(run / "checkpoints/50").load_params()


def test_a_run_that_turns_non_finite_stops_and_keeps_its_last_good_checkpoint(
    command, unbroken, tmp_path, monkeypatch, capsys
):
    run = tmp_path / "run"
    cut_back(unbroken, run, 20)
    place = TrainStep.place
    monkeypatch.setattr(TrainStep, "place", lambda self, b: place(self, b._replace(state=b.state * np.nan)))
    assert stage(*command, "--out", run) == 1
    assert "The checkpoint of step 20 is untouched" in capsys.readouterr().err
    assert losses(run)[20:] == [(21 + step, None) for step in range(loop.MOST_BAD_STEPS)]
    jax.tree.map(np.testing.assert_array_equal, saved(run), saved(unbroken, 20))


def test_a_short_run_without_one_finite_step_does_not_finish(command, tmp_path, monkeypatch, capsys):
    step = TrainStep.__call__

    def never_applied(*arguments):
        state, metrics = step(*arguments)
        return state, metrics._replace(applied=np.False_)

    monkeypatch.setattr(TrainStep, "__call__", never_applied)
    monkeypatch.setattr(loop, "MOST_BAD_STEPS", STEPS + 1)
    assert stage(*command, "--out", tmp_path / "run") == 1
    assert f"were not finite at step {STEPS}. Nothing was saved" in capsys.readouterr().err


def test_a_run_that_release_0_1_0_began_goes_on_as_it_did_there(tmp_path, monkeypatch):
    """The archive has that release's checkpoint of step 4, and its log of all 8 steps."""
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(Path(__file__).with_name("run_format_1.tar.xz"), filter="data")
    run, data = tmp_path / "run", tmp_path / "weather.nc"
    weather([Channel("msl")]).to_netcdf(data)
    record = (run / "run.json").read_text()
    (run / "run.json").write_text(record.replace('"weather.nc"', json.dumps(str(data))))
    expected = losses(run) + losses(run, "validation_loss")
    architecture = json.loads(record)["given"]["architecture"]
    options = ["--size", "tiny", "--steps", 8, "--clip-norm", 0, "--freeze", "calendar", "area"]
    assert stage("stage1", "--data", data, "--architecture", *architecture, *options, "--out", run) == 0
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["4", "8"]
    np.testing.assert_allclose(losses(run) + losses(run, "validation_loss"), expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: (run / "run.json").write_text('{"epochs": 3}'), "run.json is unreadable"),
        (lambda run: (run / "model.json").write_text("{"), "model.json or static.npz"),
        (lambda run: shutil.rmtree(run / "checkpoints/20/state"), "20 is damaged"),
        (lambda run: shutil.rmtree(run / "checkpoints/20/moments/ocdbt.process_0"), "20 is damaged"),
        (lambda run: flip_a_bit(run / "checkpoints/20/state"), "fail their checksum). Restore it"),
        (lambda run: flip_a_bit(run / "checkpoints/20/moments"), "fail their checksum). Restore it"),
    ],
)
def test_damage_is_named_and_no_checkpoint_is_lost(damage, message, command, unbroken, tmp_path, capsys):
    run = tmp_path / "run"
    cut_back(unbroken, run, 20)
    damage(run)
    before = sorted((run / "checkpoints").rglob("*"))
    assert stage(*command, "--out", run) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert sorted((run / "checkpoints").rglob("*")) == before


@pytest.mark.parametrize("shardings", [None, jax.sharding.SingleDeviceSharding(jax.devices()[0])])
def test_weights_with_a_flipped_bit_are_never_loaded(shardings, unbroken, model_folder, tmp_path):
    for folder, fix in (unbroken, "the one before"), (model_folder, "Convert or copy"):
        model = open_model(shutil.copytree(folder, tmp_path / folder.name))
        flip_a_bit(model.checkpoint / "state")
        with pytest.raises(UserError, match=f"{model.checkpoint} is damaged.*checksum.*{fix}"):
            model.load_params(shardings)


def test_a_model_that_release_0_2_0_converted_is_held_to_its_own_checksum(model_folder, tmp_path):
    model = open_model(shutil.copytree(model_folder, tmp_path / "model"))
    shutil.rmtree(model.checkpoint / "checksums")
    total = sum(zlib.crc32(leaf.tobytes()) for leaf in jax.tree.leaves(model.load_params()))
    (model.checkpoint / "state.crc32").write_text(f"{total}\n")
    model.load_params()
    (model.checkpoint / "state.crc32").write_text(f"{total + 1}\n")
    with pytest.raises(UserError, match="checksum"):
        model.load_params()


@pytest.mark.slow
def test_a_process_that_alone_finds_damage_does_not_wait_for_the_others(command, tmp_path):
    port, run = free_port(), tmp_path / "run"
    environment = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
    arguments = [*command, "--out", run, "--mesh", "1x2", "--coordinator", f"localhost:{port}"]

    def both():
        return [launch(*arguments, "--processes", 2, "--process-id", n, env=environment) for n in (0, 1)]

    for process in both():
        process.communicate()
    shutil.rmtree(run / "checkpoints/60")
    shutil.rmtree(run / "checkpoints/50/state/ocdbt.process_1")
    first, second = both()
    with first, second:
        try:
            assert "50 is damaged" in second.communicate(timeout=120)[1].splitlines()[-1]
        finally:
            first.kill()
            second.kill()


def test_another_programs_run_with_the_same_file_names_is_left_alone(command, tmp_path, capsys):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints" / "best.pt").write_text("weights")
    (tmp_path / "run.json").write_text('{"epochs": 3}')
    assert stage(*command, "--out", tmp_path) == 1
    assert "choose another --out" in capsys.readouterr().err
    assert (tmp_path / "checkpoints" / "best.pt").exists()


def test_a_torn_line_of_the_log_costs_only_itself(tmp_path):
    (tmp_path / "metrics.jsonl").write_bytes(b'{"step": 1}\n\0\0\xff"loss": 2}\n{"step": 3}\n{"step": 4')
    assert read_metrics(tmp_path) == [{"step": 1}, {"step": 3}]


def test_a_disk_that_fills_ends_the_run_and_keeps_its_checkpoints(
    command, unbroken, tmp_path, monkeypatch, capsys
):
    """TensorBoard's file is the first to find it full."""
    run, write = tmp_path / "run", RecordWriter.write
    cut_back(unbroken, run, 40)

    def filling(self, data):
        if len(losses(run)) == 45:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(self, data)

    with monkeypatch.context() as patch:
        patch.setattr(RecordWriter, "write", filling)
        assert stage(*command, "--out", run) == 1
    assert "The disk filled up" in capsys.readouterr().err.splitlines()[-1]
    assert latest_step(run) == 40


def test_too_little_memory_gets_advice_and_keeps_the_checkpoints(
    command, unbroken, tmp_path, monkeypatch, capsys
):
    cut_back(unbroken, tmp_path / "run", 20)
    monkeypatch.setattr(TrainStep, "__call__", lambda *_: jax.numpy.zeros((2**25, 2**25)).block_until_ready())
    assert stage(*command, "--out", tmp_path / "run") == 1
    assert "--micro-batch 1" in capsys.readouterr().err.splitlines()[-1]
    assert latest_step(tmp_path / "run") == 20
