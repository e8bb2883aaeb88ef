"""convtune compare: runs a program several times, without and with convtune in turns."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from convtune.cli.compared import PROFILED_STEPS, Activity, Run
from convtune.cli.options import settings_of
from convtune.cli.output import ExitCode, print_json, print_line, print_message
from convtune.cli.parser import UsageError
from convtune.cli.report import check_writable, write_page
from convtune.cli.run import program_of
from convtune.comparison.findings import conclude
from convtune.comparison.result import FEWEST_ROUNDS
from convtune.comparison.side import Side, prepare
from convtune.core.errors import ConvtuneError
from convtune.core.files import decode_text
from convtune.core.settings import Mode, Settings
from convtune.report.words import counted

_LINES_SHOWN = 30

Windows = list[tuple[Activity, int]]


def execute(options: Namespace) -> int:
    argv, settings = program_of(options), settings_of(options)
    if options.runs < FEWEST_ROUNDS:
        raise UsageError(
            f"--runs must be at least {FEWEST_ROUNDS} for a spread, got {options.runs}"
        )
    if options.steps is not None and options.steps < 1:
        raise UsageError(f"--steps must be at least 1, got {options.steps}")
    if options.html:
        if options.html.suffix == ".py":  # FILE was forgotten, as in --html train.py config.py.
            raise UsageError(f"--html takes the page to write, then the script; got {options.html}")
        check_writable("--html", options.html, argv[:1])
    prepare(resolved := Settings.of(**settings))
    print_message(
        f"compare runs {argv[0]} at least {1 + 2 * options.runs} times, and stops it once it has "
        "seen enough steps; whatever it writes or sends until then happens each time"
    )

    print_message("run 1: tuning, and finding the steps")
    found = _start(Run(argv, options.module, settings, options.steps, Side(), resolved.mode))
    sides = {True: Side(), False: found.side}
    plan = _plan(found, options.runs)
    for number, (is_baseline, windows) in enumerate(plan, 2):
        how = "without" if is_baseline else "with"
        print_message(f"run {number} of {1 + len(plan)}: {how} convtune")
        mode: Mode = "off" if is_baseline else "cached" if found.mode == "tune" else found.mode
        run = replace(found, side=sides[is_baseline], mode=mode, windows=windows)
        sides[is_baseline] = _start(run).side

    comparison = conclude(sides[True], sides[False], _method(found, options.runs, 1 + len(plan)))
    if options.json:
        print_json(comparison.to_dict())
    else:
        for line in str(comparison).splitlines():
            print_line(line)
    if options.html:
        write_page("--html", options.html, comparison.to_html(Path(argv[0]).name))
        print_message(f"the page is {options.html}")
    return ExitCode.OK


def _plan(found: Run, runs: int) -> list[tuple[bool, Windows]]:
    """Whether each run is the baseline, and what it measures. The last ones do more, if it fits."""
    steps = found.steps or 1
    order = [side for index in range(runs) for side in (True, False)[:: -1 if index % 2 else 1]]
    plan: list[tuple[bool, Windows]] = [(side, [("timing", steps)]) for side in order]
    profiling: tuple[Activity, int] = ("profiling", min(steps, PROFILED_STEPS))
    more: list[tuple[bool, tuple[Activity, int]]] = [(False, profiling), (True, profiling)]
    for side, window in [*more, (True, ("surveying", 1))]:
        last = [windows for each, windows in plan if each == side][-1]
        if found.warm_up + sum(count for _, count in [*last, window]) <= found.marks:
            last.append(window)
        else:
            plan.append((side, [window]))
    return plan


def _method(found: Run, runs: int, total: int) -> str:
    ran = f"The program ran {total} times"
    if (marker := found.marker) is None:
        return f"A step is the whole program, as no model or optimizer recurs in it. {ran}."
    call = f"{marker.class_name}.step()" if marker.is_optimizer else marker.class_name
    timed = counted(found.steps or 1, "step")
    each = f"each side was timed in {runs} runs of {timed}"
    return f"A step lasts from one call of {call} to the next. {ran}, and {each}."


def _start(run: Run) -> Run:
    """The program's output is shown only if it fails."""
    # The program, or a process that it starts, may enable convtune for itself.
    environment = os.environ | {f"CONVTUNE_{k.upper()}": str(v) for k, v in run.settings.items()}
    environment["CONVTUNE_MODE"] = run.mode
    with tempfile.TemporaryDirectory(prefix="convtune-") as folder:
        order, output = Path(folder, "run"), Path(folder, "output")
        order.write_bytes(pickle.dumps(replace(run, is_complete=False)))
        with output.open("wb") as file:
            code = _call(order, file, environment)
        done: Run = pickle.loads(order.read_bytes())
        if code == 0 and done.is_complete:
            return done
        for line in decode_text(output.read_bytes()).splitlines()[-_LINES_SHOWN:]:
            print(line, file=sys.stderr)
    how = f"{run.argv[0]}, run {'without' if run.mode == 'off' else 'with'} convtune,"
    if code:
        raise ConvtuneError(f"{how} failed with exit code {code}")
    raise ConvtuneError(
        f"{how} ended before it could be measured. Every run must take the same steps, so one "
        "must not resume where another stopped, nor end with os._exit()"
    )


def _call(order: Path, output: BinaryIO, environment: dict[str, str]) -> int:
    """In a session of its own, as a program that saw Ctrl-C might save over a good checkpoint."""
    with contextlib.ExitStack() as stack:
        for number in (each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")):
            if signal.getsignal(number) == signal.SIG_DFL:  # It would leave the program running.
                signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        process = subprocess.Popen(
            [sys.executable, "-c", "from convtune.cli.compared import main; main()", order],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
        )
        try:
            return process.wait()
        finally:
            process.kill()
            process.wait()
            if sys.platform != "win32":
                # What it started. multiprocessing's tracker outlives this signal, and cleans up.
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGTERM)
