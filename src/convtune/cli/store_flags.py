"""The commands cache and log. Nothing here may import PyTorch."""

from convtune.cli import flags


def add_commands(command: flags.AddCommand) -> None:
    pass
