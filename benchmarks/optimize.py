"""convtune.optimize beside eager PyTorch and torch.compile with freezing, on timm's models.

    python benchmarks/optimize.py --layout channels_last --kernels 12
    python benchmarks/optimize.py --device cpu --models test_resnet    # Small: does it run?

Models are in bfloat16, with random weights. Batch 1 is replayed from a CUDA graph on every side;
other batches run eagerly, so host time counts. Each side gets its input in its own layout. Errors
are against float32, relative to the norm of the logits.

The workers start, export and compile at the same time, and take turns to tune and to time.
"""

import argparse
import contextlib
import copy
import fcntl
import multiprocessing
import os
import queue
import signal
import statistics
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple

MODELS = ["resnet50", "mobilenetv2_100", "regnety_032"]
LAYOUTS = ["channels_last", "channels_first"]
SIDES = ["convtune", "eager", "compiled"]
TARGETS = {"eager": 1.6, "compiled": 1.1}
SAMPLES = 7
SAMPLE_SECONDS = 0.03
MOST_ERROR = 0.05


class Result(NamedTuple):
    model: str
    batch: int
    side: str
    setting: str
    seconds: float
    error: float


class Worker:
    """One process's share of the work. Only its methods import PyTorch."""

    def __init__(self, options, folder, results, prepared, index):
        self.options, self.folder, self.results = options, Path(folder), results
        self.prepared, self.index = prepared, index
        self.on_gpu = options.device == "cuda"
        self.locks = {}

    def run(self, job, *arguments):
        os.setpgid(0, 0)  # So that the compilers it starts end with it.
        os.environ["CONVTUNE_CACHE_DIR"] = str(self.options.cache_dir or self.folder / "store")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{os.environ['CONVTUNE_CACHE_DIR']}-inductor"
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        try:
            import torch

            with torch.no_grad():
                getattr(self, job)(*arguments)
        except Exception:
            self.results.put(f"{job} {arguments} failed:\n{traceback.format_exc()}")
        finally:
            self.prepared[self.index].set()
            self.end_turn()
            self.results.put(self.index)

    def take_turn(self, long=False):
        """Waits until nobody else uses the device. A lock dies with its process."""
        self.prepared[self.index].set()
        for event in self.prepared:
            event.wait(self.options.timeout)
        # Long turns queue among themselves first, so that short ones get in between.
        for name in ["long", "device"] if long else ["device"]:
            if name not in self.locks:
                time.sleep(0.2 * long)
                self.locks[name] = (self.folder / name).open("w")
                fcntl.flock(self.locks[name], fcntl.LOCK_EX)

    def end_turn(self):
        while self.locks:
            self.locks.popitem()[1].close()

    def build(self, name):
        """The model, a batch of images for each size, and the float32 logits of the first few."""
        import timm
        import torch

        torch.manual_seed(0)
        model = timm.create_model(name).to(self.options.device)
        size = 224 if self.on_gpu else 32
        images = torch.randn(
            max(8, *self.options.batches), 3, size, size, device=self.options.device
        )
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                # With few units switched off, a random network magnifies rounding less.
                module.weight.uniform_(0.3, 0.7)
                module.bias.uniform_(0.5, 1)
                module.momentum = 1.0
            elif isinstance(module, torch.nn.Conv2d) and module.bias is not None:
                module.bias.normal_(0, 0.1)
        model(images[:8])  # Takes the statistics from data, as training would.
        model, images = model.eval().bfloat16(), images.bfloat16()
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            wanted = copy.deepcopy(model).float()(images[:8].float())
        return model, {batch: images[:batch].clone() for batch in self.options.batches}, wanted

    def eager(self, benchmark):
        import torch

        built = {name: self.build(name) for name in self.options.models}
        torch.backends.cudnn.benchmark = benchmark
        self.take_turn()
        for name, (model, batches, wanted) in built.items():
            for layout in LAYOUTS:
                arrange(model, layout)
                for images in batches.values():
                    setting = f"{layout}, cudnn.benchmark={benchmark}"
                    self.measure(name, "eager", setting, model, arrange(images, layout), wanted)

    def compiled(self, name, batch):
        import torch
        from torch._inductor import compile_fx, config

        model, batches, wanted = self.build(name)
        model, images = arrange(model, LAYOUTS[0]), arrange(batches[batch], LAYOUTS[0])
        torch.backends.cudnn.benchmark = config.freezing = True
        self.prepared[self.index].set()

        def inductor(graph, inputs):
            function = compile_fx.compile_fx(graph, inputs)
            self.take_turn()  # Its first run times its kernels' configurations.
            return function

        run = torch.compile(model, backend=inductor, fullgraph=True, dynamic=False)
        self.measure(name, "compiled", LAYOUTS[0], run, images, wanted)

    def convtune(self, name, batch):
        import convtune

        model, batches, wanted = self.build(name)
        layout = self.options.layout
        images = arrange(batches[batch], layout or LAYOUTS[0])
        with convtune.enabled(mode="off"):  # Exports now, and leaves the tuning to the next call.
            optimized = convtune.optimize(model, images, layout=layout or LAYOUTS[0])
        self.take_turn(long=True)
        started = time.perf_counter()
        if layout is None:
            optimized = convtune.optimize(model, images)
            images = arrange(images, optimized.layout)
        optimized(images)
        notes = (
            f"; tuned {convtune.stats().problems_tuned} in {time.perf_counter() - started:.0f} s"
        )
        self.measure(name, "convtune", optimized.layout + notes, optimized, images, wanted)

    def measure(self, name, side, setting, model, images, wanted):
        import torch

        for _ in range(3):
            out = model(images)
        graph = None
        if self.on_gpu and len(images) == 1:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                out = model(images)
        seconds = self.time(graph.replay if graph else lambda: model(images))
        got, wanted = out[: len(wanted)].float(), wanted[: len(out)]
        error = ((got - wanted).norm() / wanted.norm()).item()
        self.results.put(Result(name, len(images), side, setting, seconds, error))
        if self.options.kernels and side == "convtune":
            self.results.put(f"{name}, batch {len(images)}: {self.kernels(lambda: model(images))}")

    def time(self, run):
        import torch

        def sample(repeats):
            synchronize = torch.cuda.synchronize if self.on_gpu else lambda: None
            synchronize()
            started = time.perf_counter()
            for _ in range(repeats):
                run()
            synchronize()
            return (time.perf_counter() - started) / repeats

        repeats = max(int(SAMPLE_SECONDS / sample(2)), 5 if self.on_gpu else 1)
        return statistics.median(sample(repeats) for _ in range(SAMPLES))

    def kernels(self, run):
        import torch
        from torch.profiler import ProfilerActivity, profile

        activity = ProfilerActivity.CUDA if self.on_gpu else ProfilerActivity.CPU
        with profile(activities=[activity], acc_events=True) as profiler:
            run()
            if self.on_gpu:
                torch.cuda.synchronize()
        field = "self_device_time_total" if self.on_gpu else "self_cpu_time_total"
        rows = [(getattr(each, field), each.count, each.key) for each in profiler.key_averages()]
        rows = sorted((row for row in rows if row[0] > 0), reverse=True)
        lines = [f"{sum(row[1] for row in rows)} kernels, {sum(row[0] for row in rows):.0f} us"]
        lines += [f"{us:9.1f} us {count:4} x {key[:130]}" for us, count, key in rows]
        return "\n".join(lines[: 1 + self.options.kernels])


def arrange(model_or_images, layout):
    import torch

    last = layout == "channels_last"
    return model_or_images.to(
        memory_format=torch.channels_last if last else torch.contiguous_format
    )


def jobs_of(options):
    cases = [(name, batch) for batch in options.batches for name in options.models]
    jobs = [(side, *case) for side in ("convtune", "compiled") for case in cases]
    # PyTorch's plan cache ignores the flag, so each value needs a process.
    jobs += [("eager", False), ("eager", True)]
    return [job for job in jobs if job[0] in options.sides]


def comparison(results, model, batch):
    """Against the best setting of each side that is known so far."""
    best = {}
    for result in results:
        if (result.model, result.batch) == (model, batch):
            best[result.side] = min(result.seconds, best.get(result.side, result.seconds))
    ratios = [
        f"{best[side] / best['convtune']:.2f}x over {side} (target {target}x)"
        for side, target in TARGETS.items()
        if side in best and "convtune" in best
    ]
    return f"{model}, batch {batch}: {', '.join(ratios)}" if ratios else None


def collect(messages, workers, prepared, timeout):
    """Prints the results as they come, and returns them."""
    started, results, running = time.monotonic(), [], set(range(len(workers)))
    while running and time.monotonic() - started < timeout:
        try:
            message = messages.get(timeout=1)
        except queue.Empty:
            for index in [index for index in running if not workers[index].is_alive()]:
                print(f"{workers[index].name} died with status {workers[index].exitcode}")
                prepared[index].set()
                running.remove(index)
            continue
        if isinstance(message, int):
            running.discard(message)
        elif isinstance(message, str):
            print(message)
        else:
            results.append(message)
            wrong = "" if message.error <= MOST_ERROR else " WRONG"
            print(
                f"[{time.monotonic() - started:3.0f} s] {message.model:16} {message.batch:4} "
                f"{message.side:9}{message.seconds * 1e3:8.3f} ms, "
                f"error {message.error:.4f}{wrong} ({message.setting})"
            )
            if message.side != "eager" and (line := comparison(results, *message[:2])):
                print(f"    so far, {line}")
    for index in running:
        print(f"{workers[index].name} did not end within {timeout} s")
    return results


def parse():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", default=MODELS, help="timm's names")
    parser.add_argument("--batches", nargs="+", type=int, help="default: 128 and 1; on a CPU, 2")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--layout", choices=LAYOUTS, help="skips optimize's contest")
    parser.add_argument("--cache-dir", type=Path, help="convtune's store; default: an empty one")
    parser.add_argument("--kernels", type=int, nargs="?", const=12, help="prints the top kernels")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--timeout", type=int, default=400, help="seconds for the whole run")
    options = parser.parse_args()
    options.batches = options.batches or ([128, 1] if options.device == "cuda" else [2])
    return options


def main():
    options = parse()
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    context, jobs = multiprocessing.get_context("spawn"), jobs_of(options)
    messages, prepared, workers = context.Queue(), [context.Event() for _ in jobs], []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            for index, job in enumerate(jobs):
                worker = Worker(options, folder, messages, prepared, index)
                workers.append(context.Process(target=worker.run, args=job, name=str(job)))
                workers[-1].start()
            results = collect(messages, workers, prepared, options.timeout)
        finally:
            for process in filter(lambda process: process.pid, workers):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
    print()
    for model, batch in sorted({result[:2] for result in results}):
        if line := comparison(results, model, batch):
            print(line)
    settings = sum(2 * len(LAYOUTS) if side == "eager" else 1 for side in set(options.sides))
    is_complete = len(results) == settings * len(options.models) * len(options.batches)
    return 0 if is_complete and all(result.error <= MOST_ERROR for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
