"""Reads a log, keeping every record that is whole."""

import os
import warnings
from pathlib import Path

from convtune.errors import ConvtuneWarning
from convtune.log import framing
from convtune.log.values import InvalidLog, LogRecord


def read_log(path: str | os.PathLike[str]) -> tuple[LogRecord, ...]:
    """The tunings in a log of convtune, TensorFlow or XLA, in the order written.

    What is damaged, or in a later format, is skipped with one warning. Raises InvalidLog for a
    file that is not a log, and OSError for one that cannot be opened.
    """
    from convtune.log import foreign  # Only those who read a log load protobuf.
    from convtune.log.decode import decode

    data = Path(os.path.expanduser(path)).read_bytes()  # noqa: PTH111  As the setting does.
    payloads, lost_bytes = framing.unframe(data)
    if not payloads and not framing.starts_like_a_log(data):
        try:
            return foreign.read(data)
        except InvalidLog as reason:
            raise InvalidLog(
                f"{path} is not a convtune autotuning log, nor TensorFlow's or XLA's: {reason}"
            ) from None
    records, reasons = [], []
    for payload in payloads:
        try:
            records.append(decode(payload))
        except InvalidLog as reason:
            reasons.append(str(reason))
    if reasons and not records:
        raise InvalidLog(f"no record of {path} can be read; the first: {reasons[0]}")
    skipped = [f"{lost_bytes} bytes that were cut short or damaged"] if lost_bytes else []
    if reasons:
        skipped.append(f"{len(reasons)} of {len(payloads)} records (the first: {reasons[0]})")
    if skipped:
        warnings.warn(f"{path}: skipped {' and '.join(skipped)}", ConvtuneWarning, stacklevel=2)
    return tuple(records)
