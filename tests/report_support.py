"""Made-up decisions of a GPU that no machine has, so that every sum is known beforehand."""

import json
from dataclasses import asdict

from convtune.core.decision import Decision, Failure, PlanSpec, Trial
from convtune.core.problem import Problem
from convtune.rewriter import GeneralConvolution
from convtune.store.folder import Store
from convtune.store.key import Key
from convtune.store.verdicts import ReadingResult, Verdict, Verdicts

HOSTILE = "</title></script><img src=x onerror=window.hit=1>'{{7*7}}[bold]&amp;"
ENVIRONMENT = {"device": "Imaginary GPU", "processors": 7, "torch": "2.11.0", "cudnn": 91900}
LIMITS = {"workspace_bytes": 1 << 32, "deterministic": False, "registered": {}}

WORKLOAD = f"""name,input,weight,count,direction,dtype
stem,8x16x32x32,16x16x1x1,1,forward,bfloat16
block,8x32x32x32,32x32x1x1,10,forward,bfloat16
{HOSTILE},8x64x32x32,64x64x1x1,2,forward,bfloat16
"""


def problem(channels, **changes):
    shapes = (8, channels, 32, 32), (channels, channels, 1, 1)
    return Problem(*shapes, **{"dtype": "bfloat16", "device": "cuda"} | changes)


def decision(problem, before, after, engine=48):
    """Times are in microseconds."""
    inner = PlanSpec("cudnn", {"engine": engine, "k2": 1})
    best = Trial("space_to_depth", {}, after * 1e-6, 0.0, 2048, 1e-3, children=(inner,))
    own = Trial("pytorch", {}, before * 1e-6, error=2e-3)
    declined = Trial("fft", failure=Failure("needs stride 1 <b>\x1b[31m", "declined"))
    wrong = Trial("mine", error=0.5, failure=Failure("is off by 0.5", "wrong"))
    return Decision(problem, best, own, (declined, own, wrong, best), "normal", 1.5)


def key_of(decision, limits=LIMITS, **environment):
    return Key(ENVIRONMENT | environment, limits, decision.problem.to_json())


def save(folder, *decisions, **key):
    for each in decisions:
        Store(folder).save(key_of(each, **key), each)
    return folder


def model(**changes):
    """WORKLOAD's decisions: 900 + 10 x 100 + 2 x 50 us before, and 300 + 10 x 80 + 2 x 9 after."""
    times = {16: (900, 300), 32: (100, 80), 64: (50, 9)}
    return [decision(problem(width, **changes), *pair) for width, pair in times.items()]


def save_verdict(folder, channels, xla, ours, won=True, call=(), **environment):
    """As JAX's tuning leaves it, with its reading's decision. Times are in microseconds."""
    reading, other = problem(channels), problem(channels, direction="backward_input")
    made = decision(reading, 7777, 1)  # Neither time belongs in a comparison with XLA.
    entries = (
        ReadingResult(str(reading), made.best.chain, ours * 1e-6),
        ReadingResult(str(other), failure=f"not tried: {HOSTILE}"),
    )
    fields = asdict(GeneralConvolution(reading.input, reading.weight, dtype="bfloat16")) | {
        "operand_dtype": "bfloat16",
        "precision": ["DEFAULT", "DEFAULT"],
        "tf32": False,
        "readings": [entry.problem for entry in entries],
    }
    versions = {"cuda": "13.0", "jax": "0.10.2", "jaxlib": "0.10.2", "xla": []}
    fields = json.loads(json.dumps(fields | dict(call)))
    key = Key(ENVIRONMENT | versions | environment, LIMITS, fields)
    Verdicts(folder).save(key, Verdict("normal", xla * 1e-6, entries, 0 if won else None))
    return save(folder, made, **environment)


def save_jax_model(folder, **environment):
    """400 + 200 us with XLA, and 100 + 200 after: the second is too near to be taken over."""
    save_verdict(folder, 24, 400, 100, **environment)
    return save_verdict(folder, 48, 200, 198, won=False, **environment)
