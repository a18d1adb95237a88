"""The loss on fixed samples with fixed noise, beside that of persistence on the same samples."""

import contextlib
from typing import Any

import grain
import jax
import jax.numpy as jnp
import numpy as np

from aurora_jax import mesh, runtime
from aurora_jax.errors import UserError
from aurora_jax.model import Params
from aurora_jax.training import losses
from aurora_jax.training.objective import Batch
from aurora_jax.training.samples import Samples, micro_batches
from aurora_jax.training.step import TrainStep


class Validation:
    """Its samples and their noise depend on neither the seed, the mesh nor the batch."""

    def __init__(self, samples: Samples, most: int, step: TrainStep, size: int, readers: int):
        """`size` samples are scored at a time."""
        self._step, self._size, self._readers = step, size, readers
        chosen = samples.spread(most)
        self._samples = grain.MapDataset.range(len(chosen) + -len(chosen) % size).map(
            lambda number: chosen[number] if number < len(chosen) else samples.blank()
        )
        self._sums = runtime.jit(
            self._batch_sums, out_shardings=jax.NamedSharding(step.mesh, mesh.REPLICATED)
        )

    def __call__(self, params: Params, constants: Any) -> dict[str, float]:
        """The two losses, and each variable's own unweighted score, in normalised units."""
        objective, rows = self._step.objective, mesh.own_samples(self._step.mesh, self._size)
        batches = micro_batches(
            self._samples, objective.model, self._size, rows, 0, self._step.place, self._readers
        )
        with contextlib.closing(batches):  # type: ignore[type-var]
            sums = np.sum(
                [np.asarray(self._sums(params, constants, each.batch), float) for each in batches], 0
            )
        if not sums[2].any():
            raise UserError("Every validation sample has a bad or blank field. Choose another --validate.")
        scores, persistence = sums[:2] / np.maximum(sums[2], 1)
        values = {
            "validation_loss": scores @ objective.weights,
            "persistence_loss": persistence @ objective.weights,
        }
        names = np.array([channel.name for channel in objective.channels])
        for name in dict.fromkeys(names[sums[2] > 0]):
            values[f"validation/{name}"] = scores[names == name].mean()
            values[f"persistence/{name}"] = persistence[names == name].mean()
        return {name: float(value) for name, value in values.items()}

    def _batch_sums(self, params: Params, constants: Any, batch: Batch) -> jax.Array:
        """[3, channel]: the model's scores, persistence's, and the number of fields that have a target."""
        objective = self._step.objective
        last, targets = objective.persistence(batch.state)[:, None], objective.targets(batch.targets)
        persistence = jax.vmap(lambda target: losses.field_crps(last, target, objective.row_weights), 1, 1)
        present = jnp.isfinite(targets).any((-2, -1))
        parts = objective.scores(params, constants, batch), persistence(targets), present
        return jnp.stack([jnp.where(present, part, 0).sum((0, 1)) for part in parts])
