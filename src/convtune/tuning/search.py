"""Finds the fastest correct candidate for one problem, in bounded time."""

import contextlib
import math
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from convtune.backends.base import Algorithm, Declined, Limits, not_meant_for
from convtune.core import torch_internals
from convtune.core.decision import Caveat, Config, Decision, Failure, Trial
from convtune.core.errors import NoAlgorithmWorked
from convtune.core.hardware import hardware_of
from convtune.core.problem import Problem
from convtune.core.threads import parallel_map
from convtune.tuning import memory, watch
from convtune.tuning.case import Case
from convtune.tuning.timing import timer_for
from convtune.tuning.trial import Candidate, Profiler, failure_from, prepare

NEAR_TIE = 1.01
_FINALIST = 1.12  # Times the best cost.
_NOTICEABLE_SECONDS = 0.01
_SLOWEST_ENGINE = 500  # Times the best cost.
_PROBING_RUNS = 15  # About.
_MOST_FINALISTS = 5
_LONG_RUN_SECONDS = 0.02  # A run this long varies little.
_SECOND_LOOK = 0.2  # Seconds. A longer run is not worth repeating.
_FINAL_ATTEMPTS = 3
STEADY_DEVICES = ("cuda",)  # A CPU's times scatter even when it is idle.
_WORTH_REFINING = 1.25
_ALWAYS_TRIED = 12  # Of each list, whatever the time: PyTorch's own tuner tries 10.


@dataclass(frozen=True)
class Budget:
    """What one effort level spends. Times are for one algorithm's first list, and for refining."""

    list_seconds: float
    refine_seconds: float
    final_rounds: int
    compile_above_floor: float  # Compile only while the best time is this many floors or more.
    skip_margin: float  # Skip an algorithm whose fastest possible time is this many bests.
    lean_seconds: float  # The most that a slow candidate without workspace may cost.
    hopeless_margin: float = 20.0  # A candidate of this many bests ends its list.


BUDGETS = {
    "quick": Budget(0.0, 0.0, 3, math.inf, 1.0, 0.2),
    "normal": Budget(0.05, 0.07, 5, 1.1, 1.0, 1.0),
    "thorough": Budget(2.0, 4.0, 15, 0.0, 40.0, math.inf, 200.0),
}


@contextlib.contextmanager
def trial_mode(problem: Problem) -> Iterator[None]:
    """Shields trials from the caller's autograd, autocast and current device."""
    on_gpu = problem.device.type == "cuda"
    device = torch.cuda.device(problem.device) if on_gpu else contextlib.nullcontext()
    with device, torch.no_grad(), torch_internals.without_autocast():
        yield


def search(
    problem: Problem,
    algorithms: Sequence[Algorithm],
    limits: Limits,
    baseline: Algorithm | None = None,
) -> Decision:
    """Raises NoAlgorithmWorked if no candidate passes."""
    started = time.perf_counter()
    with _searching(problem, algorithms, limits, baseline) as searching:
        trials = searching.run(algorithms, memory.spare_bytes(problem, limits))
    caveat: Caveat | None = "disturbed" if searching.was_disturbed else None
    return _decision(problem, trials, limits, started, caveat)


def quick_search(
    problem: Problem,
    guesses: Sequence[Candidate],
    limits: Limits,
    baseline: Algorithm | None,
    with_finals: bool = False,
) -> Decision:
    """The best of a few prepared candidates, checked in full. Without finals, times are rough."""
    started = time.perf_counter()
    with _searching(problem, [], limits, baseline) as searching:
        trials = searching.quick_search(guesses, with_finals)
    return _decision(problem, trials, limits, started, "glanced")


def first_that_passes(
    problem: Problem,
    candidates: Iterable[Candidate],
    limits: Limits,
    baseline: Algorithm,
    named: Container[str],
) -> Decision:
    """No time plays a part. Algorithms that the user has `named` need not be drop-ins."""
    started, profiler, trials = time.perf_counter(), profiler_for(problem, limits, None), []
    lacks_baseline = True
    for candidate in candidates:
        is_baseline = candidate.trial.algorithm == baseline.name
        if candidate.plan is not None and lacks_baseline and not is_baseline:
            profiler.check(_as_baseline(baseline, problem))
            lacks_baseline = False
        profiler.check(candidate)
        profiler.sample(candidate, 1)
        if not is_baseline or limits.contain_nan:  # The flags vouch for PyTorch's own bits.
            profiler.probe(candidate, trust_its_mark=True)
        trials.append(best := candidate.trial)
        if best.may_win or (best.ok and best.algorithm in named):
            lean, seconds = None if best.workspace_bytes else best, time.perf_counter() - started
            return Decision(problem, best, lean, tuple(trials), limits.effort, seconds, "predicted")
    raise _nothing_worked(problem, tuple(trials))


def _nothing_worked(problem: Problem, trials: tuple[Trial, ...]) -> NoAlgorithmWorked:
    reasons = "".join(f"\n  {trial.label}: {trial.failure or trial.deviation}" for trial in trials)
    error = NoAlgorithmWorked(f"No algorithm worked for {problem}:{reasons}")
    error.trials = trials
    return error


def _decision(
    problem: Problem,
    trials: tuple[Trial, ...],
    limits: Limits,
    started: float,
    caveat: Caveat | None,
) -> Decision:
    if (best := best_of(trials)) is None:
        raise _nothing_worked(problem, trials)
    lean = best_of([trial for trial in trials if not trial.workspace_bytes])
    seconds = time.perf_counter() - started
    return Decision(problem, best, lean, trials, limits.effort, seconds, caveat)


def best_of(trials: Sequence[Trial], by_name: bool = False) -> Trial | None:
    """Of those nearly as fast as the fastest, the one that needs the least workspace.

    If the user has asked for them `by_name`, and none is a drop-in, the others will do.
    """
    passed = [trial for trial in trials if trial.may_win]
    passed = passed or [trial for trial in trials if by_name and trial.ok]
    least = min((trial.cost for trial in passed), default=0.0)
    tied = [trial for trial in passed if trial.cost <= NEAR_TIE * least]
    return min(tied, key=lambda trial: (trial.workspace_bytes, trial.cost), default=None)


def run_trials(
    problem: Problem,
    algorithms: Sequence[Algorithm],
    limits: Limits,
    baseline: Algorithm | None = None,
) -> tuple[Trial, ...]:
    with _searching(problem, algorithms, limits, baseline) as searching:
        return searching.run(algorithms)


@contextlib.contextmanager
def _searching(
    problem: Problem, algorithms: Sequence[Algorithm], limits: Limits, baseline: Algorithm | None
) -> Iterator["_Search"]:
    """The `baseline`, by default the first algorithm, supplies the output to compare others with.

    It does so even if it does not compete, or if the limits rule it out.
    """
    hardware_of(problem.device)  # Raises for a device that does not exist.
    with trial_mode(problem):
        first = baseline or next(iter(algorithms), None)
        if (
            first
            and first in algorithms
            and not isinstance(configs_of(first, problem, limits), Failure)
        ):
            first = None
        yield _Search(profiler_for(problem, limits, first))


def profiler_for(problem: Problem, limits: Limits, baseline: Algorithm | None) -> Profiler:
    """On fresh data, with the baseline's result to compare others with."""
    profiler = Profiler(Case(problem), timer_for(problem.device), limits)
    if baseline is not None:
        profiler.check(_as_baseline(baseline, problem))
    return profiler


def _as_baseline(algorithm: Algorithm, problem: Problem) -> Candidate:
    return watched_prepare(algorithm, problem, {}, Limits(workspace_bytes=1 << 62))


def watched_prepare(
    algorithm: Algorithm, problem: Problem, config: Config, limits: Limits
) -> Candidate:
    if objection := watch.current().objection(problem, algorithm.name, config):
        return Candidate(Trial(algorithm.name, config, failure=objection))
    with watch.current().running(problem, algorithm.name, config):
        return prepare(algorithm, problem, config, limits)


def reason_to_skip(
    algorithm: Algorithm, problem: Problem, limits: Limits, best: float
) -> str | None:
    if algorithm.compiles and limits.effort == "quick":
        return "nothing is compiled at quick effort"
    budget, floor = BUDGETS[limits.effort], hardware_of(problem.device).floor(problem)
    if (algorithm.compiles or algorithm.nests) and best < budget.compile_above_floor * floor:
        return f"the best time, {best * 1e6:.1f} us, is too near the floor"
    if (least := algorithm.fastest_possible(problem)) > budget.skip_margin * best:
        return f"it needs {least * 1e6:.1f} us or more, against {best * 1e6:.1f} us"
    return None


def configs_of(
    algorithm: Algorithm, problem: Problem, limits: Limits
) -> Sequence[Config] | Failure:
    try:
        configs = not_meant_for(algorithm, problem) or algorithm.configs(problem, limits)
    except Exception as error:
        return failure_from(error)
    return Failure(configs.reason, "declined") if isinstance(configs, Declined) else configs


class _Search:
    def __init__(self, profiler: Profiler) -> None:
        self._profiler = profiler
        self._problem = profiler.case.problem
        self._limits = profiler.limits
        self._budget = BUDGETS[profiler.limits.effort]
        self._candidates: list[Candidate] = []
        self._untried: list[tuple[Algorithm, Config]] = []
        self._spare_bytes = math.inf
        self.was_disturbed = False

    def run(
        self, algorithms: Sequence[Algorithm], spare_bytes: float = math.inf
    ) -> tuple[Trial, ...]:
        self._spare_bytes = spare_bytes
        for algorithm in algorithms:
            with watch.current().running(self._problem, algorithm.name, None):
                self._give_turn(algorithm)
        self._find_one_without_workspace()
        self._profiler.case.forget_result()
        self._give_second_look(self._candidates[:1])
        self._run_finals_until_steady()
        self._check_on_other_data(algorithms)
        self._probe_winners()
        return tuple(candidate.trial for candidate in self._candidates)

    def quick_search(self, guesses: Sequence[Candidate], with_finals: bool) -> tuple[Trial, ...]:
        for candidate in guesses:
            self._examine(candidate)
        if with_finals:
            for candidate in guesses:  # The caller may keep one that is only nearly the best.
                self._profiler.probe(candidate, trust_its_mark=True)
            self._run_finals()
        self._probe_winners()
        return tuple(candidate.trial for candidate in self._candidates)

    def _give_turn(self, algorithm: Algorithm) -> None:
        try:
            self._try_algorithm(algorithm)
            self._probe_leader(algorithm)
            self._refine(algorithm, time.perf_counter() + self._budget.refine_seconds)
            self._probe_leader(algorithm)
        except Exception as error:  # In its estimate or its variations.
            self._profiler.case.repair()  # Raises if the device itself is lost.
            self._candidates.append(Candidate(Trial(algorithm.name, failure=failure_from(error))))

    def _probe_leader(self, algorithm: Algorithm) -> None:
        """Now, as one that may not win must not set the time that others are skipped by."""
        if memory.is_tight(self._problem):  # The checked result still takes that memory.
            return
        while (ranked := self._ranked()) and not ranked[0].is_probed:
            self._profiler.probe(ranked[0], trust_its_mark=algorithm.built_in)

    def _ranked(self, lean: bool = False) -> list[Candidate]:
        """Those that may win; while there are none, the others that passed."""
        passed = [c for c in self._candidates if c.trial.may_win]
        passed = passed or [c for c in self._candidates if c.trial.ok]
        wanted = [c for c in passed if not (lean and c.trial.workspace_bytes)]
        return sorted(wanted, key=lambda candidate: candidate.trial.cost)

    def _best_cost(self) -> float:
        return min((c.trial.cost for c in self._candidates if c.trial.may_win), default=math.inf)

    def _try_algorithm(self, algorithm: Algorithm) -> None:
        moved = self._problem.bytes_moved
        objection = watch.current().objection(self._problem, algorithm.name, None)
        configs = objection or configs_of(algorithm, self._problem, self._limits)
        if isinstance(configs, Failure):
            self._candidates.append(Candidate(Trial(algorithm.name, failure=configs)))
        elif algorithm.nests and (dear := self._too_dear(memory.INNER_SEARCH * moved)):
            self._candidates.append(Candidate(Trial(algorithm.name, failure=dear)))
        elif reason := reason_to_skip(algorithm, self._problem, self._limits, self._best_cost()):
            skipped = Failure(f"not tried: {reason}", "skipped")
            self._candidates.append(Candidate(Trial(algorithm.name, failure=skipped)))
            if not (algorithm.compiles or algorithm.nests):
                self._untried += [(algorithm, config) for config in configs]
        else:
            deadline = time.perf_counter() + self._budget.list_seconds
            self._try_configs(algorithm, configs, deadline, _ALWAYS_TRIED)

    def _try_configs(
        self, algorithm: Algorithm, configs: Sequence[Config], deadline: float, at_least: int = 0
    ) -> None:
        def prepared(config: Config) -> Candidate:
            return watched_prepare(algorithm, self._problem, config, self._limits)

        if algorithm.compiles:
            # All are compiled before any is timed: busy cores would delay the launches.
            for candidate in parallel_map(prepared, configs):
                self._examine(candidate)
            return
        for index, config in enumerate(configs):
            is_late = index >= at_least and time.perf_counter() > deadline
            if is_late and math.isfinite(self._best_cost()):
                self._untried += [(algorithm, rest) for rest in configs[index:]]
                return
            self._examine(candidate := prepared(config))
            # A list starts with its best. Behind a hopeless one, a single run can take minutes.
            hopeless = max(self._budget.hopeless_margin * self._best_cost(), _NOTICEABLE_SECONDS)
            if candidate.trial.ok and candidate.trial.cost > hopeless:
                return

    def _too_dear(self, size: int) -> Failure | None:
        if size <= (spare := self._spare_bytes):
            return None
        return Failure(f"not tried: it needs {size} bytes, and a search may add {spare}", "skipped")

    def _examine(self, candidate: Candidate) -> None:
        if candidate.plan is not None and (dear := self._too_dear(candidate.trial.workspace_bytes)):
            candidate.fail(dear)
        self._profiler.examine(candidate, self._best_cost())
        self._candidates.append(candidate)

    def _refine(self, algorithm: Algorithm, deadline: float) -> None:
        while time.perf_counter() < deadline:
            near = _WORTH_REFINING * self._best_cost()
            own = [c.trial for c in self._ranked() if c.trial.algorithm == algorithm.name]
            if not (leaders := [trial.config for trial in own if trial.cost <= near]):
                return
            tried = [
                c.trial.config for c in self._candidates if c.trial.algorithm == algorithm.name
            ]
            offered = algorithm.refine(self._problem, leaders, self._limits)
            if not (fresh := [config for config in offered if config not in tried]):
                return
            self._try_configs(algorithm, fresh, deadline)

    def _find_one_without_workspace(self) -> None:
        """For the run-time fallback, even among those that were too slow to be worth a look.

        They can be hundreds of times slower, so on a very large problem PyTorch is the fallback.
        """
        if self._best_cost() * _SLOWEST_ENGINE > self._budget.lean_seconds and self._ranked():
            return
        for algorithm, config in self._untried:
            if self._ranked(lean=True):
                return
            candidate = watched_prepare(algorithm, self._problem, config, self._limits)
            if candidate.plan is not None and candidate.plan.workspace_bytes == 0:
                has_others = bool(self._ranked())
                self._examine(candidate)
                is_slow = candidate.trial.cost * _PROBING_RUNS > self._budget.lean_seconds
                if has_others and candidate.trial.ok and is_slow:
                    taken = f"{candidate.trial.cost * 1e3:.0f} ms"
                    candidate.fail(Failure(f"not probed: one run takes {taken}", "skipped"))
                    return

    def _give_second_look(self, candidates: Sequence[Candidate]) -> None:
        """One disturbed sample must not leave a candidate, such as the default, looking beaten."""
        for candidate in candidates:
            if candidate.trial.ok and (earlier := candidate.trial.seconds or 0) < _SECOND_LOOK:
                candidate.samples.clear()
                self._profiler.sample(
                    candidate, self._profiler.repeats(self._best_cost(), brief=True)
                )
                if candidate.trial.ok:
                    candidate.update(seconds=min(earlier, *candidate.samples))

    def _check_on_other_data(self, algorithms: Sequence[Algorithm]) -> None:
        """A user's function may have kept something from one call to the next.

        In int8, the second draw has the large values that the first lacks.
        """
        is_int8 = self._problem.dtype == torch.int8
        names = {algorithm.name for algorithm in algorithms if is_int8 or not algorithm.built_in}
        if theirs := [c for c in self._candidates if c.trial.ok and c.trial.algorithm in names]:
            self._profiler.case.redraw()
            for candidate in theirs:
                self._profiler.check(candidate)
                self._profiler.probe(candidate)

    def _probe_winners(self) -> None:
        """Until the best, and the best without workspace, have both passed."""
        while fresh := [c for c in self._winners() if not c.is_probed]:
            self._profiler.probe(fresh[0], trust_its_mark=True)

    def _winners(self) -> list[Candidate]:
        fields = ([c.trial for c in self._ranked(lean)] for lean in (False, True))
        bests = [best_of(trials, by_name=True) for trials in fields]
        return [c for best in bests for c in self._candidates if c.trial is best]

    def _run_finals_until_steady(self) -> None:
        """If the finalists' times scatter, then so did the brief looks that chose them."""
        for _ in range(_FINAL_ATTEMPTS - 1):
            if not (doubtful := self._doubtful(self._run_finals())):
                return
            self._give_second_look(doubtful)
        self.was_disturbed = bool(self._doubtful(self._run_finals()))

    def _doubtful(self, finalists: Sequence[Candidate]) -> list[Candidate]:
        if self._problem.device.type not in STEADY_DEVICES:
            return [candidate for candidate in self._ranked() if candidate.was_held_up]
        return [] if all(candidate.is_steady for candidate in finalists) else self._ranked()

    def _run_finals(self) -> list[Candidate]:
        """Takes turns, so that a drifting clock or a busy neighbour hits every finalist alike.

        It goes on until the leader is a finalist, as a brief look can be too kind or too harsh.
        """
        timed: dict[int, Candidate] = {}
        while (ranked := self._ranked()) and id(ranked[0]) not in timed:
            best = ranked[0].trial.cost
            finalists = [c for c in ranked[:_MOST_FINALISTS] if c.trial.cost <= _FINALIST * best]
            timed |= {id(candidate): candidate for candidate in finalists}
            for candidate in finalists:
                candidate.samples.clear()
            is_long = best > _LONG_RUN_SECONDS
            for _ in range(min(len(finalists), 2) if is_long else self._budget.final_rounds):
                for candidate in finalists:
                    self._profiler.sample(candidate, self._profiler.repeats(best))
        return list(timed.values())
