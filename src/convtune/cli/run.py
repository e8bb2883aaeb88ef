"""convtune run: runs an unchanged program as python would, with convtune enabled or recording."""

import atexit
import builtins
import os
import pkgutil
import runpy
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

import convtune
from convtune.cli.options import settings_of
from convtune.cli.output import ExitCode, print_message
from convtune.cli.parser import UsageError
from convtune.core.decision import Decision
from convtune.core.errors import InvalidWorkload
from convtune.core.notices import say
from convtune.core.problem import Problem
from convtune.formats.csv_file import write_csv
from convtune.formats.request import Request
from convtune.integrations.torch.recording import Recording
from convtune.report.results import Result, Totals
from convtune.report.words import counted, duration
from convtune.runtime import autotuner, state
from convtune.runtime.state import Stats


def execute(options: Namespace) -> int:
    argv = program_of(options)
    finish = _start(options, argv[0])
    # Registered before the program's own handlers, so it runs after them and after its threads.
    atexit.register(_at_exit, os.getpid(), finish)
    return run_program(argv, options.module)


def program_of(options: Namespace) -> list[str]:
    argv: list[str] = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not argv:
        name = options.command
        raise UsageError(f"{name} needs a script, or -m and a module (see convtune {name} --help)")
    if not options.module and not os.access(argv[0], os.R_OK):
        raise UsageError(f"{argv[0]}: there is no such script, or it cannot be read")
    return argv


def run_program(argv: Sequence[str], is_module: bool) -> int:
    sys.argv = list(argv)
    try:
        (_run_module if is_module else _run_path)(argv[0])
    except (Exception, KeyboardInterrupt) as error:
        frames = _programs_frames(error.__traceback__)
        if frames is None and isinstance(error, ImportError):  # It never started.
            atexit.unregister(_at_exit)
            raise UsageError(str(error)) from None
        sys.last_value = error  # As python does. A program that failed finishes no tuning.
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return ExitCode.INTERRUPTED if isinstance(error, KeyboardInterrupt) else ExitCode.FAILED
    return ExitCode.OK


def _start(options: Namespace, script: str) -> Callable[[], None]:
    """Returns what to do when the program has ended."""
    settings = settings_of(options)
    if options.record is None:
        convtune.enable(**settings)
        served: dict[Problem, Decision] = {}
        state.observers.append(lambda decision: served.update({decision.problem: decision}))
        return lambda: _summarize(served)
    if settings:
        flag = next(iter(settings)).replace("_", "-")
        raise UsageError(f"--record tunes nothing, so it takes no --{flag}")
    return _start_recording(options.record, script)


def _run_module(name: str) -> None:
    _search_first(Path.cwd())
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _run_path(script: str) -> None:
    path = Path(script).absolute()
    if pkgutil.get_importer(script) is not None or path.suffix == ".pyc":
        _search_first(path.parent if path.suffix == ".pyc" else path)
        runpy.run_path(script, run_name="__main__")
        return
    # Unlike runpy.run_path, python makes __file__ absolute but leaves sys.argv[0] as typed, and
    # the script stays __main__ for the threads and exit handlers that outlive its last line.
    _search_first(path.resolve().parent)
    main = sys.modules["__main__"] = ModuleType("__main__")
    loader = SourceFileLoader("__main__", str(path))
    vars(main).update(__file__=str(path), __loader__=loader, __cached__=None, __builtins__=builtins)
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(main))


def _search_first(folder: Path) -> None:
    """Python put convtune's own folder first on the import path; the program's replaces it."""
    if not sys.flags.safe_path:
        sys.path[0] = str(folder)


def _programs_frames(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    return frames


def _at_exit(process: int, finish: Callable[[], None]) -> None:
    if os.getpid() == process:  # A forked child inherits the handler.
        finish()


def _summarize(served: Mapping[Problem, Decision]) -> None:
    autotuner.finish_at_exit()
    for line in summary(convtune.stats(), served.values()):
        say(line)


def summary(stats: Stats, served: Iterable[Decision]) -> list[str]:
    """`served` holds the decisions that the program used. Each problem counts once."""
    lines = [
        f"{counted(stats.problems_tuned, 'problem')} tuned in {stats.tuning_seconds:.1f} s, "
        f"{stats.cache_hits} found in the store"
    ]
    if stats.problems_borrowed:
        lines[0] += f", {stats.problems_borrowed} given another size's winner"
    distinct = {decision.problem: decision for decision in served}
    if count := sum(decision.caveat == "predicted" for decision in distinct.values()):
        lines.append(
            f"{counted(count, 'winner')} chosen without timing, under PyTorch's deterministic flags"
        )
    totals = Totals.of([r for r in map(Result.of, distinct.values()) if r.gain])
    if totals.gain:  # No ratio is printed, as it would be read as the program's speedup.
        which = counted(len(distinct), "problem")
        if totals.problems < len(distinct):  # A fused one has no time for PyTorch.
            which = f"{totals.problems} of {which}"
        lines += [
            f"device time of {which}, each timed alone during tuning and counted once: "
            f"{duration(totals.before)} with PyTorch's choice, {duration(totals.after)} tuned",
            "that is not your program's speed: it leaves out how often each problem runs, "
            "the host's overhead for each call (convtune's too), and all other work",
        ]
    if distinct:
        lines.append(
            "for the real step time without and with convtune, "
            "use `convtune compare SCRIPT [ARGS...]`"
        )
    return lines


def _start_recording(path: Path, script: str) -> Callable[[], None]:
    """Returns what writes the program's convolutions to the file."""
    target = path.absolute()  # The program may change its folder.
    if target.resolve() == Path(script).resolve():
        raise UsageError(f"--record {path} would overwrite the script")
    if target.suffix == ".py":  # FILE was forgotten, as in --record train.py config.py.
        raise UsageError(f"--record takes the CSV file to write, then the script; got {path}")
    if target.is_dir() or not os.access(target if target.exists() else target.parent, os.W_OK):
        raise UsageError(f"{path}: cannot be written")
    # The hooks of a program that calls enable() itself would displace the recording's.
    os.environ["CONVTUNE_MODE"] = "off"
    recording = Recording()
    recording.start()

    def finish() -> None:
        try:
            layers = recording.layers(script, Request(remark=print_message))
            with target.open("w", encoding="utf-8", newline="") as file:
                write_csv(layers, file)
        except InvalidWorkload as error:
            print_message(f"{error}; {path} is not written")
        except OSError as error:
            print_message(f"{path}: cannot be written: {error.strerror}")
        else:
            calls = counted(sum(layer.count for layer in layers), "call")
            print_message(f"{counted(len(layers), 'problem')} from {calls} written to {path}")

    return finish
