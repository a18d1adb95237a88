"""Train a tiny ensemble on simulated weather, forecast with it, score it and draw it.

It needs no network, no data and no GPU. Run again, it keeps whatever is already finished.
"""

import argparse
import math
import shutil
from pathlib import Path

from aurora_jax import outputs
from aurora_jax.console import say

_TRAIN, _UNSEEN = "2001-01-01/2001-03-15", "2001-03-16/2001-03-31"
_STARTS, _LEAD_HOURS, _MEMBERS = "2001-03-17T00/2001-03-28T00/24h", 72, 8
_SIMULATED = "The weather here is simulated: a dry, flat planet (Held-Suarez, T21), not the Earth."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("demo"), metavar="FOLDER", help="(default: demo)")
    parser.add_argument("--steps", type=int, default=750, metavar="N", help="of stage 2 (default: 750)")
    parser.add_argument("--overwrite", action="store_true", help="make everything anew")


def run(arguments: argparse.Namespace) -> int:
    say(_SIMULATED)
    import aurora_jax
    from aurora_jax import mesh
    from aurora_jax.training import simulation
    from aurora_jax.training.runs import train
    from aurora_jax.training.settings import Conduct

    folder, overwrite, devices = arguments.out, arguments.overwrite, mesh.start(mesh.MeshShape())
    weather, forecast = folder / "simulated-weather.nc", folder / "simulated-forecast.zarr"

    say("\n1. Simulating the atmosphere.")
    if overwrite or not weather.exists():
        with outputs.staged(weather, overwrite) as partial:
            shutil.copyfile(simulation.simulated_file(), partial)

    say("\n2. Training a tiny Aurora on it from scratch: single steps (stage 2), then rollouts (stage 2a).")
    conduct, model = Conduct(overwrite=overwrite), None
    for stage, steps in ("stage2", arguments.steps), ("stage2a", math.ceil(arguments.steps / 5)):
        settings = {"train": _TRAIN, "validate": _UNSEEN, "validation_samples": 8, "steps": steps, "batch": 2}
        model, stopped = train(stage, folder / stage, devices, conduct, from_=model, muon=True, **settings)
        if stopped:
            return 128 + stopped

    say(f"\n3. Forecasting {_LEAD_HOURS} h ahead with {_MEMBERS} members, from days it has not trained on.")
    if overwrite or not forecast.exists():
        aurora_jax.load(model).save(
            forecast,
            weather,
            _STARTS,
            f"{_LEAD_HOURS}h",
            members=_MEMBERS,
            overwrite=overwrite,
            progress=True,
        )

    say("\n4. Scoring it against persistence, and drawing it.")
    _verify(forecast, weather, folder, overwrite)
    say(f"\n{_SIMULATED}\nOpen {folder / 'verify' / 'report.html'} and {folder / 'forecast.png'}.")
    return 0


def _verify(forecast: Path, weather: Path, folder: Path, overwrite: bool) -> None:
    from aurora_jax.verify import plots
    from aurora_jax.verify.verification import verify

    result = verify(forecast, weather, baseline="persistence", progress=True)
    result.notes.insert(0, _SIMULATED)
    if overwrite or not (folder / "verify" / "report.html").exists():
        result.write(folder / "verify", overwrite)
    if overwrite or not (folder / "forecast.png").exists():
        figure = plots.field_map(plots.View.open(forecast, "msl", truth=weather))
        figure.supxlabel(_SIMULATED)
        with outputs.staged(folder / "forecast.png", overwrite) as partial:
            figure.savefig(partial, format="png")

    scores = result.scores.query("variable == 'mean_sea_level_pressure' and region == 'global'")
    ours, persistence = (
        rows.set_index(["metric", "lead_hours"]).value
        for _, rows in scores.groupby(scores.forecast == "baseline")
    )
    say("Sea-level pressure in Pa:\n  lead    RMSE    CRPS  spread   RMSE of persistence")
    for lead in 6, 24, _LEAD_HOURS:
        figures = "".join(f"{ours[metric, lead]:8.1f}" for metric in ("rmse", "crps", "spread"))
        say(f"  {lead:2} h{figures}{persistence['rmse', lead]:22.1f}")
