"""The command line that every stage shares. Each field of `Settings` and `Conduct` is an option."""

import argparse
import dataclasses
import os
import shlex
import typing
from collections.abc import Sequence
from typing import Any

from aurora_jax.accidents import reporting_errors
from aurora_jax.errors import UserError
from aurora_jax.training.settings import Conduct, Settings, applies, option, whole_number
from aurora_jax.training.stages import STAGES, Stage

_KEEP_COMMAS = ("data", "architecture", "special", "freeze", "undecayed")
_METAVARS = {"data": "SOURCE", "from_": "MODEL", "train": "START/END", "validate": "START/END"}
_METAVARS |= {"teacher": "MODEL", "lora": "RANK", "curriculum": "K=N", "leads": "HOURS", "betas": "X"}
_TO_SAVE_MEMORY = (
    "Pass --micro-batch 1, spread the model over more devices with --mesh DxFxS, or train less of it with "
    "--lora or --freeze. --plan shows what a step needs."
)


def main(stage: Stage, description: str | None = None, argv: Sequence[str] | None = None) -> int:
    """Run a stage as a command, and give its exit status."""
    parser = argparse.ArgumentParser(
        prog=f"python -m experiments.{stage.name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="The values shown are the paper's. --size and rehearsals have their own (docs/training.md).",
    )
    parser.add_argument("--out", metavar="RUN", help=f"the run's folder (runs/{stage.name})")
    parser.add_argument(
        "--mesh", metavar="DxF[xS]", help="D groups of F devices; S splits longitudes (all devices)"
    )
    parser.add_argument(
        "--plan", action="store_true", help="compile the step and report its cost, without running"
    )
    _add_options(parser.add_argument_group("settings"), stage.settings, stage)
    _add_options(parser.add_argument_group("options that may change when a run resumes"), Conduct(), stage)
    hosts = parser.add_argument_group("many hosts, where neither srun nor mpirun starts them")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    hosts.add_argument("--processes", metavar="N", type=int, help="how many there are")
    hosts.add_argument("--process-id", metavar="N", type=int, help="this one's number, from 0")
    arguments = parser.parse_args(argv)
    status = reporting_errors(lambda: _run(stage, arguments), _TO_SAVE_MEMORY)
    if status == 1:
        _leave_the_others()
    return status


def _leave_the_others() -> None:
    """A process may fail alone. JAX would then wait at exit for the others, while they wait for it."""
    import jax

    if jax.distributed.is_initialized():
        os._exit(1)


def _add_options(group: Any, defaults: Settings | Conduct, stage: Stage) -> None:
    for field in (field for field in dataclasses.fields(defaults) if applies(field, stage.objective)):
        default, many = getattr(defaults, field.name), typing.get_origin(field.type) is tuple
        kind: Any = next(iter(typing.get_args(field.type)), field.type)
        shown = ",".join(map(str, default)) if many else default
        options = {
            "help": field.metadata["help"] + f" ({shown})" * (shown not in (None, "")),
            "default": None,
        }
        if kind is bool:
            options["action"] = (
                "store_true" if isinstance(defaults, Conduct) else argparse.BooleanOptionalAction
            )
        else:
            choices = "|".join(field.metadata["among"])
            options["metavar"] = (
                _METAVARS.get(field.name) or choices or {int: "N", float: "X"}.get(kind, "NAME")
            )
            options["type"] = (
                str.lower if choices else _whole_number if kind is int else str if many else kind
            )
        if many:
            options |= {"nargs": "+" if field.name == "data" else "*", "action": "extend"}
        if field.name == "freeze":
            options["action"] = _Freeze
        group.add_argument(option(field.name), dest=field.name, **options)


class _Freeze(argparse.Action):
    """With no value, it freezes the whole base model."""

    def __call__(self, _: Any, arguments: argparse.Namespace, values: Any, __: Any = None) -> None:
        arguments.freeze = [*(arguments.freeze or ()), *(values or ["base"])]


def _whole_number(text: str) -> int:
    try:
        return whole_number(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None


def _given(arguments: argparse.Namespace, kind: Any) -> dict[str, Any]:
    given = {}
    for field in dataclasses.fields(kind):
        value = getattr(arguments, field.name, None)
        if isinstance(value, list) and field.name not in _KEEP_COMMAS:
            parts = [part.strip() for entry in value for part in entry.split(",") if part.strip()]
            number = _hours if field.name.endswith("leads") else _number
            value = [*map(number, parts)] if float in typing.get_args(field.type) else parts
        if value is not None:
            given[field.name] = value
    return given


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise UserError(f"{text!r} is not a number.") from None


def _hours(text: str) -> float:
    from aurora_jax.times import HOUR, parse_duration

    return float(parse_duration(text) / HOUR)


def _run(stage: Stage, arguments: argparse.Namespace) -> int:
    from aurora_jax import mesh

    given, conduct = _given(arguments, Settings), Conduct(**_given(arguments, Conduct))
    shape = mesh.MeshShape.parse(arguments.mesh) if arguments.mesh else None
    cluster = mesh.Cluster(arguments.coordinator, arguments.processes, arguments.process_id)
    named = any(value is not None for value in cluster)
    if named and (None in cluster or cluster.process_id not in range(cluster.processes)):
        raise UserError(
            "Give --coordinator HOST:PORT, --processes N and a --process-id from 0 to N - 1 together."
        )
    rehearsal = "data" not in given
    devices = mesh.start(shape, cluster if named else None, or_virtual=rehearsal or arguments.plan)

    if arguments.plan:
        from aurora_jax.training.plan import plan

        print(plan(stage, devices, conduct, **given))
        return 0

    from aurora_jax.training.loop import say
    from aurora_jax.training.runs import train

    if rehearsal:
        model = given.get("from_") or f"the {given.get('size', 'tiny')} model"
        model = "a student of " + given["teacher"] if "teacher" in given else model
        virtual = devices.size > 1 and devices.devices.flat[0].platform == "cpu"
        where = f", on {devices.size} virtual CPU devices" * virtual
        say(f"Rehearsal: with no --data, {stage.name} trains {model} on a simulated atmosphere{where}.")
        say(f"The real thing, with the paper's data and years, is:\n  {real_command(stage, arguments.mesh)}")
    outcome = train(stage, arguments.out, devices, conduct, **given)
    return 128 + outcome.signal if outcome.signal else 0


def real_command(stage: Stage, mesh: str | None) -> str:
    """Its runs go to a folder of their own, since the rehearsals have the default ones."""
    start = f"runs/paper/{stage.follows}" if stage.follows in STAGES else stage.follows
    words = ["python", "-m", f"experiments.{stage.name}", "--mesh", mesh or f"{stage.settings.batch // 4}x4"]
    words += ["--data", *stage.data, "--train", stage.train]
    words += ["--validate", stage.validate] if stage.validate else []
    return shlex.join(
        [*words, *stage.options, *(["--from", start] if start else []), "--out", f"runs/paper/{stage.name}"]
    )
