"""Write a model's weights for PyTorch, which is not needed to do so.

microsoft-aurora loads an Aurora's file with strict=True, and the model's arguments and statistics go beside
it, in FILE.ckpt.json. A Swift becomes a run folder like those of its authors.
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a converted folder, a training run or a published name"
    )
    parser.add_argument(
        "file",
        metavar="FILE.ckpt",
        help="the file to write; .safetensors gives that format. For a Swift, a folder or FILE.pt",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the files if they exist")


def run(arguments: argparse.Namespace) -> None:
    from aurora_jax.checkpoints.arguments import upstream_class
    from aurora_jax.checkpoints.exporting import export
    from aurora_jax.checkpoints.folder import open_model
    from aurora_jax.console import say
    from aurora_jax.model import Config

    written = export(arguments.model, arguments.file, arguments.overwrite, progress=True)
    if isinstance(config := open_model(arguments.model).config, Config):
        say(f"Wrote {arguments.file} for {upstream_class(config)}, with its arguments in {written}.")
    else:
        say(f"Wrote the run folder {written}, as Swift's authors' code reads it.")
