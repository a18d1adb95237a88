"""Gradients from PyTorch's autograd on upstream. `python -m tests.training.gradients` records them."""

import functools
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from aurora_jax.checkpoints import names
from aurora_jax.model import Aurora, examples
from aurora_jax.training.objective import Objective, make_batch, noise_keys
from tests.training.small import CONFIG, GRID

RECORDED = Path(__file__).with_name("gradients.npz")

# Members, steps, whether the gradient stops between them, and each sample's lead in hours.
CASES = {
    "stage1a": (1, 2, False, [6, 6]),
    "stage2": (2, 1, False, [6, 0, 11, 3]),
    "stage2a": (2, 3, True, [6]),
}


@functools.cache
def case(name):
    members, steps, stop, leads = CASES[name]
    model = Aurora(CONFIG.replace(stochastic=members > 1), GRID)
    fields = np.stack([examples.random_inputs(model, seed)[0] for seed in range(len(leads))])
    static = examples.random_inputs(model)[1]
    random = np.random.default_rng(0)
    targets = random.standard_normal((len(leads), steps, len(model.outputs), *model.grid.shape), np.float32)
    targets[random.random(targets.shape) < 0.1] = np.nan
    targets[0, 0, 1] = np.nan
    times = np.datetime64("2024-09-24T06", "s") + np.arange(len(leads)) * np.timedelta64(31, "h")
    state = model.normalisation(model.inputs).normalise(fields)
    batch = make_batch(model, state, targets, times, range(len(leads)), leads)
    params = examples.random_parameters(model.config)
    return Objective(model, members, stop), params, static, batch, fields, times


def from_upstream(name):
    """The loss, under `loss`, and the gradient of each parameter in our layout."""
    import aurora
    import torch

    from convert.layers import same_conditions, upstream_batch, upstream_fields, upstream_model

    objective, params, static, batch, fields, times = case(name)
    members, steps, stop, leads = CASES[name]
    model, upstream = objective.model, upstream_model(objective.model.config, params)
    inputs = [model.outputs.index(channel) for channel in model.inputs]

    def rollout(sample, member):
        keys = [noise_keys(batch.seeds, step, members)[sample * members + member] for step in range(steps)]
        with same_conditions(model, [np.array(jax.random.normal(key, model.token_shape)) for key in keys]):
            state, time = fields[sample], times[sample]
            if steps > 1 and not stop:
                predictions = aurora.rollout(upstream, upstream_batch(model, state, static, time), steps)
                return [upstream_fields(model, prediction)[0] for prediction in predictions]
            found = []
            for _ in range(steps):
                lead = torch.tensor([float(leads[sample])])
                prediction = upstream(upstream_batch(model, state, static, time), lead)
                found.append(upstream_fields(model, prediction)[0])
                fed = upstream_fields(model, upstream.apply_rollout_input_clipping(prediction))
                state, time = np.stack([state[1], fed[0, inputs].detach().numpy()]), time + model.timestep
            return found

    # Bodnar et al.'s weights, written out: 2t, msl, tcc, blh, then z and t at two levels each.
    weights = np.array([0.25 * 3, 0.25 * 1.5, 0.25, 0.25, 2.8 / 2, 2.8 / 2, 1.7 / 2, 1.7 / 2]) / 6
    loss = 0
    for sample in range(len(leads)):
        for step, ensemble in enumerate(zip(*(rollout(sample, m) for m in range(members)), strict=True)):
            for index, channel in enumerate(model.outputs):
                target = torch.tensor(batch.targets[sample, step, index])
                known, (location, scale) = ~target.isnan(), model.statistics[channel.key]
                if known.any():
                    x = torch.stack([(each[index][known] - location) / scale for each in ensemble])
                    score = (x - target[known]).abs().mean(0)
                    if members > 1:
                        score = score - (x[:, None] - x).abs().sum((0, 1)) / (2 * members * (members - 1))
                    loss = loss + weights[index] * score.mean() / (len(leads) * steps)
    loss.backward()
    tensors, found = dict(upstream.named_parameters()), {"loss": loss.detach().numpy()}
    for path in flatten_dict(params):
        tensor = tensors[names.torch_name(path)]
        gradient = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
        found["/".join(path)] = names.from_torch(path, gradient.numpy())
    return found


def recorded(name):
    with np.load(RECORDED) as file:
        flat, shapes = (
            file[name],
            {"loss": ()} | {k: v.shape for k, v in flatten_dict(case(name)[1], sep="/").items()},
        )
    parts = np.split(flat, np.cumsum([np.prod(shapes[key], dtype=int) for key in sorted(shapes)])[:-1])
    return {key: part.reshape(shapes[key]) for key, part in zip(sorted(shapes), parts, strict=True)}


if __name__ == "__main__":
    results = {name: sorted(from_upstream(name).items()) for name in CASES}
    np.savez_compressed(
        RECORDED, **{n: np.concatenate([v.ravel() for _, v in r]) for n, r in results.items()}
    )
