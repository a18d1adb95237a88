"""Write a model's weights as a PyTorch checkpoint.

microsoft-aurora loads the file with strict=True. The model's arguments and statistics go beside it, in
FILE.ckpt.json. PyTorch is not needed.
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a converted folder, a training run or a published name"
    )
    parser.add_argument("file", metavar="FILE.ckpt", help="the file to write; .safetensors gives that format")
    parser.add_argument("--overwrite", action="store_true", help="replace the files if they exist")


def run(arguments: argparse.Namespace) -> None:
    from aurora_jax.checkpoints.exporting import export
    from aurora_jax.console import say

    description = export(arguments.model, arguments.file, arguments.overwrite, progress=True)
    say(f"Wrote {arguments.file}, and the model's arguments and statistics in {description}.")
