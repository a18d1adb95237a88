"""Timing microsoft-aurora, as shipped and with the best tuning that we know."""

import dataclasses
import resource
import time
from collections.abc import Callable
from typing import Any

import aurora
import torch
from aurora.model.perceiver import PerceiverResampler
from aurora.model.swin3d import Swin3DTransformerBlock

from aurora_jax import heap
from aurora_jax.model import Aurora, examples
from benchmarks import workloads
from benchmarks.workloads import SHIPPED, TUNED, Figure, Workload
from convert import layers

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
AS_SHIPPED = {"autocast": GPU}  # A CPU is compared in float32.
TUNING = {**AS_SHIPPED, "autocast_dtype": torch.bfloat16, "use_fp16_safe_attention": False}


def build(ours: Aurora, options: dict) -> tuple[Any, Any]:
    """Upstream's model and batch on the device, with the weights and inputs that ours gets."""
    if options is TUNING and not GPU:
        heap.keep_freed_memory()
    model = layers.upstream_model(ours.config, examples.random_parameters(ours.config), **options)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(DEVICE).contiguous()
    batch = layers.upstream_batch(ours, *examples.random_inputs(ours), workloads.START)
    # From a rollout's second step on, every adapter and clamp is at work.
    metadata = dataclasses.replace(batch.metadata, time=(workloads.START.item(),), rollout_step=1)
    return model, dataclasses.replace(batch, metadata=metadata).to(DEVICE)


def timed(work: Callable[[], object], repeats: int) -> list[float]:
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        if GPU:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return seconds


def peak_gib() -> float:
    return torch.cuda.max_memory_allocated() / 2**30 if GPU else resource.getrusage(0).ru_maxrss / 2**20


def tune(model: Any) -> None:
    if GPU:
        model.backbone.bfloat16()
        torch.cuda.reset_peak_memory_stats()
        torch._dynamo.config.recompile_limit = 64
        for module in model.modules():
            if isinstance(module, Swin3DTransformerBlock | PerceiverResampler):
                module.compile(dynamic=False)


def product(workload: Workload) -> list[Figure]:
    rows, inputs, outputs = workload.product_shape()
    heap.keep_freed_memory()  # Page faults in the result are no part of it.
    dtype = torch.float16 if GPU else torch.float32
    x, weight = (torch.randn(count, inputs, dtype=dtype, device=DEVICE) for count in (rows, outputs))
    seconds = timed(lambda: torch.nn.functional.linear(x, weight), 20)
    return [Figure(workloads.PRODUCT, TUNED, workloads.typical(seconds), "s")]


def forecast(workload: Workload, ensemble: bool, tuned: bool) -> list[Figure]:
    name = TUNED if tuned else SHIPPED
    model, batch = build(workload.model(ensemble), TUNING if tuned else AS_SHIPPED)
    if tuned:
        tune(model)
    lead = torch.tensor([6.0], device=DEVICE)
    with torch.no_grad():
        seconds = timed(lambda: model(batch, lead), workload.repeats)
        if not ensemble:
            return [Figure(workloads.DETERMINISTIC_STEP, name, workloads.typical(seconds), "s")]
        peak = peak_gib()
        # The second time, since a rollout's inputs may make the tuned model compile again.
        _, hourly = timed(lambda: all(aurora.rollout(model, batch, 1, range(1, 7))), 1)
    return [
        Figure(workloads.ENS_STEP, name, workloads.typical(seconds), "s"),
        Figure(workloads.HOURLY, name, hourly, "s"),
        Figure(workloads.FORECAST_MEMORY, name, peak, "GiB"),
        Figure(workloads.COLD, name, seconds[0], "s"),
    ]


def variant(workload: Workload, name: str, tuned: bool) -> list[Figure]:
    """These classes ship in float32."""
    model, batch = build(workload.variant(name), TUNING if tuned else {})
    if tuned:
        tune(model)
    with torch.no_grad():
        seconds = timed(lambda: model(batch), workload.repeats)
    return workloads.variant_figures(name, TUNED if tuned else SHIPPED, seconds, peak_gib())


def training(workload: Workload) -> list[Figure]:
    """On a GPU it needs its own activation checkpointing to fit; on a CPU it is faster without."""
    model, batch = build(workload.model(), TUNING)
    model.train()
    if GPU:
        model.configure_activation_checkpointing()
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-7, fused=True)
    lead = torch.tensor([6.0], device=DEVICE)

    def member() -> list[torch.Tensor]:
        prediction = dataclasses.replace(model(batch, lead), static_vars={}).normalise({})
        return [*prediction.surf_vars.values(), *prediction.atmos_vars.values()]

    def step() -> None:
        pairs = zip(member(), member(), strict=True)
        torch.stack([(a.abs() + b.abs() - (a - b).abs()).mean() / 2 for a, b in pairs]).sum().backward()
        optimiser.step()
        optimiser.zero_grad()

    seconds = timed(step, min(workload.repeats, 5))
    return [
        Figure(workloads.TRAINING_STEP, TUNED, workloads.typical(seconds), "s"),
        Figure(workloads.TRAINING_MEMORY, TUNED, peak_gib(), "GiB"),
    ]
