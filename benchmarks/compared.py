"""Whether convtune.compare agrees with models.py, and claims no gain without convolutions.

    python benchmarks/models.py --models resnet50 --sides default enable --output models.jsonl
    python benchmarks/compared.py models.jsonl

It gives compare the step of each "enable" side in the file that has a "default" side in the same
layout. The last step is that of a network of linear layers. Choose models that keep the GPU busy,
and run both scripts on one machine: the time of a host varies by more than the 5% that is allowed.
"""

import json
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

import torch
from harness.output import Output, parser_for, positive
from harness.runner import Runner
from harness.sides import Side
from harness.steps import Training
from networks import Network

import convtune

_MOST_DIFFERENCE = 0.05


def against_models(side: Side, wanted: dict[str, float], given: Namespace, store: Path) -> dict:
    """`wanted` has the seconds from models.py, and `given` its options."""
    runner = Runner(side, given, store, is_alone=True)
    runner.build()
    first_result = runner.step().float().mean().item()  # The loss, if it trains.
    found = convtune.compare(runner.step, rounds=given.rounds).to_dict()
    got = {name: found[name]["median"] for name in wanted}
    row = {"speedup": found["speedup"], "wanted": wanted, "first_result": first_result}
    return got | row | {"difference": largest_difference(got, wanted)}


def largest_difference(got: dict[str, float], wanted: dict[str, float]) -> float:
    """Of the two times, and of their ratio."""
    before, after = (got[name] / wanted[name] for name in ("before", "after"))
    return max(abs(each - 1) for each in (before, after, before / after))


def without_convolutions(given: Namespace) -> float:
    width = 8 if given.small else 4096
    blocks = [(torch.nn.Linear(width, width), torch.nn.GELU()) for _ in range(8)]
    model = torch.nn.Sequential(*sum(blocks, ())).to(given.device)
    inputs = [torch.randn(2 * width, width, device=given.device)]
    with torch.enable_grad():
        step = Training(model, inputs, Network("", [], [], {}), autocast=True)
        return convtune.compare(step, rounds=given.rounds).speedup


def main(options: Namespace) -> int:
    records = [json.loads(line) for line in options.file.read_text().splitlines()]
    sides = (each for each in records if each["kind"] == "side")
    seconds = {Side(each["model"], each["side"], each["layout"]): each["seconds"] for each in sides}
    pairs = {side._replace(side="default"): side for side in seconds if side.side == "enable"}
    if not (pairs := {stock: ours for stock, ours in pairs.items() if stock in seconds}):
        sys.exit(f"{options.file} needs the sides default and enable of a model, in one layout")
    given = Namespace(**records[0] | {"rounds": options.rounds, "cuda_graphs": False})
    output = Output(options)
    with tempfile.TemporaryDirectory() as empty:
        for stock, ours in pairs.items():
            wanted = {"before": seconds[stock], "after": seconds[ours]}
            row = against_models(stock, wanted, given, Path(given.cache_dir or empty))
            text = f"{stock.model} {stock.layout}: within {row['difference']:.1%} of models.py"
            output.emit("model", text, model=stock.model, layout=stock.layout, **row)
            if row["difference"] > _MOST_DIFFERENCE:
                print(f"MISSES the target of {_MOST_DIFFERENCE:.0%}")
        speedup = without_convolutions(given)
    output.emit("linear", f"without convolutions: {speedup:.2f}x", speedup=speedup)
    if speedup > 1:
        output.fail("compare claims a gain for a network without convolutions")
    return int(output.failures > 0)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("file", type=Path, help="the --output of one run of models.py")
    parser.add_argument("--rounds", type=positive, help="default: that of compare")
    sys.exit(main(parser.parse_args()))
