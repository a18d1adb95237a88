"""`--plan`: what a step will cost, from compiling it with shapes in place of arrays."""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import Mesh

from aurora_jax import mesh as meshes
from aurora_jax import runtime
from aurora_jax.checkpoints.folder import ModelDescription, open_model
from aurora_jax.checkpoints.published import published_names
from aurora_jax.grid import Grid
from aurora_jax.kernels.compute import Compute
from aurora_jax.model import VARIANTS
from aurora_jax.model.variants import GRID_SHAPES
from aurora_jax.swift import SwiftConfig
from aurora_jax.training import costs, defaults, groups, recipe
from aurora_jax.training.defaults import FAMILIES
from aurora_jax.training.design import Brief
from aurora_jax.training.loop import say
from aurora_jax.training.objective import BATCH_SPECS, make_batch
from aurora_jax.training.runs import train_step, with_whole_paths
from aurora_jax.training.settings import Conduct, Settings
from aurora_jax.training.stages import Stage
from aurora_jax.training.step import TrainStep
from aurora_jax.training.swift.objectives import Taught
from aurora_jax.training.swift.sizes import centred_grid

_CPU_PARAMETERS = 10**7
"""A larger model is planned as an 80 GB GPU would run it, wherever the plan is made."""
_CARD_BYTES = 80 * 10**9
_AS_FOR_A_GPU = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_backend_optimization_level": 0,
}
"""Order the work to save memory, and spend no time on machine code that will never run."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """Bytes and FLOPs are those of one device in one optimiser step, with all its micro-batches."""

    stage: str
    settings: Settings
    step: TrainStep
    precision: str
    memory: dict[str, int]
    """Exact, from the shardings."""
    workspace: int
    """Activations, gradients and all else that the compiler allocates."""
    collectives: list[costs.Collective]
    flops: float

    def __str__(self) -> str:
        settings, model, device = self.settings, self.step.objective.model, self.step.mesh.devices.flat[0]
        shape, count = meshes.MeshShape.of(self.step.mesh), _count(model.config)
        estimated = device.platform == "cpu" and count > _CPU_PARAMETERS
        basis = (
            "an estimate: a CPU's compiler errs high"
            if estimated
            else f"from the compiler for {device.device_kind}"
        )
        sent = costs.sent_by_kind(self.collectives)
        calls: Counter[str] = Counter()
        for each in self.collectives:
            calls[each.kind] += each.trips
        special = f", special rate {settings.special_rate:g}" if settings.special_rate is not None else ""
        special += f", Muon's {settings.muon_rate:g}" if settings.muon and settings.muon_rate else ""

        def row(name: str, size: float, note: str = "") -> str:
            return f"  {name:<28}{size / 2**30:9.3f} GiB  {note}".rstrip()

        return "\n".join(
            [
                f"Plan for {self.stage} on the mesh {shape} ({shape.size} devices), in {self.precision}",
                f"  {count:,} parameters, on {model.grid}",
                f"  {settings.steps:,} steps of {settings.batch} samples, {settings.warmup:,} of warm-up",
                f"  rate {settings.rate:g}{special}, {settings.schedule}; drop path {settings.drop_path:g}",
                f"  members {settings.members}, rollout {settings.rollout}, "
                f"micro-batches {self.step.micro_batches}",
                "Memory per device",
                *(row(name, size, f"exactly {size:,} bytes") for name, size in self.memory.items()),
                row("activations and gradients", self.workspace, basis),
                row("total", sum(self.memory.values()) + self.workspace, "an estimate" * estimated),
                "Communication per device per step, sent round a ring",
                *(row(kind, size, f"in {calls[kind]:,} calls") for kind, size in sent.most_common()),
                row("total", sent.total()),
                "FLOPs per step, in matrix products, with recomputation",
                f"  {'per device':<28}{self.flops / 1e12:9.4g} TFLOP",
                f"  {'all devices':<28}{self.flops * shape.size / 1e12:9.4g} TFLOP",
            ]
        )


def plan(stage: Stage, mesh: Mesh, conduct: Conduct | None = None, **given: Any) -> Plan:
    """Compile the step that `train` would run. No weights are read, and of the data only its index.

    With no data the model is that of `from_`, or else has the paper's variables and grid.
    """
    conduct = conduct or Conduct()
    runtime.use_compile_cache()
    brief, config, grid = _design(stage, with_whole_paths(given), meshes.MeshShape.of(mesh).samples)
    settings = brief.settings
    model = config.model(grid, FAMILIES[stage.architecture].neutral_statistics(config)).for_steps(
        settings.rollout
    )
    compute = runtime.default_compute(conduct.precision, mesh, training=True)  # type: ignore[arg-type]
    precision, options, free_bytes = compute.precision, {}, None
    if mesh.devices.flat[0].platform == "cpu" and _count(config) > _CPU_PARAMETERS:
        # A CPU widens bfloat16 everywhere, also in messages. Float16 it keeps, and that has the same size.
        precision, options = conduct.precision or "bfloat16", _AS_FOR_A_GPU  # type: ignore[assignment]
        compute = Compute("float32" if precision == "float32" else "float16", mesh=mesh, remat=True)
        free_bytes = _CARD_BYTES // 3
    step = train_step(model, compute, brief, conduct, free_bytes=free_bytes)
    compute = step.objective.model.compute
    say(f"Compiling {stage.name} for {mesh.size} devices. Nothing will be run.")

    state, (constants, batch) = step.abstract_state(), abstract_inputs(step, settings)
    teacher = brief.teacher.config.parameter_shapes() if brief.teacher else {}
    teacher = jax.tree.map(_on, teacher, meshes.parameter_shardings(teacher, mesh))
    memory = {
        "weights": _bytes(state.params),
        "optimiser state": _bytes(state.optimiser),
        "inputs, with the next ones": _bytes(constants) + 3 * _bytes(batch),
    }
    if state.average:
        memory["average of the weights"] = _bytes(state.average)
    if teacher:
        memory["teacher's weights"], constants = _bytes(teacher), Taught(constants.static, teacher)
    if step.micro_batches == 1:
        programs = [(1, step.whole.lower(state, constants, batch).compile(options))]
    else:
        loss = jax.ShapeDtypeStruct((), np.float32, sharding=jax.NamedSharding(mesh, meshes.REPLICATED))
        gradients = state.optimiser.first
        add = step.add.lower((loss, gradients), state.params, constants, batch).compile(options)
        programs = [
            (step.micro_batches, add),
            (1, step.update.lower(state, loss, gradients).compile(options)),
        ]
        memory["sum of gradients"] = _bytes(gradients)
    found = [
        each._replace(trips=each.trips * calls)
        for calls, program in programs
        for each in costs.collectives(program.as_text(), mesh.size)
    ]
    workspace = max(program.memory_analysis().temp_size_in_bytes for _, program in programs)

    # Fused kernels hide their products, so the count is made on their plain twins.
    plain = dataclasses.replace(
        step.objective, model=model.with_compute(dataclasses.replace(compute, kernels="xla"))
    )
    needed = TrainStep(plain, recipe.optimiser_for(settings)).loss_and_gradients
    traced = jax.make_jaxpr(needed)(state.params, constants, batch).jaxpr
    flops = step.micro_batches * costs.product_flops(
        dce_jaxpr(traced, [True] * len(traced.outvars))[0], mesh.size
    )
    return Plan(stage.name, settings, step, precision, memory, workspace, found, flops)


def abstract_inputs(step: TrainStep, settings: Settings) -> tuple[Any, Any]:
    """The shapes and shardings of the constants and of one micro-batch."""
    model, size = step.objective.model, settings.batch // step.micro_batches
    c = model.config

    def fields(*shape: int) -> np.ndarray:
        return np.broadcast_to(np.float32(0), (*shape, *model.grid.shape))

    def abstract(spec: Any, tree: Any) -> Any:
        sharding = jax.NamedSharding(step.mesh, spec)
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree
        )

    constants = model.constants(dict.fromkeys(c.static_vars, fields()))
    state, targets = (
        fields(size, len(model.history), len(c.inputs)),
        fields(size, settings.rollout, len(c.outputs)),
    )
    batch = make_batch(model, state, targets, np.zeros(size, "datetime64[s]"), range(size))
    return abstract(meshes.REPLICATED, constants), jax.tree.map(abstract, BATCH_SPECS, batch)


def _on(shape: jax.ShapeDtypeStruct, sharding: jax.NamedSharding) -> jax.ShapeDtypeStruct:
    return shape.update(sharding=sharding)


def _design(stage: Stage, given: Mapping[str, Any], shares: int) -> tuple[Brief, Any, Grid]:
    defaults.check_given(stage, given)
    name, family = given.get("from_"), FAMILIES[stage.architecture]
    if (before := defaults.implied_run(stage, given)) and defaults.is_finished(before):
        name = str(before)
    if not (name or given.get("size")):  # The stage before may not have run yet. What it will give is known.
        name = given.get("teacher") or (stage.follows and defaults.published_start(stage))
    start, teacher = (_described(each) if each else None for each in (name, given.get("teacher")))
    brief = defaults.make_brief(stage, given, start, teacher, shares, rehearsal=False)
    if brief.settings.data:
        config, grid = family.design(brief, recipe.Data.open(stage, brief.settings, None).source, say)
    else:
        config, grid = family.design_without_data(brief)
    return recipe.spelled_out(brief, config), config, grid


def _described(name: str) -> ModelDescription:
    """A published model is not downloaded."""
    if name.lower() in VARIANTS:
        return ModelDescription(VARIANTS[name.lower()], {}, Grid.regular(*GRID_SHAPES[name.lower()]))
    if name.lower() in published_names():
        return ModelDescription(SwiftConfig(), {}, centred_grid(*SwiftConfig().grid_shape))
    return open_model(name)


def _count(config: Any) -> int:
    return groups.count(config.parameter_shapes())


def _bytes(tree: Any) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )
