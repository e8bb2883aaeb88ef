"""Every command, and the flags that are its own. Nothing here may import PyTorch."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from convtune.cli import flags
from convtune.core.errors import ConvtuneError
from convtune.version import __version__

_ID = "a decision's id, or its first characters, from convtune cache list"


class UsageError(ConvtuneError):
    """The command line asks for something that cannot be done."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="convtune",
        description="Finds, checks and remembers the fastest way to run each convolution.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"convtune {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")

    def command(
        name: str, purpose: str, *groups: Callable[[argparse.ArgumentParser], None]
    ) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        for add in groups:
            add(added)
        return added

    purpose = "time a PyTorch program without and with convtune"
    command("compare", purpose, flags.program, flags.compare, flags.json, flags.settings)
    measuring = (flags.workloads_and_device, flags.json, flags.selection, flags.settings)
    command(
        "tune",
        "tune a workload and store the decisions",
        *measuring,
        flags.log,
        flags.load,
        flags.supervision,
        flags.ranks,
    )
    command(
        "check",
        "run one candidate under every guard",
        flags.candidate,
        flags.load,
        flags.json,
        flags.settings,
    )
    bench = command("bench", "time convtune beside PyTorch and the floor", *measuring, flags.bench)
    _switch(bench, "--in-model", "time with operands in no cache, and another kernel between calls")
    purpose = "run an unchanged PyTorch program, tuned"
    command("run", purpose, flags.program, flags.run, flags.settings, flags.log)
    command(
        "shapes",
        "print a workload's convolutions as CSV",
        flags.workloads,
        flags.json,
        flags.selection,
    )
    _add_explain_and_report(command)
    command("cache", "list, share, pin, check and clean the stored decisions", _cache_actions)
    log = command("log", "print an autotuning log of convtune, TensorFlow or XLA", flags.json)
    log.add_argument("file", metavar="FILE", help="the log")
    _switch(log, "--all", "also list the candidates that declined or were skipped")
    command("doctor", "show what convtune can use on this machine", flags.json, flags.settings)
    return parser


def _add_explain_and_report(command: Callable[..., argparse.ArgumentParser]) -> None:
    shared = (flags.workloads, _device, flags.json, _sources, flags.selection, flags.settings)
    explain = command("explain", "show what costs most, why a winner won, or what changed", *shared)
    explain.add_argument(
        "--compare",
        nargs=2,
        type=flags.path,
        metavar=("OLD", "NEW"),
        help="show what changed between two sources",
    )
    explain.add_argument(
        "--id", help="show the problem with this id in full; a bare convtune explain lists the ids"
    )
    report = command("report", "write an HTML page of what was won and why", *shared)
    report.add_argument(
        "-o",
        "--output",
        type=flags.path,
        default=Path("convtune-report.html"),
        metavar="FILE",
        help="the page; default: convtune-report.html",
    )
    report.add_argument("--title", help="the page's heading; default: the workload's name")
    report.add_argument(
        "--both-layouts",
        action="store_true",
        help="also tune each layer in the other layout, for advice on which to use",
    )
    for parser in (explain, report):
        parser.epilog = "Without a workload, this command takes all that its source holds."


def _device(parser: argparse.ArgumentParser) -> None:
    help = "cpu, cuda or cuda:N; a GPU that is not here is looked up in the store"
    parser.add_argument("--device", help=help)


def _sources(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "earlier results", "These need no device, and nothing is tuned for them."
    )
    group.add_argument(
        "--from",
        dest="sources",
        action="append",
        type=flags.path,
        metavar="SOURCE",
        help="a store, a log, or the JSON of tune or bench; may be repeated",
    )
    group.add_argument(
        "--environment",
        action="append",
        metavar="TEXT",
        help="of a source's environments, take the one with this text (H200, cudnn=91900); "
        "default: the newest",
    )
    rates = [
        ("--peak-tflops", "N", "the device's 16-bit TFLOP/s, for floors; TF32 gets half"),
        ("--float32-tflops", "N", "its TFLOP/s without tensor cores"),
        ("--bandwidth", "N", "its memory's TB/s"),
    ]
    for flag, metavar, help in rates:
        group.add_argument(flag, type=flags.rate, metavar=metavar, help=help)


def _cache_actions(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", title="actions", required=True)

    def action(name: str, purpose: str, dry_run: bool = False) -> argparse.ArgumentParser:
        added = actions.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        flags.json(added)
        added.add_argument("--cache-dir", metavar="FOLDER", help="outranks CONVTUNE_CACHE_DIR")
        if dry_run:
            _switch(added, "--dry-run", "say what would change, and change nothing")
        return added

    listing = action("list", "list the decisions, verdicts, pins, denials and crash notes")
    _switch(listing, "--inner", "also list the inner problems of forms")

    export = action("export", "write the store to one JSON file, which holds no code")
    export.add_argument(
        "file", type=flags.path, metavar="FILE", help="the file to write, or - to print it"
    )
    _switch(export, "--this-machine", "leave out what does not hold on this machine")

    merge = action("import", "merge exports into the store", dry_run=True)
    merge.add_argument("files", type=flags.path, nargs="+", metavar="FILE", help="an export")
    _switch(merge, "--overwrite", "the import wins every conflict; default: higher effort wins")

    pin = action("pin", "fix a problem's algorithm")
    pin.add_argument("id", metavar="ID", help=_ID)
    help = "one that passed its check on this problem; default: the winner"
    pin.add_argument("algorithm", nargs="?", metavar="ALGORITHM", help=help)
    _switch(pin, "--remove", "lift the pin")

    deny = action("deny", "ban an algorithm, inside forms too")
    deny.add_argument("algorithm", metavar="ALGORITHM", help="its name")
    deny.add_argument("id", nargs="?", metavar="ID", help=f"{_ID}; default: every problem")
    _switch(deny, "--remove", "lift the denial")

    verify = action("verify", "rebuild this machine's winners, and check their results again")
    verify.add_argument("ids", nargs="*", metavar="ID", help=f"{_ID}; default: all")
    _switch(verify, "--remove", "remove the decisions that fail, so that they are tuned again")

    prune = action("prune", "remove what is stale or damaged", dry_run=True)
    _switch(prune, "--other-devices", "also remove the entries of devices that this machine lacks")
    help = "then remove the oldest files until the rest fit SIZE: 200MiB, 1GB, ..."
    prune.add_argument("--max-size", metavar="SIZE", help=help)

    clear = action(
        "clear",
        "remove the decisions, verdicts, layouts, crash notes and compiled code",
        dry_run=True,
    )
    _switch(clear, "--rules", "also remove the pins and denials")


def _switch(parser: argparse.ArgumentParser, flag: str, help: str) -> None:
    parser.add_argument(flag, action="store_true", help=help)
