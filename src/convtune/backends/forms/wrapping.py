"""An inner plan's calls, between the copies into its buffers and the copy out of them."""

from collections.abc import Sequence
from pathlib import Path

from convtune.backends.forms.copying import Copy
from convtune.backends.kernels import launches, loading
from convtune.backends.program_plan import ProgramPlan
from convtune.launch.program import Call, Offset, Slot, relocated
from convtune.threads import parallel_map


def calls_around(
    inner: ProgramPlan,
    copies: Sequence[Copy],
    own_bytes: int,
    kernel_dir: Path | None,
    before_scatter: Sequence[Call] = (),
) -> list[Call]:
    """The buffers take the first `own_bytes` of the workspace, and the inner plan the rest."""
    gathers = launches.side_by_side([copy.launch() for copy in copies if copy.outer != Slot.OUT])
    scatters = [copy.launch() for copy in copies if copy.outer == Slot.OUT]
    loaded = parallel_map(
        lambda launch: loading.calls(launch, inner.problem.device, kernel_dir), gathers + scatters
    )
    places = {copy.outer: copy.inner for copy in copies}
    middle = relocated(inner.calls, places | {Slot.WORKSPACE: Offset(Slot.WORKSPACE, own_bytes)})
    parts = [*loaded[: len(gathers)], middle, before_scatter, *loaded[len(gathers) :]]
    return [call for part in parts for call in part]
