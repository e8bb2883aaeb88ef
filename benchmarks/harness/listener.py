"""One contender of stream.py: a speech network that hears one utterance at a time."""

import math
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from networks.speech import SpeechEncoder

import convtune
from harness.device import Device


class Listener:
    def __init__(self, name: str, options: Namespace, store: Path, longest: int) -> None:
        self._name, self._options, self._store = name, options, store
        self._device = Device(options.device, store)
        torch.manual_seed(options.seed)
        where = (options.device, getattr(torch, options.dtype))
        self._network = SpeechEncoder(options.channels).to(*where).train(options.train)
        self._audio = torch.randn(longest).to(*where)
        self._device.wait()
        self._calls: list[float] = []
        self._kept: dict[int, list[object]] = {}

    def describe(self) -> dict[str, object]:
        return self._device.describe()

    def begin(self) -> dict[str, object]:
        """Starts the clock, which also runs while convtune is imported."""
        memory = self._device.memory()
        self._started = time.perf_counter()
        torch.backends.cudnn.benchmark = self._name == "benchmark"
        if self._name == "convtune":
            convtune.enable(cache_dir=self._store)
        self._ended = time.perf_counter()
        return {"done": 0, "seconds": self._ended - self._started, "memory": memory}

    def hear(
        self, lengths: Sequence[int], keep: Sequence[int], limit: float = math.inf
    ) -> dict[str, object]:
        """Keeps the results of the calls numbered in `keep`. Stops once past `limit` seconds."""
        for length in lengths:
            if self._ended - self._started > limit:
                break
            before = time.perf_counter()
            results = self._call(self._audio[:length].view(1, 1, length))
            self._device.wait()
            self._ended = time.perf_counter()
            if len(self._calls) in keep:
                self._kept[len(self._calls)] = [each.cpu().float().numpy() for each in results]
            self._calls.append(self._ended - before)
        return {
            "done": len(self._calls),
            "seconds": self._ended - self._started,
            "memory": self._device.memory(),
        }

    def results(self) -> dict[str, object]:
        stats = asdict(convtune.stats()) if self._name == "convtune" else None
        return {"calls": self._calls, "kept": self._kept, "stats": stats}

    def _call(self, audio: torch.Tensor) -> list[torch.Tensor]:
        if not self._options.train:
            with torch.inference_mode():
                return [self._network(audio)]
        self._network.zero_grad()
        features = self._network(audio)
        features.float().square().mean().backward()
        # The first filter's gradient has passed through every layer.
        return [features.detach(), next(self._network.parameters()).grad]
