"""convtune report: writes one self-contained HTML page."""

import os
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from convtune.cli.options import check_not_an_input
from convtune.cli.output import print_json, print_line
from convtune.cli.parser import UsageError
from convtune.cli.results import gather
from convtune.core.files import replacing
from convtune.report import words
from convtune.report.documents import overview
from convtune.report.page import render
from convtune.report.results import Totals


def execute(options: Namespace) -> int:
    path: Path = options.output.expanduser()
    check_writable("--output", path, [*(options.sources or ()), *options.workloads])
    report, code = gather(options, both_layouts=options.both_layouts)
    # Only the last part of a path, as a page gets passed around.
    names = ", ".join(Path(workload).name for workload in options.workloads)
    write_page("--output", path, render(report, options.title or names or "Convolutions"))
    if options.json:
        print_json({"page": str(path)} | overview(report))
        return code
    totals = Totals.of(report.run.in_totals)
    times = words.duration(totals.after)
    if totals.gain:
        times = f"{words.duration(totals.before)} -> {times} ({words.ratio(totals.gain)})"
        times += f", compared with {report.run.baseline}"
    print_line(f"{report.run.device}, {words.counted(totals.problems, 'problem')}: {times}")
    if missing := report.missing:
        print_line(f"Left out, with no result: {len(missing)}, the first being {missing[0]}")
    print_line(f"The page is {path}")
    return code


def write_page(flag: str, path: Path, page: str) -> None:
    try:
        with replacing(path) as draft:
            draft.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UsageError(f"{flag} {path} cannot be written: {error.strerror}") from None


def check_writable(flag: str, path: Path, inputs: Iterable[str | Path]) -> None:
    """Before any tuning, which may take minutes."""
    check_not_an_input(path, inputs, flag)
    # Path's methods raise on a name that is too long; these answer False.
    exists, is_file, is_folder = os.path.exists, os.path.isfile, os.path.isdir
    if exists(path) and not is_file(path):
        raise UsageError(f"{flag} {path} cannot be written: it is not a regular file")
    folder = next(parent for parent in path.absolute().parents if exists(parent))
    if not (is_folder(folder) and os.access(folder, os.W_OK)):
        raise UsageError(f"{flag} {path} cannot be written: {folder} is no writable folder")
