"""One side of optimize.py, in its own process."""

import copy
import os
import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import timm
import torch
from networks.comparable import calm_norms
from torch._inductor import config as inductor_config

import convtune
from harness.agreement import worst_difference
from harness.compiling import compile_ahead
from harness.device import Device
from harness.profiling import kernel_times

Case = tuple[str, int, str | None]  # A model, a batch, and a layout unless optimize chooses it.

_SAMPLES = 7
_SAMPLE_SECONDS = 0.03
_COMPARED = 8  # Images.
_FORMATS = {"channels_first": torch.contiguous_format, "channels_last": torch.channels_last}


class InferenceRunner:
    def __init__(
        self, side: str, benchmark: bool, cases: list[Case], options: Namespace, store: Path
    ) -> None:
        self._side, self._benchmark, self._cases = side, benchmark, cases
        self._options, self._store = options, store
        self._device = Device(options.device, store)
        self._ready: dict[Case, tuple[Callable, torch.Tensor, torch.Tensor]] = {}
        os.environ["CONVTUNE_CACHE_DIR"] = str(store)
        torch.set_grad_enabled(False)

    def prepare(self) -> bool:
        """All that times nothing, and so can run beside the other processes."""
        built = {name: self._build(name) for name in {name for name, _, _ in self._cases}}
        torch.backends.cudnn.benchmark = self._benchmark
        for case in self._cases:
            name, batch, layout = case
            model, images, wanted = built[name]
            order = _FORMATS[layout or "channels_last"]
            images = images[:batch].clone().to(memory_format=order)
            if self._side != "convtune":
                model = copy.deepcopy(model).to(memory_format=order)
            elif layout is not None:
                with convtune.enabled(mode="off"):  # Exports now, and tunes at the first call.
                    model = convtune.optimize(model, images, layout=layout)
            if self._side == "compiled":
                inductor_config.freezing = True
                cache = Path(f"{self._store}-inductor")
                model = compile_ahead(model, lambda run, x=images: run(x), cache, threads=2)
            self._ready[case] = model, images, wanted[:batch]
        return True

    def measure(self, case: Case) -> dict[str, object]:
        (name, batch, layout), (model, images, wanted) = case, self._ready.pop(case)
        started = time.perf_counter()
        if layout is None:
            model = convtune.optimize(model, images)
            images = images.to(memory_format=_FORMATS[layout := model.layout])
        for _ in range(3):
            out = model(images)
        self._device.wait()
        row = {"model": name, "batch": batch, "layout": layout}
        row |= {"side": self._side, "benchmark": self._benchmark}
        if self._side == "convtune":
            row["tuning_seconds"] = time.perf_counter() - started
            row["tuned"] = convtune.stats().problems_tuned
        graph = None
        if self._device.is_gpu and batch == 1:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                out = model(images)
        row["seconds"] = self._seconds(graph.replay if graph else lambda: model(images))
        row["error"] = worst_difference([out[:_COMPARED].float().cpu().numpy()], [wanted.numpy()])
        if self._options.kernels and self._side == "convtune":
            row["kernels"] = kernel_times(
                lambda: self._device.seconds(lambda: model(images), 1), self._device.is_gpu
            )
        return row

    def _seconds(self, run: Callable[[], object]) -> float:
        fewest = 5 if self._device.is_gpu else 1
        repeats = max(int(_SAMPLE_SECONDS / self._device.seconds(run, 2)), fewest)
        return statistics.median(self._device.seconds(run, repeats) for _ in range(_SAMPLES))

    def _build(self, name: str) -> tuple[torch.nn.Module, torch.Tensor, torch.Tensor]:
        """The model, images, and the float32 logits of the first few."""
        torch.manual_seed(self._options.seed)
        model = timm.create_model(name).to(self._device.name)
        count, size = max(_COMPARED, *self._options.batches), 224 if self._device.is_gpu else 32
        images = torch.randn(count, 3, size, size, device=self._device.name)
        calm_norms(model)
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
            elif isinstance(module, torch.nn.Conv2d) and module.bias is not None:
                module.bias.normal_(0, 0.1)
        model(images[:_COMPARED])  # Takes the statistics from data, as training would.
        model, images = model.eval().bfloat16(), images.bfloat16()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            wanted = copy.deepcopy(model).float()(images[:_COMPARED].float())
        return model, images, wanted.cpu()
