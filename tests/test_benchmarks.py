"""The scripts in benchmarks/, on the CPU at tiny sizes: what they report, never how fast."""

import importlib
import json
import math
import os
import pkgutil
import subprocess
import sys
from argparse import Namespace
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch

from convtune.formats.selection import Selection
from convtune.formats.workloads import read_workload

ROOT = Path(__file__).parents[1]
TIMM = """
from torch import nn

def create_model(name):
    return nn.Sequential(nn.Conv2d(3, 4, 3, 4), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
"""


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture
def run(tmp_path):
    """A script's records, by kind."""

    def run(script, arguments, device="cpu"):
        command = [sys.executable, ROOT / "benchmarks" / script, *arguments.split()]
        path = os.pathsep.join(map(str, [ROOT / "src", tmp_path]))
        quick = {"PYTHONPATH": path, "CONVTUNE_EFFORT": "quick"}
        done = subprocess.run(
            [*command, "--device", device, "--output", "results.jsonl"],
            cwd=tmp_path,
            env=os.environ | quick | {"OMP_NUM_THREADS": "1", "CONVTUNE_LAUNCHER": "python"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        records = defaultdict(list)
        for record in map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines()):
            records[record["kind"]].append(record)
        return records

    return run


def test_stream_agrees_with_pytorch_and_stops_its_tuner(run):
    records = run(
        "stream.py",
        "--dtype float32 --channels 2 --longest 0.4 --lengths 4 --buckets 1 "
        "--contenders convtune benchmark --stop-at 0",
    )

    ours, peer = records["contender"]
    assert (ours["contender"], ours["done"], len(ours["memory"])) == ("convtune", 4, 5)
    assert ours["stats"]["problems_tuned"] > 0
    assert ours["difference"] < 1e-4
    assert peer["stopped"]
    assert [(each["over"], each["upper_bound"]) for each in records["ratio"]] == [
        ("benchmark", True)
    ]


def test_deterministic_results_repeat_in_a_second_process(run, tmp_path):
    (tmp_path / "tiny.csv").write_text("name,input,weight\ntiny,2x4x9x9,4x4x3x3\n")

    records = run("deterministic.py", "--workload tiny.csv --contenders tuned")

    assert len({digest for each in records["problem"] for digest in each["digests"]}) == 2
    overall = records["summary"][-1]
    assert [overall[key] for key in ("family", "problems", "timed", "identical")] == [
        "all",
        2,
        2,
        2,
    ]


def test_models_reports_every_side_of_a_training_step(run, tmp_path):
    records = run(
        "models.py",
        "--models toy --small --layouts best --rounds 2 --turn-seconds 0 --second-process "
        "--sides default:channels_first eager:channels_last enable --profile profile.txt",
    )

    *eager, ours = sides = records["side"]
    assert [side["side"] for side in sides] == ["default", "eager", "enable"]
    assert ours["stats"]["problems_tuned"] == 5 and ours["late_trials"] == 0
    assert ours["losses"][-1] < ours["losses"][0]
    assert ours["loss_difference"] < 1e-2
    assert all(1e-4 < side["distance"] < 0.05 for side in sides)
    assert ours["over_eager"] == min(side["seconds"] for side in eager) / ours["seconds"]
    assert ours["per_second"] == 2 / ours["seconds"]
    plain, second = records["second_process"]
    assert (plain["side"], second["stats"]["trials"]) == ("default", 0)
    assert "backward 2x8x8x8 * 8x1x3x3" in (tmp_path / "profile.txt").read_text()


def test_compared_gives_compare_the_step_that_models_timed(run, device):
    sides = "--sides default:channels_last enable:channels_last"
    run("models.py", f"--models toy --small {sides} --rounds 1 --turn-seconds 0", device)
    records = run("compared.py", "results.jsonl --rounds 3", device)

    (stock, ours), (model,), (linear,) = records["side"], records["model"], records["linear"]
    assert model["wanted"] == {"before": stock["seconds"], "after": ours["seconds"]}
    assert model["first_result"] == pytest.approx(stock["losses"][0], rel=1e-4)
    assert linear["speedup"] == 1


@pytest.mark.parametrize(("before", "after", "difference"), [(2.2, 1.1, 0.1), (2.08, 0.8, 0.3)])
def test_compared_takes_the_worst_of_both_times_and_their_ratio(load, before, after, difference):
    got, wanted = {"before": before, "after": after}, {"before": 2, "after": 1}

    assert load("compared").largest_difference(got, wanted) == pytest.approx(difference)


@pytest.mark.gpu
def test_models_times_every_side_as_a_cuda_graph(run):
    records = run(
        "models.py",
        "--models toy --sides eager peer backend --layouts channels_last --cuda-graphs --rounds 1",
        device="cuda",
    )

    assert [side["side"] for side in records["graphed"]] == ["eager", "eager", "peer", "backend"]
    for side in records["graphed"]:
        assert 0 < side["distance"] < 0.05
        assert min(side["peak_bytes"], side["device_ms"]["convolution"]) > 0


@pytest.mark.parametrize(
    ("flags", "labels"),
    [
        ("--models hifigan", "default first, eager first, enable first"),
        (
            "--models resnet50 --layouts channels_last --compile",
            "default first, default last, eager first, eager last, enable last, peer last, "
            "enable_compiled last, backend last",
        ),
        (
            "--models dynunet --sides eager:channels_first peer backend",
            "eager first, peer first, peer last, backend last",
        ),
        (
            "--models generative --starts cold second",
            "eager first, peer first, peer last, backend last, enable first, optimize last",
        ),
    ],
)
def test_flags_choose_the_sides(load, flags, labels):
    options = load("models").parse(flags.split())

    reference, *sides = load("harness.sides").sides_of(options.models[0], options)

    assert reference.side == "float32"
    assert ", ".join(side.label.replace("channels_", "") for side in sides) == labels


def test_models_run_in_groups_of_a_bounded_number_of_processes(load):
    models = ["toy", "hifigan", "unet3d", "dynunet"]
    options = load("models").parse(["--models", *models, "--processes", "11"])

    groups = load("harness.comparison").groups_of(options)

    assert groups == [["toy", "hifigan"], ["unet3d"], ["dynunet"]]


def test_the_backend_is_held_to_the_faster_eager_and_peer(load):
    Side, Standing = load("harness.sides").Side, load("harness.targets").Standing
    options = load("models").parse(["--models", "resnet50_batch400", "--starts", "cold"])

    def row(seconds, peak, distance, ready):
        figures = {"peak_bytes": peak, "distance": distance, "ready_seconds": ready}
        return figures | {"seconds": seconds, "rounds": [seconds], "batch": 400}

    results = {
        (eager := Side("", "eager")): row(0.1, 100, 0.2, 1),
        Side("", "peer"): row(0.09, 95, 0.1, 90),
        Side("", "peer", "channels_last"): row(0.06, 70, 0.1, 40),
        (ours := Side("", "backend")): row(0.05, 80, 0.22, 100),
    }
    standing = Standing("resnet50_batch400", results, [Side("", "default")], options)

    assert standing.ratios(ours)["met"] == {
        "over_peer": False,  # 1.2
        "per_second": True,  # 8,000
        "memory": True,  # 0.8
        "memory_over_peer": False,
        "distance_ratio": True,  # 1.1
        "ready_over_peer": False,  # 2.5
    }
    assert standing.table("title").endswith("WITHOUT default channels_first")
    results[eager]["distance"] = 1.0  # Then any gradient would pass.
    assert not standing.ratios(ours)["met"]["distance_ratio"]


def test_one_wrong_gradient_shows_however_small_it_is(load):
    steps, mean_difference = load("harness.steps"), load("harness.agreement").mean_difference
    model, network = load("networks.toy").Toy(), load("networks").NETWORKS["toy"]
    model[2].weight.data *= 1e-6
    step = steps.Training(model, [torch.randn(2, 8, 8, 8)], network, autocast=False)
    wanted = [each.numpy() for each in step.results()]

    assert mean_difference([each.numpy() for each in step.results()], wanted) == 0
    assert mean_difference([0 * wanted[0], *wanted[1:]], wanted) == pytest.approx(1 / 3)


def test_a_training_step_draws_no_random_masks(load):
    depth = type("StochasticDepth", (torch.nn.Module,), {"p": 0.5})
    model, x = torch.nn.Sequential(torch.nn.Dropout(0.5), depth()), torch.ones(32, 2, 2, 2)

    load("networks.comparable").remove_randomness(model, batch=32)

    assert torch.equal(model(x), model(x))
    assert model(x).unique().tolist() == [0, 2]


@pytest.mark.parametrize(
    ("kernel", "operator", "kind"),
    [
        ("cudnn::bn_fw_tr_1C11_kernel_NCHW<float>", "aten::cudnn_batch_norm", "pointwise"),
        ("cudnn::batchnorm_bwtr_nhwc_semiPersist", "aten::cudnn_batch_norm_backward", "pointwise"),
        ("cunn_SpatialSoftMaxForward", "aten::_log_softmax", "pointwise"),
        ("sm90_xmma_wgrad_implicit_gemm_bf16", "(no operator)", "convolution"),
        ("cudnn::nchwToNhwcKernel<float>", "aten::convolution_backward", "copies"),
    ],
)
def test_a_training_steps_kernels_are_sorted_by_kind(load, kernel, operator, kind):
    assert load("harness.kinds").kind_of(kernel, operator) == kind


@pytest.mark.parametrize(("name", "needs"), [("dynunet", "monai"), ("unet2d", "diffusers")])
def test_a_library_network_keeps_its_inputs_size(load, name, needs):
    pytest.importorskip(needs)
    network = load("networks").NETWORKS[name]
    ((batch, _, *size),) = network.inputs

    with torch.device("meta"):
        out = pkgutil.resolve_name(network.factory)()(torch.empty(network.inputs[0]))

    assert out.shape == (batch, 3, *size)


def test_generative_sides_get_the_same_model_and_are_held_to_the_targets(run):
    records = run(
        "models.py",
        "--models dac_decoder --small --sides eager optimize --rounds 2 --turn-seconds 0",
    )

    eager, ours = records["side"]
    assert 0.05 < records["reference"][0]["deviation"] < 0.8
    assert all(0 < side["distance"] < 0.05 for side in (eager, ours))
    assert ours["over_eager"] == eager["seconds"] / ours["seconds"]
    assert ours["stats"]["problems_tuned"] >= ours["problems"] > 0
    assert ours["met"]["over_peer"] is False  # No peer ran.
    assert eager["device_ms"]["convolution"] > 0


@pytest.mark.parametrize("flags", ["--layout channels_last", ""])
def test_optimize_checks_every_side_and_compares_with_its_best_setting(run, tmp_path, flags):
    (tmp_path / "timm.py").write_text(TIMM)

    records = run("optimize.py", f"--models tiny --sides convtune eager --kernels {flags}")

    ours, *others = rows = records["contender"]
    assert [row["side"] for row in rows] == ["convtune", *["eager"] * 4]
    assert all(0 < row["error"] < 0.05 for row in rows)
    assert ours["tuned"] > 0 and ours["kernels"]
    (ratio,) = records["ratio"]
    assert ratio["speedup"] == min(row["seconds"] for row in others) / ours["seconds"]


def test_fused_checks_and_times_each_dtype(run, tmp_path):
    (tmp_path / "tiny.csv").write_text("name,input,weight,padding\ntiny,2x4x6x6,4x4x3x3,1\n")

    records = run("fused.py", "--workload tiny.csv")

    times = records["layer"][0]["microseconds"]
    assert {(row["own"], row["rival"]): row["speedup"] for row in records["summary"]} == {
        (own, rival): pytest.approx(times[rival] / times[own])
        for own, rival in [
            ("bfloat16", "eager"),
            ("int8", "bfloat16"),
            ("int8 NCHW_VECT_C", "bfloat16"),
        ]
    }


def test_huge_checks_each_direction_at_two_sizes(run):
    rows = run("huge.py", "--batch 2 --image-size 3")["problem"]

    assert [row["direction"] for row in rows] == ["forward", "backward_input", "backward_filter"]
    assert all(row["seconds"] > 0 and row["half_seconds"] > 0 for row in rows)


def test_a_profile_counts_overlapping_kernels_once(load):
    runs = [(2, 12, "adder"), (0, 10, "product"), (20, 22, "adder"), (3, 4, "hidden")]

    shares = load("harness.profiling").own_shares(runs)

    assert shares == {"product": 1, "adder": 4 / 12, "hidden": 0}


@pytest.mark.parametrize("name", ["mednext3d", "hifigan", "unet3d", "convnext_tiny", "resnet50"])
def test_a_network_has_the_convolutions_of_its_workload(load, name):
    network, seen, wanted = load("networks").NETWORKS[name], Counter(), Counter()
    pytest.importorskip(network.factory.partition(":")[0])

    def note(conv, given):
        padding = tuple((each, each) for each in conv.padding)
        window = (conv.stride, padding, conv.dilation, conv.transposed)
        seen[given[0].shape, conv.weight.shape, *window] += 1

    with torch.device("meta"):
        model = pkgutil.resolve_name(network.factory)()
        for module in model.modules():
            if hasattr(module, "transposed"):
                module.register_forward_pre_hook(note)
        model(torch.empty(network.inputs[0]))

    for layer in read_workload(name):
        window = (layer.stride, layer.padding, layer.dilation, layer.transposed)
        wanted[layer.input, layer.weight, *window] += layer.count
    assert seen == wanted


def test_a_sample_gives_each_family_its_share(load):
    entries = Selection().entries(read_workload("suite"), "cpu")

    sample = load("deterministic").stratified(entries, 40, seed=1)

    taken = Counter(entry.layer.family for entry in sample)
    assert len(set(sample)) == 40
    for family, count in Counter(entry.layer.family for entry in entries).items():
        assert abs(taken[family] - 40 * count / len(entries)) < 1


def test_the_team_outlives_a_failure_and_a_stall(load):
    output = load("harness.output").Output(Namespace(output=None))

    with load("harness.team").Team(output, timeout=60) as team:
        team.start("sound", "builtins:str", "abc")
        team.start("failing", "builtins:int")
        team.start("stalled", "threading:Event")

        assert team.ask("stalled", "wait", timeout=0.01) is None
        assert team.ask_at_once(["sound", "failing", "stalled"], "upper") == {"sound": "ABC"}
    assert output.failures == 2


def test_nan_never_agrees(load):
    worst_difference = load("harness.agreement").worst_difference

    assert worst_difference([1, [3, 4]], [1, [0, 4]]) == 0.75
    assert worst_difference([math.nan, 1], [1, 1]) == math.inf


def test_suite_times_each_problem_once_and_resumes(run):
    arguments = "--workload small --sample 2 --compilers 1"
    first, second = run("suite.py", f"{arguments} --seconds 0"), run("suite.py", arguments)

    assert (len(first["problem"]), len(second["problem"])) == (1, 2)
    assert all(row["speedup"] == row["peer_seconds"] / row["seconds"] for row in second["problem"])
    assert second["summary"][-1]["problems"] == 2
    one, other = (row["host_seconds"] / row["peer_host_seconds"] for row in second["problem"])
    assert second["summary"][-1]["host"] == pytest.approx(math.sqrt(one * other))
    for row in second["problem"]:
        assert row["in_model"] and min(row["separator_seconds"], row["peer_separator_seconds"]) > 0


def test_prediction_leaves_a_cpu_to_pytorch(run):
    records = run("prediction.py", "--workload small --sample 1 --processes 1")

    assert {row["chosen"] for row in records["problem"]} == {"pytorch"}
    assert {row["gain"] for row in records["summary"]} == {1}
