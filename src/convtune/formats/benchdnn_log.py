"""Picks benchdnn's commands and results out of a log or a script, and makes a batch file of them.

Every line keeps its number, so messages still point into the user's file.
"""

import re
from collections.abc import Iterator

from convtune.core.errors import Unsupported
from convtune.formats.collector import LayerCollector

PAIR = re.compile(r"(g|mb|[io]c|[iokspd][dhw])([0-9]{1,18})_?")
_DESCRIPTOR = rf"(?:{PAIR.pattern}){{3}}"
_PROBLEM = rf"['\"]?(?:{_DESCRIPTOR}|--batch=|--(?:de)?conv(?!\S))"
BATCH_LINE = re.compile(rf"^[ \t$]*+(?:-\S++[ \t]++)*?{_PROBLEM}", re.MULTILINE)
COMMAND = re.compile(rf"benchdnn(?:\.exe)?['\"]?(?=[ \t]++(?:-\S++[ \t]++)*?(?:{_PROBLEM}|\\))")
# A verdict, the progress that -v prints, and a line of --mode=P.
RESULT = re.compile(
    r"__REPRO:|(?:run|create): (?=(?:--\S++ ){0,40}?--(?:de)?conv )|"
    r"(?P<perf>\bperf[,;\t][cg]pu\b)"
)
_OPTIONS_AND_DESCRIPTOR = re.compile(r"\s*+((?:-\S++\s++)*+[^\s,-][^\s,]*+)")
# Docker starts each line of its log with "#12 0.345" or "#12 [2/5]".
_COMMENT = re.compile(r"(?<!\S)#(?![0-9]++ (?:[0-9]++\.[0-9]|\[)).*")
_UNNUMBERED_COMMENT = re.compile(r"(?<!\S)#(?![0-9]).*")
_ANY_COMMAND = re.compile(r"benchdnn(?:\.exe)?['\"]?[ \t]++-")  # Of any driver.
_END_OF_COMMAND = re.compile(r"\s(?:\d?>|[|&;<])|;(?!\S)|`")
# A result shows only the options that differ from benchdnn's defaults.
_DEFAULTS = "--dir=FWD_B --dt=f32"

_Sizes = tuple[int, ...]


def batch_lines(text: str, collector: LayerCollector, source: str) -> list[str]:
    """A text without any command or result is a batch file already, and every word counts."""
    lines = list(map(_without_comment, text.split("\n")))
    if not any(RESULT.search(line) or COMMAND.search(line) for line in lines):
        return lines
    kept = [""] * len(lines)
    command: list[int] = []
    followed: dict[tuple[int, ...], set[_Sizes]] = {}  # A command's rows, and what its results ran.
    results: set[str] = set()
    for rows in _continued(lines):
        line, *others = (lines[row] for row in rows)
        with collector.at(f"line {rows[0] + 1}", source):
            if result := RESULT.search(line):
                joined = line[result.end() :] + "\n".join(["", *others])
                problem = _problem(re.sub(r"\\\n\s*", "", joined), bool(result["perf"]))
                followed.setdefault(tuple(command), set()).add(_sizes(problem.rpartition(" ")[2]))
                if problem not in results:  # One run may be announced, timed and summed up.
                    kept[rows[0]] = f"benchdnn {_DEFAULTS} {problem} benchdnn"
                    results.add(problem)
            elif commands := COMMAND.split(line)[:: COMMAND.groups + 1][1:]:
                kept[rows[0]] = " ".join(f"benchdnn {_before_shell(each)}" for each in commands)
                for row in rows[1:]:
                    kept[row] = _before_shell(lines[row])
                command = rows
            elif BATCH_LINE.match(line) or re.match(r"\s*+--[a-z]", line):
                for row in rows:
                    kept[row] = lines[row]
            else:
                command = [] if _ANY_COMMAND.search(line) else command
                if re.search(_DESCRIPTOR, line) and "_verbose" not in line:
                    collector.remark(
                        "passed over: it has a descriptor, but is no command or result"
                    )
    for its_rows, ran in followed.items():
        rest = _not_in_results("\n".join(kept[row] for row in its_rows), ran)
        for row in its_rows:
            kept[row] = rest if row == its_rows[0] else ""
    return kept


def _without_comment(line: str) -> str:
    """Nobody comments out a result, so in front of one, "#3" is a log's prefix."""
    comment = _UNNUMBERED_COMMENT if RESULT.search(line) else _COMMENT
    return comment.sub("", line).rstrip()


def _not_in_results(command: str, ran: set[_Sizes]) -> str:
    """Results stand for the batch files and for the descriptors that they name. Logs get cut."""
    words = [
        word
        for word in re.sub(r"\\\n\s*", "", command).split()
        if not word.startswith("--batch=") and not (_sizes(word) and _sizes(word) in ran)
    ]
    return " ".join(words) if any(map(_sizes, words)) else ""


def _sizes(word: str) -> _Sizes:
    """What is the same however a descriptor is spelled. Empty for any other word."""
    if not (found := re.match(rf"['\"]?((?:{PAIR.pattern}){{3,}})", word)):
        return ()
    largest = {"g": 1, "ic": 0, "oc": 0, "i": 0, "k": 1, "s": 1, "d": 0}
    for key, value in PAIR.findall(found[1]):
        if (kind := key if key in largest else key[0]) in largest:
            largest[kind] = max(largest[kind], int(value))
    return tuple(largest.values())


def _continued(lines: list[str]) -> Iterator[list[int]]:
    """The indices of each line and of those that its backslash joins to it."""
    rows: list[int] = []
    for index, line in enumerate(lines):
        rows.append(index)
        if not line.endswith("\\") or index == len(lines) - 1:
            yield rows
            rows = []


def _before_shell(text: str) -> str:
    return _END_OF_COMMAND.split(text, maxsplit=1)[0]


def _problem(text: str, is_perf: bool) -> str:
    """Without quotes, which a line of --mode=P doubles."""
    start = text.find("--") if is_perf else 0
    if start < 0:
        raise Unsupported("this perf line has no options; put %prb% in --perf-template")
    if not (found := _OPTIONS_AND_DESCRIPTOR.match(text, start)):
        raise Unsupported("the line ends before its descriptor")
    return " ".join(re.sub(r'\\?"', "", found[1]).rstrip("`;|}").split())
