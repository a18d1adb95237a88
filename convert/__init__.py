"""The converter's commands: `python -m convert` and `python -m convert.check`."""
