"""One side of a generative model, in its own process. A stage that times says so."""

import contextlib
import faulthandler
import fcntl
import os
import pkgutil
import sys
import time
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import torch
from networks import GENERATIVE, generative

from harness.compiling import compile_ahead
from harness.device import Device
from harness.kinds import summarize
from harness.profiling import kernel_times
from harness.sides import STARTS, Side

_BACKEND = "convtune.integrations.torch.graph.inductor:backend"
_COMPARED_OUTPUTS = 1 << 20
_COMPILERS = 8  # A dozen processes compile kernels at once.
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def _ours(name: str) -> object:
    """Resolved late, as "before" replaces the package and a start's clock includes the import."""
    return pkgutil.resolve_name(f"convtune{name}")


def _channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.to(memory_format=_FORMATS.get(x.dim(), torch.preserve_format))


class SideRunner:
    def __init__(self, side: Side, options: Namespace, folder: Path) -> None:
        self._side, self._options = side, options
        self._device = Device(options.device, folder / "store")
        self._problems: set = set()
        os.environ["CONVTUNE_CACHE_DIR"] = str(folder / "store")
        if side.side == "before":
            sys.path.insert(0, str(options.before.absolute()))
            for name in [each for each in sys.modules if each.partition(".")[0] == "convtune"]:
                del sys.modules[name]
        torch.set_grad_enabled(False)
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
        self._device.release()
        faulthandler.cancel_dump_traceback_later()
        return row

    def build(self) -> dict[str, object]:
        side, options = self._side, self._options
        shapes = GENERATIVE[side.model].small if options.small else GENERATIVE[side.model].inputs
        torch.manual_seed(options.seed)
        with torch.device(options.device):
            model = getattr(generative, side.model)(options.small)
            generative.randomize(model)
            inputs = [torch.randn(shape).bfloat16() for shape in shapes]
            if side.side in ("second", "direct"):
                *front, height, width = shapes[0]
                self._unseen = [torch.randn(*front, height * 3 // 4, width * 5 // 4).bfloat16()]
        model = model.eval().requires_grad_(False).bfloat16()
        if side.side == "float32":
            model, inputs = model.float(), [x.float() for x in inputs]
        elif side.layout == "channels_last" and not side.is_optimized:
            for module in model.modules():  # Wan has both ranks, which Module.to refuses.
                if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d):
                    module.weight.data = _channels_last(module.weight.data)
            inputs = list(map(_channels_last, inputs))
        self._model, self._inputs = model, self._unseen if side.side == "direct" else inputs
        return self._device.describe()

    def compile(self, cache: Path, threads: int) -> None:
        """Dynamo and Inductor, or torch.export."""
        if self._side.side in ("peer", "backend"):
            backend = pkgutil.resolve_name(_BACKEND) if self._side.is_ours else "inductor"
            self._model = compile_ahead(
                self._model, lambda run: run(*self._inputs), cache, threads, backend
            )
        elif self._is_exported_ahead:
            with _ours(":enabled")(mode="off"):
                self._optimize()

    def rehearse(self) -> None:
        """Notes the problems of a call, and tunes none. Inductor times its own kernels here."""
        if self._side.layout == "auto":
            return

        def serve(tuner: object, problem: object, *_: object, **__: object) -> object:
            self._problems.add(problem)
            return tuner.default(problem)

        with (
            mock.patch.object(_ours(".runtime.autotuner:Autotuner"), "serve", serve),
            _ours(":enabled")(mode="cached" if self._side.side == "enable" else "off"),
        ):
            self._call()

    def precompile(self) -> dict[str, object]:
        precompile, tuner = _ours(".tuning.precompile"), _ours(".runtime.autotuner:Autotuner")
        settings = _ours(".runtime.state:current_settings")()
        with mock.patch.object(precompile, "compiler_count", lambda: _COMPILERS):
            started = [
                precompile.for_search(each, tuner.of(each.device, settings).limits)
                for each in self._problems
            ]
        for compilation in started:
            compilation.wait()
        precompile.cancel()  # The next pool has the usual size.
        return {"problems": len(self._problems)}

    def first_call(self) -> None:
        """Times: cuDNN's benchmark, or convtune's tuning."""
        if self._side.side == "enable":
            _ours(":enable")()
        elif self._side.is_optimized and not self._is_exported_ahead:
            self._optimize()
        at_once = self._is_exported_ahead  # As optimize would have tuned.
        with _ours(".runtime.autotuner:at_once")() if at_once else contextlib.nullcontext():
            self._out = self._call()

    def settle(self) -> dict[str, object]:
        """Times: the tuning that was put off. Then one steady call gives the memory and output."""
        row = {}
        if self._side.side != "float32":
            if self._side.is_ours:
                _ours(":finish_tuning")()
            del self._out
            self._call()
            self._device.reset_peak()
            held = self._device.memory()["peak"]
            self._out = self._call()
            peak = self._device.memory()["peak"]
            self._device.wait()
            self._seconds = self._device.seconds(self._call, 1)
            row = {"peak_bytes": peak, "call_bytes": peak - held, "seconds": self._seconds}
        out = vars(self).pop("_out").flatten()
        sample = out[:: len(out) // _COMPARED_OUTPUTS | 1].float().cpu().numpy()
        return row | self.stats() | {"output": sample}

    def unseen(self) -> dict[str, object]:
        """Times the first call at another resolution, which is the input from here on."""
        self._inputs = self._unseen
        return {"first_seconds": self._device.seconds(self._call, 1)}

    def turn(self) -> dict[str, object]:
        """Times, after a call that refills the allocator and wakes the GPU."""
        self._device.seconds(self._call, 1)
        calls = max(round(self._options.turn_seconds / self._seconds), 1)
        return {"seconds": self._device.seconds(self._call, calls)}

    def profile(self, lock: Path) -> dict[str, object]:
        """Profilers are slow to start and to read, so all run at once and lock only the call."""

        def call() -> None:
            with lock.open("w") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                self._device.seconds(self._call, 1)
                self._device.release()

        return summarize(kernel_times(call, self._device.is_gpu)) | self.stats()

    def stats(self) -> dict[str, object]:
        return {"stats": asdict(_ours(":stats")())} if self._side.is_ours else {}

    @property
    def _is_exported_ahead(self) -> bool:
        side = self._side
        return side.is_optimized and side.layout != "auto" and side.side not in STARTS

    def _optimize(self) -> None:
        layout = None if self._side.layout == "auto" else self._side.layout
        self._model = _ours(":optimize")(self._model, tuple(self._inputs), layout=layout)

    def _call(self) -> torch.Tensor:
        return self._model(*self._inputs)
