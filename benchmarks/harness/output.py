"""Results go out as soon as they exist, so that a run which is cut short still counts."""

import argparse
import json
import time
from pathlib import Path


def parser_for(doc: str) -> argparse.ArgumentParser:
    """With the options that every script takes."""
    parser = argparse.ArgumentParser(
        description=doc, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--output", type=Path, help="a file to append JSON lines to")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--timeout", type=float, default=180, help="seconds for one stage of one contender"
    )
    return parser


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, got {number}")
    return number


def mebibytes(size: int) -> str:
    return f"{size / 2**20:.0f} MiB"


class Output:
    def __init__(self, options: argparse.Namespace) -> None:
        self.failures = 0
        self._path = options.output
        self._started = time.perf_counter()
        self.emit("options", None, **vars(options))

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def emit(self, kind: str, text: str | None, /, **fields: object) -> None:
        at = self.seconds
        if text is not None:
            print(f"[{at:5.1f}] {text}\n", end="", flush=True)
        if self._path is not None:
            with self._path.open("a") as file:
                # One write, as several threads emit.
                file.write(json.dumps({"kind": kind, "at": at, **fields}, default=str) + "\n")

    def fail(self, error: object, **fields: object) -> None:
        self.failures += 1
        self.emit("failure", f"FAILED {error}", error=str(error), **fields)
