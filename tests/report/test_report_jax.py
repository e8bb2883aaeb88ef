"""explain and report compare JAX's convolutions with XLA, and keep them apart from PyTorch's."""

import json
import re

import pytest
from report_support import decision, model, problem, save, save_jax_model, save_verdict

from convtune.cli import main


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Returns standard output, parsed if it is JSON, and standard error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(command):
        code, (out, err) = main(command.split()), capsys.readouterr()
        assert code == 0, err
        return json.loads(out) if "--json" in command else out, err

    return run


def totals_of(document):
    totals = document["totals"]
    times = (round(totals[name] * 1e6) for name in ("before", "after"))
    return document["baseline"], totals["problems"], *times


def test_a_store_of_jax_is_compared_with_xla(cli, store):
    save_jax_model(store)

    (document, err), (listed, _) = cli("report --json"), cli("explain")

    assert (totals_of(document), err) == (("XLA", 2, 600, 300), "")
    assert re.search(r"48x1x1 +XLA +200 us +200 us +1.00x +67%\n.* 400 us +100 us +4.00x", listed)
    assert "PyTorch" not in listed
    assert "600 us -> 300 us (2.00x), compared with XLA" in cli("report")[0]


def test_explain_shows_each_reading_and_why_xla_stays(cli, store):
    save_jax_model(store)

    won, kept = (cli(f"explain --name 8x{width}*")[0] for width in (24, 48))

    assert "engine 48, 100 us, 4.00x over XLA's own choice" in won
    assert re.search(r"\(k2=1\), as forward 8x24x32x32 .* 100 us +-\nXLA +400 us", won)
    assert re.search("convtune, as backward_input 8x24x32x32 .*: skipped: </title>", won)
    assert "Winner:  XLA, 200 us\n" in kept and "only where it is clearly faster" in kept


def test_a_store_of_both_kinds_adds_up_neither_with_the_other(cli, store):
    save_jax_model(save(store, *model()))

    (ours, hint), (theirs, err) = cli("report --json"), cli("report --environment jax --json")
    listed = cli("explain")[0]

    assert totals_of(ours) == ("PyTorch", 3, 1050, 389)
    assert "2 JAX convolutions, which `--environment jax` compares with XLA" in hint
    assert (totals_of(theirs), err) == (("XLA", 2, 600, 300), "")
    assert "3 of 3 problems" in listed and "Left out: 2 problems tuned for a JAX" in listed
    assert "In XLA:" in cli(f"explain --id {theirs['results'][0]['id']}")[0]


def test_a_workload_of_pytorch_counts_a_problem_that_jax_also_uses(cli, store):
    save_jax_model(save(store, *model()))
    shape = "--input 8x24x32x32 --weight 24x24x1x1 --dtype bf16 --direction forward"

    document, _ = cli(f"report {shape} --from store --json")

    assert totals_of(document) == ("PyTorch", 1, 7777, 1)
    assert not document["results"][0]["for_jax"]


def test_a_reading_that_jax_never_tuned_is_pytorchs_own(cli, store):
    save(save_jax_model(store), decision(problem(24, direction="backward_input"), 30, 20))

    assert totals_of(cli("report --json")[0]) == ("PyTorch", 1, 30, 20)


def test_decisions_that_an_upgrade_stored_anew_are_still_those_of_jax(cli, store):
    save(save_jax_model(store), decision(problem(24), 7777, 1), convtune="9.0")

    document, err = cli("report --json")

    assert (totals_of(document), err) == (("XLA", 2, 600, 300), "")


def test_the_search_behind_a_reading_can_still_be_seen(cli, store):
    save_jax_model(store)

    assert "All were tuned for a JAX program" in cli("explain --environment trials")[0]
    assert "mine: wrong" in cli("explain --environment trials --name 8x24*")[0]


def test_two_calls_with_one_problem_stay_apart_in_a_comparison(cli, tmp_path):
    for name, seconds in (("old", 100), ("new", 50)):
        save_verdict(tmp_path / name, 24, 400, 100)
        save_verdict(tmp_path / name, 24, 400, seconds, call={"precision": ["HIGHEST"] * 2})

    document, _ = cli("explain --compare old new --json")

    assert [each["speedup"] for each in document["matched"]] == [1, 2]


def test_several_words_choose_among_the_environments_of_jax(cli, store):
    save_jax_model(save(store, *model(), cudnn=1), cudnn=1)
    save_verdict(store, 24, 90, 30, cudnn=2)

    assert main(["report", "--environment", "cudnn=1 jax", "-o", "page.html"]) == 0
    assert '<b id="before">600 µs' in (store.parent / "page.html").read_text("utf-8")


@pytest.mark.parametrize("value", [None, "x", -1, [], [10**400] * 4, {}])
def test_no_value_in_a_verdict_gives_a_traceback(cli, tmp_path, value):
    for name in ("lhs_shape", "strides", "padding", "dimensions", "dtype", "precision", "tf32"):
        save_verdict(save_jax_model(tmp_path / name), 8, 5, 4, call={name: value})

        document, err = cli(f"explain --from {name} --environment jax --json")

        assert len(document["results"]) == 3 - ("left out 1 that cannot be read" in err)


def test_the_store_of_a_real_program(cli, store):
    from jax_support import arrays, conv, on, won_by

    from convtune.jax import tuned

    with on("cpu"), won_by("convtune"):
        tuned(conv, effort="quick")(*arrays((2, 6, 5, 8), (1, 1, 8, 4)))
    (verdict,) = (json.loads(path.read_text()) for path in store.glob("verdicts/*/*/*"))

    document, err = cli("explain --json")

    (result,), won = document["results"], verdict["entries"][verdict["winner"]]
    assert (document["baseline"], err) == ("XLA", "")
    assert (result["before"], result["after"]) == (verdict["own_seconds"], won["seconds"])
    assert (result["name"], result["layout"]) == ("2x8x6x5 * 4x8x1x1", "channels_last")
    assert result["candidates"][0]["reading"] == won["problem"]
