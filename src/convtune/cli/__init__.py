"""The command line. Each command is the module of its name, with `execute(options) -> int`."""

import importlib
import os
import sys
from collections.abc import Sequence

from convtune.cli.output import ExitCode, print_message
from convtune.cli.parser import UsageError, build_parser
from convtune.cli.scripts import ScriptAsWorkload
from convtune.core.errors import ConvtuneError, InvalidProblem, InvalidSetting, InvalidWorkload
from convtune.core.notices import say


def main(argv: Sequence[str] | None = None) -> int:
    try:
        code = _dispatch(argv)
        if not sys.stdout.closed:
            sys.stdout.flush()
    except (UsageError, ScriptAsWorkload, InvalidProblem, InvalidSetting, InvalidWorkload) as error:
        print_message(str(error))
        return ExitCode.BAD_INPUT
    except ConvtuneError as error:
        say(str(error))
        return ExitCode.FAILED
    except KeyboardInterrupt:
        say("interrupted")
        return ExitCode.INTERRUPTED
    except BrokenPipeError:
        # Python flushes again at exit, and would complain about the same pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ExitCode.PIPE_CLOSED
    return code


def _dispatch(argv: Sequence[str] | None) -> int:
    parser = build_parser()
    try:
        options = parser.parse_args(argv)
    except SystemExit:  # After --help or --version.
        return ExitCode.OK
    if options.command is None:
        parser.print_help()
        return ExitCode.OK
    # Imported only now, so that help and usage errors do not wait for PyTorch.
    code: int = importlib.import_module(f"convtune.cli.{options.command}").execute(options)
    return code
