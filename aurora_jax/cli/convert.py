"""Turn a PyTorch checkpoint, or a published model, into a model folder.

PyTorch is not needed, and nothing in the checkpoint is ever run.
"""

import argparse


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    """The arguments that say what a checkpoint is."""
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a .ckpt, .pt or .safetensors file, or a published name: v1.5, v1.5-ens, pretrained, small",
    )
    parser.add_argument(
        "--variant",
        metavar="NAME",
        help="the published model that it descends from (default: recognised from the tensors)",
    )
    parser.add_argument(
        "--config",
        metavar="FILE.json",
        help="for your own fine-tune: upstream's constructor arguments, and levels, locations and scales",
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
    parser.add_argument("--overwrite", action="store_true", help="replace MODEL if it is a converted model")


def run(arguments: argparse.Namespace) -> None:
    import jax

    from aurora_jax.checkpoints.converting import convert
    from aurora_jax.checkpoints.state_dicts import listing
    from aurora_jax.console import say
    from aurora_jax.model import parameter_shapes
    from aurora_jax.model.variants import VARIANTS

    model = convert(
        arguments.source,
        arguments.model,
        variant=arguments.variant,
        config=arguments.config,
        static=arguments.static,
        entry=arguments.entry,
        overwrite=arguments.overwrite,
        progress=True,
    )
    config, variant = model.config, model.origin["variant"]
    count = sum(leaf.size for leaf in jax.tree.leaves(parameter_shapes(config)))
    say(f"Wrote {model.path}: {variant} with {count:,} parameters, for {model.grid}.")
    if changed := [name for name, value in vars(config).items() if value != getattr(VARIANTS[variant], name)]:
        say(f"It differs from the published {variant} in {', '.join(changed)}.")
    if lacking := [name for name in config.static_vars if name not in model.static_fields]:
        say(f"It lacks the static fields {listing(lacking)}: forecasts will take them from their input.")
