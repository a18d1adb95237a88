"""Turn a PyTorch checkpoint, or a published model, into a model folder.

It takes Aurora's checkpoints and Swift's. PyTorch is not needed, and nothing in the checkpoint is ever run.
"""

import argparse


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    """The arguments that say what a checkpoint is."""
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a .ckpt, .pt or .safetensors file, a Swift run's folder, or a published name: v1.5, v1.5-ens, "
        "pretrained, small, finetuned, 12h, highres, air-pollution, wave, swift, swift-b",
    )
    parser.add_argument(
        "--variant",
        metavar="NAME",
        help="the published model that it descends from (default: recognised from the tensors)",
    )
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="for your own Aurora, JSON of upstream's constructor arguments, and levels, locations and "
        "scales; for Swift, the run's config.yaml, or its settings in JSON "
        "(default: the one beside the checkpoint)",
    )
    parser.add_argument(
        "--entry", metavar="NAME", help="which weights to take from a file that holds more, such as ema"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("model", metavar="MODEL", help="the folder to write")
    parser.add_argument(
        "--static",
        metavar="FILE",
        help="static fields, as upstream's pickle or in netCDF, GRIB or Zarr; they also set the model's grid",
    )
    parser.add_argument(
        "--statistics",
        metavar="FOLDER",
        help="for Swift: where normalize_mean.npz and the rest are (default: found from the run)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace MODEL if it is a converted model")


def run(arguments: argparse.Namespace) -> None:
    import jax

    from aurora_jax.checkpoints.converting import convert
    from aurora_jax.checkpoints.published import PUBLISHED
    from aurora_jax.checkpoints.state_dicts import listing
    from aurora_jax.console import say
    from aurora_jax.model.variants import VARIANTS
    from aurora_jax.swift import residual_key

    model = convert(
        arguments.source,
        arguments.model,
        variant=arguments.variant,
        config=arguments.config,
        static=arguments.static,
        statistics=arguments.statistics,
        entry=arguments.entry,
        overwrite=arguments.overwrite,
        progress=True,
    )
    config, variant = model.config, model.origin.get("variant", "Swift")
    count = sum(leaf.size for leaf in jax.tree.leaves(config.parameter_shapes()))
    say(f"Wrote {model.path}: {variant} with {count:,} parameters, for {model.grid}.")
    if model.architecture == "swift":
        steps = [
            hours
            for hours in config.step_hours
            if residual_key(config.channels[0], hours) in model.statistics
        ]
        kind = "diffusion" if config.objective == "trigflow" else "consistency"
        say(f"It is a {kind} model, for steps of {', '.join(f'{hours:g}' for hours in steps)} h.")
    elif changed := [
        name for name, value in vars(config).items() if value != getattr(VARIANTS[variant], name)
    ]:
        say(f"It differs from the published {variant} in {', '.join(changed)}.")
    if lacking := [name for name in config.static_vars if name not in model.static_fields]:
        say(f"It lacks the static fields {listing(lacking)}: forecasts will take them from their input.")
        if variant in PUBLISHED:
            published = PUBLISHED[variant].static_fields
            say(f"To carry the published ones, pass {published.repository}'s {published.name} as --static.")
