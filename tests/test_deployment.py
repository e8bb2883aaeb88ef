"""Tuned in one place and served in another: a store, a saved model, a graph and a package."""

import copy
import io
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import stand_in_gpu
import torch
from support import favouring, run_python, tuner
from torch import nn

import convtune
from convtune import Problem
from convtune.backends import registry
from convtune.backends.base import TensorPlan
from convtune.backends.kernels import loading
from convtune.backends.program_plan import ProgramPlan
from convtune.cli import main
from convtune.core.decision import Decision, Trial
from convtune.core.settings import Settings
from convtune.integrations.torch.freezing import layout as layout_choice
from convtune.integrations.torch.freezing import variants
from convtune.launch import driver, libraries, native, nvrtc
from convtune.runtime import autotuner, carried, state
from convtune.runtime import search as runtime_search
from convtune.store import key
from convtune.store.rules import Rule
from convtune.tuning import search

# One program for both places. It reports what it ran by, and what else it did on the way.
PROGRAM = """
import convtune
import json, os, sys, torch
from torch import nn
from convtune.launch import native, nvrtc
from convtune.runtime import state
from convtune.tuning import timing

done = {"winners": {}, "timings": 0, "kernels": [], "commands": [], "writes": []}
WRITES = ("os.mkdir", "os.rename", "os.link", "os.remove", "os.utime")

def watch(event, arguments):
    if event == "subprocess.Popen" and arguments[1][0] != "uname":  # Python's platform module.
        done["commands"].append(list(map(str, arguments[1])))
    if event in WRITES or event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        done["writes"].append(str(arguments[0]))

samples = {timer: timer.sample for timer in (timing.CpuTimer, timing.GpuTimer)}

def count_timing(self, *arguments):
    done["timings"] += 1
    return samples[type(self)](self, *arguments)

def note_kernel(source, capability, compile=nvrtc.compile_cubin):
    done["kernels"].append(source)
    return compile(source, capability)

sys.addaudithook(watch)
timing.CpuTimer.sample = timing.GpuTimer.sample = count_timing
nvrtc.compile_cubin = note_kernel
state.observers.append(lambda d: done["winners"].update({str(d.problem): d.best.chain}))

os.chdir(os.environ["FOLDER"])
torch.manual_seed(0)
torch.set_grad_enabled(False)
torch.backends.cudnn.allow_tf32 = False
device, is_tuning = os.environ["DEVICE"], os.environ["CONVTUNE_MODE"] == "tune"
layers = [nn.Conv2d(8, 8, 3, groups=8), nn.ReLU(), nn.ConvTranspose2d(8, 8, 2, 2)]
model = nn.Sequential(*layers, nn.GroupNorm(2, 8), nn.SiLU()).to(device).eval()
images = [torch.randn(2, 8, size, 9, device=device) for size in (10, 11)]
wanted = [model(x) for x in images]

def check(function, sizes=2):
    for x, y in [*zip(images, wanted)][:sizes] * 3:
        torch.testing.assert_close(function(x), y, rtol=1e-4, atol=1e-4)

exec(os.environ["STEPS"])
print(json.dumps(done | {"is_native": native.loaded() is not None}))
"""
EAGER = """
convtune.enable()
check(model)
if is_tuning:  # Whichever is faster, the layout must not be the one that an empty store gives.
    from convtune.integrations.torch.freezing import layout
    layout._faster_layout = lambda *_: "channels_first"
fast = convtune.optimize(model, images[0])
assert fast.layout == "channels_first"
check(fast)
"""
EXPORT = """
check(fast := convtune.optimize(model, images[0], layout="channels_last"), sizes=1)
torch.export.save(program := torch.export.export(fast, (images[0],)), "graph.pt2")
quickly = {"aot_inductor.precompile_headers": False, "aot_inductor.compile_wrapper_opt_level": "O0"}
torch._inductor.aoti_compile_and_package(program, package_path="aot.pt2", inductor_configs=quickly)
"""
BACKEND = """
check(torch.compile(model, backend="convtune"), sizes=1)
done["cache_hits"] = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]
"""


def snapshot(folder):
    """A folder's own time also shows a file that came and went."""
    paths = [folder, *folder.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


@pytest.fixture
def places(device, tmp_path):
    """The server has a copy of the store, and nothing else that convtune has made."""

    def run(steps, store, **variables):
        variables |= {
            "CONVTUNE_CACHE_DIR": str(store),
            "CONVTUNE_EFFORT": "quick" if device == "cpu" else "normal",
            "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0",
        }
        done = run_python(PROGRAM, STEPS=steps, DEVICE=device, FOLDER=str(tmp_path), **variables)
        assert "ConvtuneWarning" not in done.stderr
        return SimpleNamespace(**json.loads(done.stdout.splitlines()[-1]))

    def tune(steps):
        tuned = run(
            steps,
            tmp_path / "made" / "store",
            CONVTUNE_MODE="tune",
            CONVTUNE_TUNING_SHARE="1",
            CONVTUNE_LAUNCHER="native",
            TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "made" / "inductor"),
        )
        assert tuned.timings and any("/made/store/" in path for path in tuned.writes)
        (tmp_path / "made").rename(tmp_path / "server")
        return tuned

    def serve(steps, has_compiler=False):
        store, nowhere = tmp_path / "server" / "store", tmp_path / "nowhere"
        before = snapshot(store)
        served = run(
            steps,
            store,
            **{} if has_compiler else {"PATH": str(nowhere), "CXX": str(nowhere)},
            CONVTUNE_MODE="strict",
            TORCH_EXTENSIONS_DIR=str(nowhere),
            TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "server" / "inductor"),
        )
        assert snapshot(store) == before and not nowhere.exists()
        assert [path for path in served.writes if path.startswith(str(store))] == []
        assert served.timings == 0 and served.is_native
        assert [source for source in served.kernels if "void empty() {}" not in source] == []
        return served

    return SimpleNamespace(tune=tune, serve=serve)


def test_a_store_serves_enable_and_optimize(places, device):
    tuned, served = places.tune(EAGER), places.serve(EAGER)

    assert served.winners == tuned.winners and len(served.winners) >= 6
    assert served.commands == []
    assert device == "cpu" or len(tuned.kernels) > 1


def test_a_store_and_inductors_cache_serve_the_backend(places):
    tuned, served = places.tune(BACKEND), places.serve(BACKEND, has_compiler=True)

    assert served.winners == tuned.winners and len(served.winners) == 2
    assert (tuned.cache_hits, served.cache_hits) == (0, 1)
    # On a CPU, Inductor asks the compiler for its version, and may have it preprocess a header.
    assert [each for each in served.commands if "-o" in each and "-E" not in each] == []
    assert [each for each in tuned.commands if "-o" in each and "-E" not in each]


def test_an_exported_graph_and_its_package_run_the_tuned_plans(places):
    tuned = places.tune(EXPORT)

    graph = places.serve("check(torch.export.load('graph.pt2').module(), sizes=1)")
    package = places.serve("check(torch._inductor.aoti_load_package('aot.pt2'), sizes=1)")

    assert graph.winners == package.winners == tuned.winners and len(tuned.winners) == 2
    assert graph.commands == []


def test_on_a_gpu_every_store_gets_the_winners_kernel_and_serves_it(monkeypatch, store, tmp_path):
    shapes = {"input": (2, 32, 14, 14), "weight": (32, 1, 3, 3), "groups": 32}
    problem = Problem(**shapes, dtype="float16", layout="channels_last", device="cuda:0")
    images = []
    monkeypatch.setattr(driver, "load_function", lambda image, *_: images.append(image) or 1)
    monkeypatch.setattr(driver, "launch_call", lambda *_: driver.context_calls(0)[0][0])

    def in_a_new_process(**settings):
        autotuner.forget()
        monkeypatch.setattr(loading, "_functions", {})
        return tuner(problem.device, launcher="python", **settings)

    with stand_in_gpu.installed(monkeypatch):
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        maker = in_a_new_process(cache_dir=tmp_path / "first")
        config = registry.named("depthwise").configs(problem, maker.limits)[0]
        winner = Trial("depthwise", config, seconds=1e-5)
        decision = Decision(problem, winner, winner, (winner,), "normal", 0.1)
        assert maker.build(maker.cache.put(decision, maker.limits).decision, winner)
        monkeypatch.setattr(nvrtc, "compile_cubin", None)
        maker = tuner(problem.device, launcher="python")  # The kernel is loaded already.
        assert maker.build(maker.cache.put(decision, maker.limits).decision, winner)
        built, before = images.copy(), snapshot(store)

        plan = in_a_new_process(mode="strict").serve(problem).plan
    autotuner.forget()

    assert isinstance(plan, ProgramPlan) and snapshot(store) == before
    assert built and images == 2 * built


def test_a_stored_launcher_that_does_not_load_here_is_passed_over(tmp_path, monkeypatch, store):
    spec, settings = native._build_spec(), Settings.of()
    name = libraries.find_or_build(spec, settings).name
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "empty"))
    assert (store / name).is_file()
    whole = (store / name).read_bytes()
    for_another_processor = whole[:18] + b"\xff\xff" + whole[20:]

    for damaged in (b"", whole[: len(whole) // 3], for_another_processor):
        (store / name).write_bytes(damaged)
        assert libraries.find(spec, settings) is None


@pytest.mark.parametrize(
    "settings", [{"mode": "strict"}, {"mode": "cached"}, {"store_limit": 9999}]
)
def test_the_launcher_is_copied_only_while_tuning_and_where_it_fits(settings, store):
    native.load(Settings.of(**settings))
    assert not store.exists()

    native.load(Settings.of())
    assert [path.suffix for path in store.iterdir()] == [".so"]


def test_the_error_names_the_other_device_that_the_store_is_for(monkeypatch):
    problem = Problem((1, 2, 9), (2, 2, 3), device="cpu")
    monkeypatch.setattr(key, "model_of", lambda device: ("Some CPU", 8))
    convtune.tune(problem, effort="quick")
    monkeypatch.setattr(key, "model_of", lambda device: ("Some CPU", 4))
    autotuner.forget()

    with pytest.raises(convtune.NotTuned, match=r"for Some CPU \(threads: 8\), but .*threads: 4"):
        tuner(mode="strict").decide(problem)


def signal(device="cpu", length=12):
    return torch.randn(2, 3, length, device=device)


def network(device="cpu"):
    return nn.Sequential(nn.Conv1d(3, 5, 3), nn.ReLU(), nn.Conv1d(5, 2, 1)).to(device).eval()


def test_an_export_and_an_upgrade_keep_the_layout(monkeypatch, tmp_path):
    monkeypatch.setenv("CONVTUNE_EFFORT", "quick")
    monkeypatch.setattr(layout_choice, "_faster_layout", lambda *_: "channels_first")
    model, export = network(), tmp_path / "export.json"
    convtune.optimize(model, signal())
    assert main(["cache", "export", str(export)]) == 0
    monkeypatch.setenv("CONVTUNE_CACHE_DIR", str(tmp_path / "imported"))
    assert main(["cache", "import", str(export)]) == 0
    monkeypatch.setenv("CONVTUNE_MODE", "strict")

    assert convtune.optimize(model, signal()).layout == "channels_first"
    monkeypatch.setattr(key, "__version__", "99")
    autotuner.forget()
    assert convtune.optimize(model, signal()).layout == "channels_first"
    # Earlier readers of format 1 refuse any other section.
    sections = json.loads(export.read_text())
    assert list(sections) == ["convtune_export", "rules", "decisions", "verdicts"]
    sections["decisions"][0]["layouts"][0]["layout"] = "NHWC"
    export.write_text(json.dumps(sections))
    assert main(["cache", "import", str(export)]) == 2


def saved(model):
    torch.save(model, file := io.BytesIO())
    return file.getvalue()


def clock(self, candidate, repeats):
    order = ["im2col", "direct", "pytorch", candidate.trial.algorithm]
    candidate.update(seconds=1.0 + order.index(candidate.trial.algorithm), host_seconds=0.0)


@pytest.fixture
def shipment(device, exact_float32, monkeypatch, tmp_path):
    """A saved model that has met two lengths, and an empty store in mode strict to load it into.

    Its first layer is fused. For the second, im2col has won, and direct is the next best.
    """
    monkeypatch.setenv("CONVTUNE_EFFORT", "quick")
    monkeypatch.setattr(search.Profiler, "sample", clock)
    monkeypatch.setattr(search, "reason_to_skip", lambda algorithm, *_: None)
    model, seen = network(device), []
    with convtune.enabled(tuning_share=1):
        fast = convtune.optimize(model, signal(device), layout="channels_first")
        fast(signal(device, 13))
    monkeypatch.setenv("CONVTUNE_CACHE_DIR", str(store := tmp_path / "empty"))
    monkeypatch.setenv("CONVTUNE_MODE", "strict")
    monkeypatch.setattr(state, "observers", [seen.append])

    def run(loaded, length=12):
        """The second layer's decision."""
        autotuner.forget()
        state.announce_change()
        x = signal(device, length)
        torch.testing.assert_close(loaded(x), model(x), rtol=1e-4, atol=1e-4)
        return seen[-1]

    def load(file=saved(fast)):  # noqa: B008
        return torch.load(io.BytesIO(file), weights_only=False)

    return SimpleNamespace(fast=fast, load=load, run=run, store=store)


def forbid_timing(monkeypatch):
    for name in ("search", "in_full"):
        monkeypatch.setattr(runtime_search, name, None)
    monkeypatch.setattr(search.Profiler, "sample", None)


def break_im2col(monkeypatch):
    def prepare(problem, config, limits):
        return TensorPlan(problem, lambda a, b, out: out.zero_())

    monkeypatch.setattr(registry.named("im2col"), "prepare", prepare)


@pytest.mark.filterwarnings("error::convtune.ConvtuneWarning")
def test_a_saved_model_needs_no_store(shipment, monkeypatch):
    forbid_timing(monkeypatch)
    before = convtune.stats()
    loaded = copy.deepcopy(shipment.load(saved(shipment.load())))  # None of these has been called.

    assert [shipment.run(loaded, n).best.algorithm for n in (13, 12)] == ["im2col"] * 2
    assert replace(convtune.stats(), cache_hits=0) == replace(before, cache_hits=0)
    assert not list(shipment.store.rglob("*.json"))
    with pytest.raises(convtune.NotTuned):
        shipment.run(loaded, 14)
    # It follows the program to another store, and into torch.compile.
    monkeypatch.setenv("CONVTUNE_CACHE_DIR", str(shipment.store / "other"))
    assert shipment.run(loaded).best.algorithm == "im2col"
    assert shipment.run(torch.compile(loaded, backend="eager", fullgraph=True)).caveat == "upgraded"


def test_a_saved_model_holds_no_decision_of_another_model(monkeypatch):
    monkeypatch.setenv("CONVTUNE_EFFORT", "quick")
    monkeypatch.setenv("CONVTUNE_TUNING_SHARE", "1")
    convtune.conv(signal(length=99), torch.randn(5, 3, 3))
    layers = nn.Conv1d(3, 5, 3, stride=2), nn.ReLU(), nn.ConvTranspose1d(5, 2, 2, 2)
    fast = convtune.optimize(nn.Sequential(*layers).eval(), signal(), layout="channels_first")
    fast(signal(length=17))
    torch.compile(fast, backend="eager", fullgraph=True)(signal(length=21))

    decisions = torch.load(io.BytesIO(saved(fast)), weights_only=False)._variants.decisions
    lengths = [old.problem.shapes[0][2] for same in decisions.loaded.values() for _, old in same]
    assert sorted(lengths) == [5, 8, 10, 12, 17, 21]


class Decoder(nn.Module):
    """Given a size, only an export without symbols can tell that it upsamples by two."""

    def __init__(self, is_by_size):
        super().__init__()
        self.conv, self.is_by_size = nn.Conv1d(3, 2, 3), is_by_size

    def forward(self, x):
        amount = {"size": x.shape[2]} if self.is_by_size else {"scale_factor": 2}
        return self.conv(nn.functional.interpolate(x[..., ::2], **amount))


def serve_in_another_order(model, inputs, monkeypatch, store):
    monkeypatch.setenv("CONVTUNE_EFFORT", "quick")
    monkeypatch.setenv("CONVTUNE_TUNING_SHARE", "1")
    fast = convtune.optimize(model.eval(), inputs[0], layout="channels_first")
    wanted = [fast(x) for x in inputs]
    assert "backward_input" in fast.code  # The upsampling is fused.
    monkeypatch.setenv("CONVTUNE_MODE", "strict")
    again = convtune.optimize(model, inputs[0], layout="channels_first")
    loaded = torch.load(io.BytesIO(saved(fast)), weights_only=False)

    for served, folder in ((again, store), (loaded, store / "empty")):
        monkeypatch.setenv("CONVTUNE_CACHE_DIR", str(folder))
        torch.testing.assert_close([served(x) for x in inputs[::-1]], wanted[::-1], rtol=0, atol=0)


def test_the_example_decides_whether_upsampling_is_fused(monkeypatch, store):
    # A batch of 1 takes a second export. Of the images that it serves, one is too small to gain.
    inputs = [signal(length=256), signal(length=600)[:1], signal(length=20)[:1]]

    serve_in_another_order(Decoder(is_by_size=False), inputs, monkeypatch, store)


def test_a_large_model_serves_its_sizes_in_any_order(monkeypatch, store):
    monkeypatch.setattr(variants, "_MOST_MODULES_AT_ONCE", 1)
    inputs = [signal(length=256), signal(length=260)]

    serve_in_another_order(Decoder(is_by_size=True), inputs, monkeypatch, store)


def test_pins_denials_and_the_stores_own_decision_outrank_a_saved_model(shipment, monkeypatch):
    loaded = shipment.load()
    problem = shipment.run(loaded).problem
    (denial := Rule("deny", "im2col")).save(shipment.store)
    assert shipment.run(loaded).best.algorithm == "direct"

    with_denial = saved(loaded)
    denial.path(shipment.store).unlink()
    (pin := Rule("pin", "pytorch", problem.to_json())).save(shipment.store)
    assert shipment.run(loaded).best.algorithm == "pytorch"

    pin.path(shipment.store).unlink()
    autotuner.forget()
    with favouring("pytorch"):
        convtune.tune(problem)
    assert shipment.run(loaded).best.algorithm == "pytorch"

    monkeypatch.setenv("CONVTUNE_CACHE_DIR", str(shipment.store / "other"))
    assert shipment.run(shipment.load(with_denial)).best.algorithm == "direct"


ELSEWHERE = {
    "here": lambda patch: None,
    "other versions": lambda patch: patch.setattr(key, "sources_of", lambda _: "rewritten"),
    "other device": lambda patch: patch.setattr(key, "model_of", lambda _: ("Another", 1)),
}


@pytest.mark.parametrize("where", ELSEWHERE)
def test_a_saved_winner_serves_only_after_its_check(shipment, monkeypatch, where):
    ELSEWHERE[where](monkeypatch)
    monkeypatch.setattr(runtime_search, "in_full", None)
    loaded, caveat = shipment.load(), "glanced" if where == "other device" else "upgraded"
    decision = shipment.run(loaded)
    assert (decision.best.algorithm, decision.caveat) == ("im2col", caveat)

    break_im2col(monkeypatch)
    with pytest.warns(convtune.ConvtuneWarning, match="saved winner.*failed its check"):
        assert shipment.run(loaded).best.algorithm == "direct"


@pytest.mark.parametrize(("where", "searches"), [("here", 0), ("other device", 2)])
def test_mode_tune_stores_a_saved_winner_or_searches(shipment, monkeypatch, where, searches):
    ELSEWHERE[where](monkeypatch)
    monkeypatch.setenv("CONVTUNE_MODE", "tune")
    before = convtune.stats().problems_tuned

    problem = shipment.run(shipment.load()).problem

    assert convtune.stats().problems_tuned == before + searches
    stored = tuner(problem.device).cache.store.load(tuner(problem.device).key_of(problem), problem)
    assert (stored.best.algorithm, stored.caveat) == ("im2col", None if searches else "upgraded")


def test_an_edited_file_runs_no_unchecked_plan(shipment, monkeypatch):
    def load_with(edit):
        text = shipment.load()._variants.decisions.to_text(())
        for decision in (export := json.loads(text))["decisions"]:
            if decision["problem"]["weight"] == [2, 5, 1]:
                edit(decision["trials"][decision["best"]])
        with monkeypatch.context() as patch:
            patch.setattr(carried.CarriedDecisions, "to_text", lambda *_: json.dumps(export))
            return shipment.load(saved(shipment.fast))

    with pytest.warns(convtune.ConvtuneWarning, match="ignoring the decisions in a saved model"):
        refused = load_with(lambda winner: winner.update(config={"rows": "exit()"}))
    with pytest.raises(convtune.NotTuned):
        shipment.run(refused)

    # FFT passes the check on noise, but not the probes of exact results.
    no_drop_in = load_with(lambda winner: winner.update(algorithm="fft", config={}, inner=None))
    with pytest.warns(convtune.ConvtuneWarning, match="fft: it failed its check"):
        assert shipment.run(no_drop_in).best.algorithm == "direct"
