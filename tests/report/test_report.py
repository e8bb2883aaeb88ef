"""explain, report and the summary of run."""

import json
import os
import re
from dataclasses import replace

import pytest
from report_support import HOSTILE, LIMITS, WORKLOAD, decision, key_of, model, problem, save

import convtune
from convtune.bench.session import Comparison, Measurement
from convtune.cli import main
from convtune.cli.batch import entry_json
from convtune.cli.run import summary
from convtune.core.decision import PlanSpec, Trial
from convtune.formats.selection import Selection
from convtune.formats.workloads import parse_workload
from convtune.log.writer import log_tuning
from convtune.report.words import in_words
from convtune.runtime.state import Stats

RATES = "--peak-tflops 100 --bandwidth 1"
TINY = "name,input,weight,direction\ntiny,1x4x6x6,4x4x3x3,forward\n"


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command in a folder with model.csv, tiny.csv and the store `gpu`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    (tmp_path / "model.csv").write_text(WORKLOAD)
    (tmp_path / "tiny.csv").write_text(TINY)
    save(tmp_path / "gpu", *model())
    return lambda command: (main(command.split()), *capsys.readouterr())


@pytest.fixture
def document(cli):
    def run(command):
        code, out, err = cli(f"{command} --json")
        assert code == 0, err
        return json.loads(out)

    return run


@pytest.fixture
def page(tmp_path):
    return lambda: " ".join((tmp_path / "convtune-report.html").read_text("utf-8").split())


def advice_on(topic, document):
    return [each for each in document["advice"] if each["topic"] == topic]


def bench_lines(layout="channels_first", ours=20e-6, **fields):
    layers = parse_workload(WORKLOAD.encode(), "model")
    for entry in Selection(layout=(layout,)).entries(layers, "cuda"):
        sides = [Measurement(seconds, 1e-5, 1.0) for seconds in (40e-6, 30e-6, ours)]
        winner = "split(pieces=2), then cudnn(engine=3 k1=0)"
        comparison = Comparison(entry.problem, *sides, 10e-6, 2.0, winner, 1e-3)
        yield json.dumps(entry_json(entry) | comparison.to_json() | fields) + "\n"


def test_a_chain_in_words():
    trial = Trial.of(
        PlanSpec.parse("space_to_depth, then split(pieces=2), then cudnn(engine=48 k2=1)")
    )

    assert in_words(trial) == "space_to_depth, then split, then cudnn engine 48"
    assert in_words(trial, settings=True).endswith("(pieces=2), then cudnn engine 48 (k2=1)")


def test_explain_lists_every_candidate_of_an_absent_gpu(cli):
    code, out, _ = cli(f"explain model.csv --name block --from gpu {RATES}")

    # 2 x 8 x 32 x 32 x 32 + 32 x 32 elements of 2 bytes at 1 TB/s.
    assert (code, "Floor:   1.05 us" in out) == (0, True)
    assert "Winner:  space_to_depth, then cudnn engine 48, 80.0 us, 1.25x over PyTorch" in out
    assert re.search(r"engine 48 \(k2=1\) +80.0 us +76.15x +- +2.00 KiB +1.0e-03\npytorch ", out)
    assert "mine: wrong: is off by 0.5\n  fft: declined: needs stride 1 <b>\\x1b[31m" in out


def test_explain_prints_names_as_text(cli):
    assert f"{HOSTILE} forward, on Imaginary GPU" in cli("explain model.csv --from gpu")[1]


@pytest.mark.parametrize("rates", ["", "--float32-tflops 50 --bandwidth 1"])
def test_no_floor_is_invented(document, page, rates):
    (result,) = document(f"explain model.csv --name stem --from gpu {rates}")["results"]

    assert [result["floor"], *(c["over_floor"] for c in result["candidates"])] == [None] * 5
    assert document(f"report --from gpu {rates}")["totals"]["floor"] is None
    assert "<circle" in page()
    assert "<polyline" not in page()


def test_explain_tunes_once_and_its_log_store_and_json_agree(cli, document, tmp_path, monkeypatch):
    monkeypatch.setenv("CONVTUNE_LOG", "log.pb")
    tuned = convtune.stats().problems_tuned
    flags = "tiny.csv --device cpu --effort quick"
    (first,) = document(f"explain {flags}")["results"]
    (tmp_path / "tune.json").write_text(cli(f"tune {flags} --json")[1], "utf-16")

    assert convtune.stats().problems_tuned == tuned + 1
    assert first["candidates"][0]["winner"]
    assert 0 < first["floor"] < first["after"]
    for source in ("store", "log.pb", "tune.json"):
        (read,) = document(f"explain tiny.csv --from {source}")["results"]
        assert {c["chain"] for c in read["candidates"]} == {c["chain"] for c in first["candidates"]}
        assert (read["winner"], read["after"]) == (
            first["winner"],
            pytest.approx(first["after"], abs=1e-9),
        )
        assert read["floor"] == (None if source == "tune.json" else first["floor"])


def test_both_layouts_measures_the_other_layout_and_keeps_it_out_of_the_totals(document, page):
    command = "report tiny.csv --device cpu --effort quick"

    assert advice_on("layout", document(command)) == []
    assert "No layer was measured in both layouts" in page()
    both = document(f"{command} --both-layouts")
    assert [a["covered"] for a in advice_on("layout", both)] == [["tiny forward"]]
    assert both["totals"]["problems"] == 1
    assert advice_on("layout", document(command)) == advice_on("layout", both)


def test_totals_are_weighted_by_count(document, page):
    totals = document(f"report model.csv --from gpu {RATES}")["totals"]

    assert (totals["before"], totals["after"]) == pytest.approx((2000e-6, 1118e-6))
    assert "timed by the tuner as the candidate" in page()
    assert "16-bit roof: 100 TFLOP/s" in page()


def test_a_whole_store_has_no_inner_problems_and_survives_damage(cli, tmp_path):
    save(tmp_path / "gpu", decision(problem(8), 5, 4), limits=LIMITS | {"nesting": 1})
    (next((tmp_path / "gpu/decisions/v1").iterdir()) / "cut.json").write_text("{")

    code, out, err = cli("report --cache-dir gpu")

    assert (code, err.count("\n")) == (0, 1)
    assert "Imaginary GPU, 3 problems: 1.05 ms -> 389 us" in out
    assert "left out 1 that cannot be read" in err


def test_nothing_is_claimed_over_an_int8_convolution_that_pytorch_lacks(document, page, tmp_path):
    save(tmp_path / "int8", decision(problem(16, dtype="int8"), 9000, 10))

    assert document("report --from int8")["totals"]["gain"] is None
    assert "PyTorch has no time for 1 problem" in page()


def test_a_shape_given_by_flags_is_a_workload(document):
    shape = "--input 8x32x32x32 --weight 32x32x1x1 --dtype bf16"

    found = document(f"explain {shape} --from gpu")

    assert [result["after"] for result in found["results"]] == [pytest.approx(80e-6)]
    assert found["missing"] == ["conv backward_input", "conv backward_filter"]


def test_a_layer_without_a_result_is_named(document, page, tmp_path):
    save(tmp_path / "part", *model()[1:])

    assert document("report model.csv --from part")["missing"] == ["stem forward"]
    assert "1 problem with no result, left out</summary>stem forward" in page()


def test_layout_advice_covers_only_what_was_measured_alike(document, page, tmp_path):
    save(tmp_path / "gpu", decision(problem(32, layout="channels_last"), 100, 60))
    save(tmp_path / "gpu", decision(problem(16, layout="channels_last"), 9, 1), cudnn=80000)

    (advice,) = advice_on("layout", document("report model.csv --from gpu --environment 91900"))

    assert (advice["covered"], advice["eligible"]) == (["block forward"], 3)
    assert (advice["now"], advice["then"]) == pytest.approx((800e-6, 600e-6))
    assert "Channels-last would save 25% on 1 of 3 problems" in page()


def test_advice_on_a_slower_layout_a_dtype_workspace_and_a_loss(document, page, tmp_path):
    wide = {"dtype": "float32", "tf32": False}
    last = problem(16, layout="channels_last", **wide)
    times = {problem(16, **wide): (90, 100), last: (200, 150), problem(16): (50, 40)}
    save(tmp_path / "mixed", *(decision(p, *pair) for p, pair in times.items()))

    found = document("report --from mixed --dtype float32 --layout channels_first")["advice"]

    assert {a["topic"]: a["saving"] for a in found} == pytest.approx(
        {"layout": -0.5, "dtype": 0.6, "workspace": 0.1, "slower": 0.1}
    )
    assert "Channels-last would cost 50% more" in page()


def test_bench_lines_bring_names_counts_and_floors(cli, document, page, tmp_path):
    lines = [*bench_lines(), *bench_lines("channels_last", 15e-6), '{"failure": "hung"}\n', '{"na']
    (tmp_path / "bench.jsonl").write_text("".join(lines))

    found = document("report --from bench.jsonl")

    sums = [found["totals"][name] for name in ("before", "peer", "after", "floor")]
    assert sums == pytest.approx([26 * 40e-6, 26 * 30e-6, 13 * 35e-6, 26 * 10e-6])
    assert [(a["value"], a["saving"]) for a in found["advice"]] == [
        ("channels_last", pytest.approx(0.25))
    ]
    assert "the real PyTorch call with default flags" in page()
    _, out, err = cli("explain --from bench.jsonl --name stem --layout nchw")
    assert "split (pieces=2), then cudnn engine 3 (k1=0)" in out
    assert re.search("1 that cannot be read .the first, line 8.* and 1 that failed", err)


def test_bench_lines_of_two_setups_are_never_added_up(cli, document, tmp_path):
    old = bench_lines(setup={"device": "Imaginary GPU", "cudnn": 91900})
    new = bench_lines(ours=10e-6, setup={"device": "Imaginary GPU", "cudnn": 92000})
    (tmp_path / "bench.jsonl").write_text("".join([*old, next(new)]))

    _, out, err = cli("report --from bench.jsonl")
    sides = "--environment 91900 --environment 92000"
    changes = document(f"explain --compare bench.jsonl bench.jsonl {sides}")

    assert "Imaginary GPU, 1 problem: 40.0 us -> 10.0 us" in out
    assert "--environment chooses among the others: cudnn=91900" in err
    assert changes["mean_speedup"] == pytest.approx(2)


def test_a_source_with_nothing_to_show_says_what_was_left_out(cli, tmp_path):
    (tmp_path / "bench.jsonl").write_text('{"failure": "hung"}\n')

    code, _, err = cli("report --from bench.jsonl")

    assert (code, "left out 1 that failed when run" in err) == (2, True)


@pytest.mark.parametrize("value", [None, "x", -1, 0, 1e-320, 1e300, 10**400, [], {}])
def test_no_value_in_a_bench_line_gives_a_traceback(cli, tmp_path, value):
    line = json.loads(next(bench_lines()))
    changes = [
        {name: value} for name in ("name", "count", "problem", "floor_seconds", "winner", "setup")
    ]
    changes += [{side: {"device_seconds": value}} for side in ("default", "convtune")]
    for change in changes:
        (tmp_path / "odd.jsonl").write_text(json.dumps(line | change))

        assert cli("report --from odd.jsonl")[0] in (0, 2), change


@pytest.mark.parametrize("kind", ["store", "log"])
def test_compare_matches_by_problem(cli, document, tmp_path, kind):
    stem, block, third = model(device="cpu")  # Only a device that is here can be logged.
    upgraded = [
        decision(block.problem, 100, 160, engine=7),
        stem,
        decision(problem(8, device="cpu"), 5, 4),
    ]
    for name, decisions, cudnn in (("old", [stem, block, third], 91900), ("new", upgraded, 92000)):
        for each in decisions:
            if kind == "store":
                save(tmp_path / name, each, cudnn=cudnn)
            else:
                log_tuning(tmp_path / name, key_of(each, cudnn=cudnn), each)

    found = document("explain --compare old new")
    out = cli("explain model.csv --compare old new")[1]

    assert found["environment"] == {"cudnn": {"old": 91900, "new": 92000}}
    assert [(m["speedup"], m["new_winner"]) for m in found["matched"]] == [(0.5, True), (1, False)]
    assert [len(found[side]) for side in ("only_old", "only_new")] == [1, 1]
    assert re.search(r"block .* engine 48 -> .* engine 7 +80.0 us +160 us +0.50x", out)
    assert "2 problems in both: 1 with another winner, 0 faster and 1 slower" in out


@pytest.mark.parametrize("flag", ["--batch 3", "--image-size 9", "--dim height=9"])
def test_a_size_without_a_workload_gets_a_remark(cli, flag):
    code, out, err = cli(f"report --from gpu {flag}")

    assert (code, out) == cli("report --from gpu")[:2]
    assert "need a WORKLOAD, and are ignored" in err


def test_one_store_with_two_environments(cli, document, tmp_path):
    for path in (tmp_path / "gpu").rglob("*.json"):
        os.utime(path, (1, 1))
    save(tmp_path / "gpu", decision(problem(16), 900, 150), cudnn=92000)

    _, out, err = cli("report --from gpu")
    found = document("explain --compare gpu gpu --environment 91900 --environment cudnn=92000")

    assert "1 problem: 900 us -> 150 us" in out
    assert "--environment chooses among the others: cudnn=91900" in err
    assert found["mean_speedup"] == pytest.approx(2)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("report", "holds no results yet. Tune your program with `convtune run"),
        ("explain", "holds no results yet. Tune your program with `convtune run"),
        ("explain --cache-dir .", "holds no results yet"),
        ("report --from nowhere", "cannot be read"),
        ("explain --from gpu --id xyz", "no result in gpu has the id 'xyz'"),
        ("report --from .", "holds no results"),
        ("report --from model.csv", "nor is it a store, or JSON from tune or bench"),
        ("report --from gpu -o .", "not a regular file"),
        ("report --from gpu -o model.csv/page.html", "no writable folder"),
        ("report model.csv --from gpu -o model.csv", "would overwrite an input"),
        ("report --from gpu --both-layouts", "--both-layouts tunes"),
        ("report --from gpu --peak-tflops 9", "needs --bandwidth"),
        ("report --from gpu --bandwidth nan", "must be a number"),
        ("report --from gpu --environment H100", "Imaginary GPU processors=7"),
        ("report --from gpu --device cpu", "no results for device cpu"),
        ("report tiny.csv --from gpu", "are in bfloat16 channels_first"),
        ("explain resnet50 --device cpu", "69 are selected"),
        ("explain --compare gpu gpu --from gpu", "takes no --from"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(cli, command, message):
    code, out, err = cli(command)

    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def rows_of(out):
    return [re.split(" {2,}", line) for line in re.findall("^[0-9a-f]{10}  .*", out, re.M)]


def test_bare_explain_lists_the_costliest_under_the_ids_of_cache_list(cli, document, store):
    decisions = [decision(problem(width), 1000 - width, width) for width in range(1, 13)]
    save(store, *decisions[:-1], replace(decisions[-1], caveat="disturbed"))

    code, out, err = cli("explain")

    assert (code, err) == (0, "")
    assert "The costliest 10 of 12 problems, by the device time of one tuned call" in out
    rows = rows_of(out)
    assert [row[1] for row in rows] == [f"8x{n}x32x32 * {n}x{n}x1x1" for n in range(12, 2, -1)]
    winner = "space_to_depth, then cudnn (provisional)"
    assert rows[0][2:] == [winner, "988 us", "12.0 us", "82.33x", "15%"]  # 12 of 78 us.
    assert {row[0] for row in rows} < {each["id"] for each in document("cache list")["entries"]}
    assert len(document("explain")["results"]) == 12


@pytest.mark.parametrize("source", ["gpu", "log", "bench.jsonl"])
def test_the_id_that_the_list_offers_shows_that_problem_in_full(cli, tmp_path, source):
    (tmp_path / "bench.jsonl").write_text("".join(bench_lines()))
    for each in model(device="cpu"):
        log_tuning(tmp_path / "log", key_of(each), each)

    out = cli(f"explain --from {source}")[1]
    code, full, _ = cli(f"explain --from {source} {out.rpartition(': ')[2]}")

    assert (code, len(rows_of(out)), full.count("Winner:")) == (0, 3, 1)
    assert full.startswith(f"{rows_of(out)[0][1]} forward, on ")


def test_an_id_does_not_make_the_rest_of_a_workload_missing(document):
    first = document("explain model.csv --from gpu")["results"][0]

    found = document(f"explain model.csv --from gpu --id {first['id']}")

    assert (found["results"], found["missing"]) == ([first], [])


def test_the_list_weighs_by_count_where_the_source_has_one(cli, tmp_path):
    (tmp_path / "bench.jsonl").write_text("".join(bench_lines()))

    out = cli("explain --from bench.jsonl")[1]

    assert "multiplied by the layer's count" in out
    shares = [(row[1], row[-1]) for row in rows_of(out)]
    assert shares == [("block", "77%"), (HOSTILE, "15%"), ("stem", "8%")]


def test_the_summary_of_run_says_how_many_problems_its_times_cover():
    fused = decision(problem(16, dtype="int8"), 9000, 10)

    assert "of 3 of 4 problems" in summary(Stats(), [*model(), fused])[1]
    assert "convtune compare" in summary(Stats(), [fused])[1]


def test_the_summary_of_run_counts_each_problem_once():
    stats = Stats(problems_tuned=2, cache_hits=1, tuning_seconds=3.04)

    assert summary(stats, model() * 2) == [
        "2 problems tuned in 3.0 s, 1 found in the store",
        "device time of 3 problems, each timed alone during tuning and counted once: "
        "1.05 ms with PyTorch's choice, 389 us tuned",
        "that is not your program's speed: it leaves out how often each problem runs, "
        "the host's overhead for each call (convtune's too), and all other work",
        "for the real step time without and with convtune, use `convtune compare SCRIPT [ARGS...]`",
    ]
    assert summary(Stats(), []) == ["0 problems tuned in 0.0 s, 0 found in the store"]
    assert summary(Stats(problems_borrowed=2), [])[0].endswith(", 2 given another size's winner")
