"""A stored verdict on a JAX convolution as a Result, in which XLA's own time is "before"."""

import dataclasses
from collections.abc import Iterator

from convtune import rewriter
from convtune.core.decision import Failure, PlanSpec, Trial
from convtune.formats.hlo import layer_of
from convtune.report.results import XLA, ReadingTrial, Result, layer_for
from convtune.store.key import Key, digest
from convtune.store.verdicts import ReadingResult, Verdict

_NOT_TRIED = "not tried: "


def verdict_result(key: Key, verdict: Verdict) -> Result:
    """Its problem is the one that its HLO would have as a workload, whichever reading won."""
    call = key.problem
    names = [field.name for field in dataclasses.fields(rewriter.GeneralConvolution)]
    general = rewriter.GeneralConvolution(**{name: call[name] for name in names})
    device = "cuda" if "cuda" in key.environment else "cpu"
    problem = layer_of(XLA, general).problem(device).replace(tf32=call["tf32"])
    xla = Trial(XLA, seconds=verdict.own_seconds)
    readings = [_trial(entry) for entry in verdict.entries]
    return Result(
        layer=layer_for(problem),
        problem=problem,
        best=xla if verdict.winner is None else readings[verdict.winner],
        trials=(xla, *readings),
        before=verdict.own_seconds,
        tuning_seconds=None,
        id=key.path.stem,
        jax_call=(
            f"{rewriter.to_hlo(general).removeprefix('%conv = ')}; "
            f"{call['operand_dtype']} operands at precision {', '.join(call['precision'])}"
        ),
    )


def _trial(entry: ReadingResult) -> ReadingTrial:
    failure = None
    if (message := entry.failure) and message.startswith(_NOT_TRIED):
        failure = Failure(message.removeprefix(_NOT_TRIED), "skipped")
    elif message:
        failure = Failure(message, "wrong" if entry.chain else "declined")
    plan = PlanSpec.parse(entry.chain or "convtune")
    return ReadingTrial(
        plan.algorithm,
        plan.config,
        entry.seconds,
        failure=failure,
        children=plan.children,
        reading=entry.problem,
    )


def tuned_readings(key: Key, verdict: Verdict) -> Iterator[str]:
    """Identifies the decisions that were made on the way to this verdict."""
    for entry in verdict.entries:
        if entry.chain or not (entry.failure or "").startswith(_NOT_TRIED):
            yield reading_identity(key, entry.problem)


def reading_identity(key: Key, problem: str) -> str:
    """Without versions: after an upgrade its decisions are stored anew, but a verdict is not."""
    device = [key.environment.get(name) for name in ("device", "processors")]
    return digest([device, key.limits, problem, key.problem.get("tf32")])
