"""Catches a Python script that was given in place of a workload.

It runs while the arguments are parsed, so the script's own flags cannot hide the mistake.
"""

import contextlib
import re
import shlex
from pathlib import Path

from convtune.core.errors import InvalidWorkload


class ScriptAsWorkload(Exception):
    """Not a ValueError, which argparse would replace with a message of its own."""


def workload(text: str) -> str:
    """The type of a WORKLOAD argument."""
    if _looks_like_a_script(text) and not _states_convolutions(text):
        script = shlex.quote(text)
        raise ScriptAsWorkload(
            f"{text} looks like a Python script, but this command takes a workload, which is a "
            f"list of convolutions. To see whether convtune speeds the script up, use "
            f"`convtune compare {script} [ARGS...]`. To make a workload of its convolutions, use "
            f"`convtune run --record FILE {script} [ARGS...]`."
        )
    return text


def _looks_like_a_script(text: str) -> bool:
    path = Path(text)
    if path.suffix.lower() in (".py", ".pyw", ".pyc"):
        return True
    with contextlib.suppress(OSError):
        if path.is_file():  # A pipe can be read only once.
            with path.open("rb") as file:
                return re.match(rb"#!.*python", file.readline(256)) is not None
    return False


def _states_convolutions(text: str) -> bool:
    """A script can be a workload too, if it quotes HLO or MIOpenDriver's commands."""
    # Imported only now, so that help and usage errors do not wait for PyTorch.
    from convtune.formats.request import Request
    from convtune.formats.workloads import read_workload

    try:
        return bool(read_workload(text, Request(remark=lambda remark: None)))
    except InvalidWorkload:
        return False
