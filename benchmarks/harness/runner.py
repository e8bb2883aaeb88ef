"""One side of models.py, in its own process. A stage that needs the GPU to itself says "times"."""

import contextlib
import faulthandler
import fcntl
import os
import pkgutil
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import torch
from networks import GENERATIVE, NETWORKS, comparable, generative
from torch.nn.utils import parametrize

from harness.compiling import compile_ahead, compile_kernels
from harness.device import Device
from harness.profiling import kernel_times
from harness.sides import ENABLED, Side
from harness.steps import Awaited, Step, Training

_BACKEND = "convtune.integrations.torch.graph.inductor:backend"
_COMPARED_VALUES = 1 << 20
_COMPILERS = 8  # A dozen processes compile kernels at once.
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_FURTHER_PASSES = 2  # A program's third pass waits for the tuning that was put off.


def _ours(name: str) -> object:
    """Resolved late, as "before" replaces the package and a start's clock includes the import."""
    return pkgutil.resolve_name(f"convtune{name}")


def _channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.to(memory_format=_FORMATS.get(x.dim(), torch.preserve_format))


class Runner:
    def __init__(self, side: Side, options: Namespace, store: Path, is_alone: bool) -> None:
        """A side that `is_alone` gets ready as a user's program does, with nothing done ahead."""
        self._side, self._options, self._is_alone = side, options, is_alone
        self._network = NETWORKS[side.model]
        self._is_exported_ahead = side.is_optimized and side.layout != "auto" and not is_alone
        self._device = Device(options.device, store)
        self._problems: set = set()
        os.environ["CONVTUNE_CACHE_DIR"] = str(store)
        if side.side == "before":
            sys.path.insert(0, str(options.before.absolute()))
            for name in [each for each in sys.modules if each.partition(".")[0] == "convtune"]:
                del sys.modules[name]
        torch.set_grad_enabled(options.trains)
        torch.backends.cudnn.benchmark = side.side in ("eager", "peer")
        if side.side == "float32":
            torch.backends.cudnn.allow_tf32 = False

    def stage(self, name: str, *arguments: object) -> dict[str, object]:
        """Prints where it is just before the timeout, and gives its cached memory back."""
        faulthandler.dump_traceback_later(max(self._options.timeout - 1, 1))
        started = time.perf_counter()
        row = getattr(self, name)(*arguments) or {}
        self._device.wait()
        row = {f"{name}_seconds": time.perf_counter() - started} | row
        self.step.release()
        self._device.release()
        faulthandler.cancel_dump_traceback_later()
        return row

    def build(self) -> dict[str, object]:
        side, options = self._side, self._options
        if options.cuda_graphs:
            self._device.leave_default_stream()
        shapes = self._network.small if options.small else self._network.inputs
        shapes = [(options.batch or batch, *rest) for batch, *rest in shapes]
        torch.manual_seed(options.seed)
        model = self._model(batch=shapes[0][0])
        inputs = [torch.randn(shape, device=options.device) for shape in shapes]
        if side.side == "direct":
            inputs = [self._of_unseen_size(inputs[0])]
        if not options.trains:  # Without autocast, whose host time would hide some of convtune's.
            model = model.eval().requires_grad_(False).bfloat16()
            inputs = [x.bfloat16() for x in inputs]
        if side.side == "float32":
            model, inputs = model.float(), [x.float() for x in inputs]
        elif side.layout == "channels_last" and not side.is_optimized:
            for module in model.modules():  # Wan has both ranks, which Module.to refuses.
                if hasattr(module, "transposed"):
                    module.weight.data = _channels_last(module.weight.data)
            inputs = list(map(_channels_last, inputs))
        if options.trains:
            self.step = Training(model, inputs, self._network, autocast=side.side != "float32")
        else:
            self.step = (Step if side.model in GENERATIVE else Awaited)(model, inputs)
        return self._device.describe()

    def compile(self, cache: Path, threads: int) -> None:
        """Dynamo and Inductor, or torch.export."""
        if self._side.side == "enable_compiled":
            _ours(":enable")()
        if self._side.is_compiled:
            backend = pkgutil.resolve_name(_BACKEND) if self._side.side == "backend" else None
            step = self.step
            with self._few_compilers():  # The graph pass starts on convtune's kernels.
                step.model = compile_ahead(step.model, step.forward, cache, threads, backend)
        elif self._is_exported_ahead:
            with _ours(":enabled")(mode="off"):
                self._optimize()

    def rehearse(self) -> None:
        """Times Inductor's kernels. Notes the problems of a step, and tunes none."""
        if self._side.layout == "auto":
            return

        def serve(tuner: object, problem: object, *_: object, **__: object) -> object:
            self._problems.add(problem)
            return tuner.default(problem)

        with (
            mock.patch.object(_ours(".runtime.autotuner:Autotuner"), "serve", serve),
            _ours(":enabled")(mode="cached" if self._side.side in ENABLED else "off"),
        ):
            self.step.compute()

    def precompile(self) -> dict[str, object]:
        settings = _ours(".runtime.state:current_settings")()
        with self._few_compilers():
            may_be_shipped = not self._side.is_optimized  # optimize searches in full.
            started = [compile_kernels(each, settings, may_be_shipped) for each in self._problems]
        for compilation in started:
            compilation.wait()
        _ours(".tuning.precompile:cancel")()  # The next pool has the usual size.
        return {"problems": len(self._problems)}

    def first_call(self) -> None:
        """Times: cuDNN's benchmark, or convtune's tuning."""
        if self._side.side == "enable":
            _ours(":enable")()
        elif self._side.is_optimized and not self._is_exported_ahead:
            self._optimize()
        at_once = self._is_exported_ahead  # As optimize would have tuned.
        with _ours(".runtime.autotuner:at_once")() if at_once else contextlib.nullcontext():
            self.step.compute()

    def tune(self) -> dict[str, object]:
        """Times: the tuning that was put off."""
        if self._side.is_ours:
            for _ in range(_FURTHER_PASSES):
                if _ours(":stats")().problems_pending:
                    self.step.compute()
            _ours(":finish_tuning")()
        return self.stats()

    def sample(self) -> dict[str, object]:
        """Values of the tuned step's results. Every side still has the weights it began with."""
        results = [each.flatten() for each in self.step.results()]
        count = _COMPARED_VALUES // len(results)
        return {"results": [x[:: len(x) // count | 1].float().cpu().numpy() for x in results]}

    def settle(self) -> dict[str, object]:
        """Times: the first whole steps, and then a steady one, which gives the memory."""
        row = {}
        if self._options.trains:
            row["losses"] = [self.step().item() for _ in range(self._options.steps)]
        self.step.release()
        self._device.reset_peak()
        held = self._device.memory()["peak"]
        self._device.seconds(self.step, 1)
        peak = self._device.memory()["peak"]
        self._seconds = self._device.seconds(self.step, 1)
        row |= {"peak_bytes": peak, "call_bytes": peak - held, "seconds": self._seconds}
        return row | {"batch": len(self.step.inputs[0])} | self.stats()

    def unseen(self) -> dict[str, object]:
        """Times the first call at another resolution, which is the input from here on."""
        self.step.inputs = [self._of_unseen_size(self.step.inputs[0])]
        self._device.wait()
        return {"first_seconds": self._device.seconds(self.step, 1)}

    def turn(self) -> dict[str, object]:
        """Times a step."""
        return self._timed(self.step)

    def graph_turn(self) -> dict[str, object]:
        """Times a step as a CUDA graph, and the optimizer behind it.

        It is captured anew in each turn, since all sides' activations would not fit at once.
        """
        replay = self._device.captured(self.step.compute)

        def step() -> None:
            replay()
            self.step.finish()

        return self._timed(step)

    def profile(self, lock: Path, of_host: bool = False) -> dict[str, object]:
        """Profilers are slow to start and to read, so all run at once and lock only the step."""

        def step() -> None:
            with lock.open("w") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                self._device.seconds(self.step, 1)
                if not of_host:
                    self._device.release()

        if of_host:  # Or the allocator's first requests would count.
            step()
        return {"rows": kernel_times(step, self._device.is_gpu and not of_host)} | self.stats()

    def stats(self) -> dict[str, object]:
        return {"stats": asdict(_ours(":stats")())} if self._side.is_ours else {}

    def _few_compilers(self) -> contextlib.AbstractContextManager:
        if self._is_alone or not self._side.is_ours:
            return contextlib.nullcontext()
        return mock.patch.object(_ours(".tuning.precompile"), "compiler_count", lambda: _COMPILERS)

    def _model(self, batch: int) -> torch.nn.Module:
        factory, device = pkgutil.resolve_name(self._network.factory), self._options.device
        if self._side.model in GENERATIVE:
            with torch.device(device):
                generative.randomize(model := factory(self._options.small))
            return model
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # Every side builds at the same time.
        comparable.remove_randomness(model := factory(), batch)
        comparable.calm_norms(model)
        torch.set_num_threads(threads)
        for module in list(model.modules()):
            if parametrize.is_parametrized(module, "weight") and not self._options.trains:
                parametrize.remove_parametrizations(module, "weight")
        return model.to(device)

    def _of_unseen_size(self, x: torch.Tensor) -> torch.Tensor:
        *front, height, width = x.shape
        return x.new_empty(*front, height * 3 // 4, width * 5 // 4).normal_()

    def _optimize(self) -> None:
        step, layout = self.step, None if self._side.layout == "auto" else self._side.layout
        step.model = _ours(":optimize")(step.model, tuple(step.inputs), layout=layout)

    def _timed(self, step: Callable[[], object]) -> dict[str, object]:
        self._device.seconds(step, 1)  # Refills the allocator, and wakes the GPU.
        steps = max(round(self._options.turn_seconds / self._seconds), 1)
        return {"seconds": self._device.seconds(step, steps)}
