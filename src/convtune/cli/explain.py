"""convtune explain: the costliest problems, every candidate of one, or what changed."""

from argparse import Namespace

from convtune.cli.batch import label_columns, without_configs
from convtune.cli.cache.listing import ID_LENGTH
from convtune.cli.options import selection_of
from convtune.cli.output import ExitCode, print_json, print_line, print_table
from convtune.cli.parser import UsageError
from convtune.cli.results import gather, names_a_workload, recorded
from convtune.core.decision import Trial
from convtune.formats.selection import LayerProblem, Selection
from convtune.report.advice import Report
from convtune.report.changes import NOISE, Changes
from convtune.report.documents import comparison, explanation
from convtune.report.results import (
    XLA,
    Result,
    Run,
    candidate_name,
    caveat_note,
    fast_math_note,
    for_jax_note,
)
from convtune.report.words import counted, duration, in_words, ratio, size

_MOST_PROBLEMS = 6  # One layer in every direction and both layouts.

_FLOORS = {
    "flags": "at the rates given",
    "device": "at rates estimated from the device's properties",
    "data": "as recorded",
}

_MOST_LISTED = 10


def execute(options: Namespace) -> int:
    if options.compare:
        return _compare(options)
    report, code = gather(options, most=_MOST_PROBLEMS)
    if options.json:
        print_json(explanation(report))
        return code
    is_bare = selection_of(options) == Selection() and not (names_a_workload(options) or options.id)
    if len(report.run.results) > (1 if is_bare else _MOST_PROBLEMS):
        _print_costliest(report.run)
    else:
        for index, result in enumerate(report.run.results):
            if index:
                print_line()
            _print_winner(result, report)
            _print_candidates(result, has_costs=report.run.method == "trials")
    for label in report.missing:
        print_line(f"No result for {label}")
    return code


def _print_costliest(run: Run) -> None:
    results = sorted(run.in_totals, key=lambda result: -result.total_after)
    shown, total = results[:_MOST_LISTED], sum(result.total_after for result in results)
    labels, shared = label_columns([LayerProblem(r.layer, r.problem) for r in shown])
    ids = [(result.id or "")[:ID_LENGTH] for result in shown]
    numbers = {
        "count": [str(result.layer.count) for result in shown],
        run.baseline: [duration(result.before) if result.before else "-" for result in shown],
        "tuned": [_time(result.best) for result in shown],
        "gain": [ratio(result.gain) for result in shown],
        "share": [f"{result.total_after / total:.0%}" if total else "-" for result in shown],
    }
    if any(result.layer.count > 1 for result in results):
        measure = "one tuned call, multiplied by the layer's count"
    else:
        measure = "one tuned call, each counted once"
        del numbers["count"]
    print_line(", ".join([run.device, *shared]))
    print_line(
        f"The costliest {len(shown)} of {counted(len(results), 'problem')}, "
        f"by the device time of {measure}:"
    )
    print_line()
    winners = [without_configs(r.best.chain) + " (provisional)" * bool(r.caveat) for r in shown]
    print_table({"id": ids, **labels, "winner": winners}, numbers)
    print_line()
    if note := for_jax_note(run):
        print_line(f"{note}.")
    print_line(f"To see one in full, add its id to this command: --id {ids[0]}")


def _print_winner(result: Result, report: Report) -> None:
    best, problem, run = result.best, result.problem, report.run
    print_line(f"{result.label}, on {run.device}")
    print_line(f"Problem: {problem}{', TF32' if problem.tf32 else ''}")
    if result.jax_call:
        print_line(f"In XLA:  {result.jax_call}")
    if result.for_jax:
        print_line("         it was tuned for JAX; `--environment jax` compares with XLA")
    has_gain = result.gain and best.algorithm != XLA
    against = f", {ratio(result.gain)} over {run.baseline}'s own choice" if has_gain else ""
    time = duration(result.after) if result.after else "not timed"
    print_line(f"Winner:  {in_words(best)}, {time}{against}")
    rivals = [trial for trial in result.trials if trial.may_win and trial.seconds]
    quickest = min(rivals, key=lambda trial: trial.seconds or 0, default=best)
    if run.method != "bench" and (quickest.seconds or 0) < result.after:
        why = _why_it_lost(quickest, result)
        print_line(f"         {in_words(quickest)} has less device time, but {why}")
    if note := fast_math_note(result):
        print_line(f"         {note}")
    if (lean := result.best_no_workspace) and lean.seconds and best.workspace_bytes:
        print_line(f"         without workspace: {in_words(lean)}, {duration(lean.seconds)}")
    if best.spreads_nan:
        print_line("         it spreads NaN beyond its window; --contain-nan rules that out")
    if result.caveat:
        print_line(f"Caveat:  {caveat_note(result.caveat)}")
    if result.floor:
        print_line(f"Floor:   {duration(result.floor)}, {_FLOORS[report.rates.origin]}")
    else:
        print_line("Floor:   unknown; give --bandwidth, with --peak-tflops or --float32-tflops")
    print_line()


def _why_it_lost(quickest: Trial, result: Result) -> str:
    winner = result.best
    if result.jax_call:
        return "convtune takes over from XLA only where it is clearly faster"
    if result.caveat == "predicted":
        return "times played no part in the choice"
    if quickest.cost >= winner.cost:
        return "its host time counts too"
    if quickest.workspace_bytes > winner.workspace_bytes:
        return "a near tie goes to the one with less workspace"
    return "a near tie"


def _print_candidates(result: Result, has_costs: bool) -> None:
    ranked = result.ranked()
    passed = [trial for trial in ranked if trial.may_win or trial == result.best]
    deviating = [trial for trial in ranked if trial.ok and trial not in passed]
    failed = [trial for trial in ranked if not trial.ok]
    numbers = {
        "time": [_time(trial) for trial in passed],
        "over\nfloor": [ratio(result.over_floor(trial)) for trial in passed],
        "host time\ncharged": [duration(t.host_seconds) if t.host_seconds else "-" for t in passed],
        "workspace": [size(trial.workspace_bytes) for trial in passed],
        "error": ["-" if trial.error is None else f"{trial.error:.1e}" for trial in passed],
    }
    if not has_costs:
        del numbers["host time\ncharged"], numbers["workspace"]
    if all(trial.error is None for trial in passed):
        del numbers["error"]
    print_table({"candidate": [candidate_name(trial) for trial in passed]}, numbers)
    if deviating:
        print_line()
        print_line(f"{counted(len(deviating), 'candidate')} that only fast_math=True allows:")
    for trial in deviating:
        print_line(f"  {candidate_name(trial)}: {_time(trial)}: {trial.deviation}")
    if failed:
        print_line()
        print_line(f"{counted(len(failed), 'candidate')} out:")
    for trial in failed:
        if (failure := trial.failure) is not None:
            reason = " ".join(failure.split())
            print_line(f"  {candidate_name(trial)}: {failure.kind}: {reason}")


def _time(trial: Trial) -> str:
    return duration(trial.seconds) if trial.seconds else "-"


def _compare(options: Namespace) -> int:
    wanted = options.environment or [None]
    if options.sources or len(wanted) > 2:
        raise UsageError("--compare takes no --from, and --environment at most twice: old, new")
    old, new = (
        recorded(options, [path], environment).run
        for path, environment in zip(options.compare, (wanted[0], wanted[-1]), strict=True)
    )
    changes = Changes.between(old, new)
    if options.json:
        print_json(comparison(changes))
        return ExitCode.OK
    print_line("The environment changed:" if changes.environment else "No change of environment.")
    for name, values in changes.environment.items():
        before, after = ("not recorded" if value is None else value for value in values)
        print_line(f"  {name}: {before} -> {after}")
    print_line()
    _print_changed(changes)
    _print_summary(changes)
    return ExitCode.OK


def _print_changed(changes: Changes) -> None:
    if not (changed := [c for c in changes.matched if c.new_winner or c.faster or c.slower]):
        return
    traits = {
        trait: [str(getattr(change.new.layer, trait)) for change in changed]
        for trait in ("direction", "dtype", "layout")
    }
    winners = [" -> ".join(c.winners) if c.new_winner else c.winners[1] for c in changed]
    print_table(
        {"layer": [change.new.layer.name for change in changed], **traits, "winner": winners},
        {
            "old": [duration(change.old.after) for change in changed],
            "new": [duration(change.new.after) for change in changed],
            "speedup": [ratio(change.speedup) for change in changed],
        },
    )
    print_line()


def _print_summary(changes: Changes) -> None:
    if matched := changes.matched:
        print_line(
            f"{counted(len(matched), 'problem')} in both: "
            f"{sum(change.new_winner for change in matched)} with another winner, "
            f"{sum(change.faster for change in matched)} faster and "
            f"{sum(change.slower for change in matched)} slower by over {NOISE:.0%}. "
            f"Speedup: {ratio(changes.mean_speedup)} (geometric mean)."
        )
    else:
        print_line("No problem is in both.")
    for side, results in (("old", changes.only_old), ("new", changes.only_new)):
        if results:
            print_line(f"{counted(len(results), 'problem')} only in the {side}:")
        for result in results[:_MOST_LISTED]:
            print_line(f"  {result.problem}")
        if len(results) > _MOST_LISTED:
            print_line(f"  and {len(results) - _MOST_LISTED} more, which --json lists")
