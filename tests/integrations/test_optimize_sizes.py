"""One export serves other sizes and numbers, and only those for which it is right."""

import json
import math
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convtune
from convtune import CannotOptimize
from convtune.integrations.torch.freezing import layout as timing
from convtune.integrations.torch.freezing import variants
from convtune.runtime import autotuner
from convtune.store import eviction

LAST, FIRST = "channels_last", "channels_first"
SEEN = {}

pytestmark = [
    pytest.mark.usefixtures("exact_float32"),
    pytest.mark.filterwarnings("error:.*far from the original"),
]


@pytest.fixture(autouse=True)
def untuned(store, monkeypatch):
    monkeypatch.setenv("CONVTUNE_MODE", "cached")


@pytest.fixture
def tuned(untuned, monkeypatch):
    monkeypatch.setenv("CONVTUNE_MODE", "tune")
    monkeypatch.setenv("CONVTUNE_EFFORT", "quick")


class Net(nn.Module):
    """Runs function(the convolution's result, *other arguments)."""

    def __init__(self, function=lambda y: y):
        super().__init__()
        self.function, self.conv = function, nn.Conv2d(4, 4, 3)
        self.eval()

    def forward(self, x, *args, **kwargs):
        return self.function(self.conv(x).relu(), *args, **kwargs)


def image(batch=2, height=8, width=10):
    return torch.randn(batch, 4, height, width)


def assert_same(fast, model, *args, **kwargs):
    with torch.no_grad():
        got, wanted = fast(*args, **kwargs), model(*args, **kwargs)
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4, check_stride=True)


def exports_after(model, *calls):
    """The first call is the example. Each must give the original's result."""
    fast = convtune.optimize(model, calls[0], layout=LAST)
    for call in calls:
        assert_same(fast, model, *call)
    assert "fused_conv_inference" in fast.code
    return len(fast._variants.exports)


SIZES = [(2, 8, 8), (3, 6, 12), (5, 10, 6)]
# The function, further sizes, and the number of exports that all these take.
BY_SIZE = {
    "equal sizes are not tied": (lambda y: F.group_norm(y, 2).flatten(2).mT, [], 1),
    "sizes as results": (lambda y: (y / y.shape[2], y.shape[0], y.shape[3] / 2), [], 1),
    "isinstance": (lambda y: y if isinstance(y.shape[2], int) else -y, [], 1),
    "odd": (lambda y: -y if y.shape[2] % 2 else y, [(2, 7, 8), (2, 9, 6)], 2),
    "one image": (lambda y: -y if y.shape[0] == 1 else y, [(1, 8, 8), (1, 6, 6)], 2),
    "squeeze": (lambda y: y.squeeze(), [(2, 3, 8)], 2),
    "a range": (lambda y: -y if y.shape[3] > 20 else y, [(2, 8, 30)], 2),
    "a slice": (lambda y: y[..., :12].softmax(-1), [(2, 8, 30)], 2),
    "type": (lambda y: y if type(y.shape[2]) is int else -y, [], 3),
    "text": (lambda y: y * len(str(y.shape[2])), [], 3),
    "text that agrees at first": (lambda y: y * {"4": 7}.get(f"{y.shape[2]}", 1), [], 3),
    "hashed": (lambda y: y * {6: 2}.get(y.shape[2], 1), [], 3),
    "strides": (lambda y: y * y.stride(2), [], 1),
}


@pytest.mark.parametrize("name", BY_SIZE)
def test_an_export_serves_the_sizes_for_which_it_holds(name):
    function, more, exports = BY_SIZE[name]

    assert exports_after(Net(function), *((image(*size),) for size in SIZES + more)) == exports


def test_broadcasting_strides_and_bad_sizes_are_noticed():
    model = Net(lambda y, other: y + other)
    other = image(3, 6, 8)
    last = image(3).contiguous(memory_format=torch.channels_last)
    fast = convtune.optimize(model, (image(), other[:2]), layout=LAST)

    assert_same(fast, model, image(3), other)
    assert len(fast._variants.exports) == 1
    assert_same(fast, model, image(3), other[:1])
    assert_same(fast, model, last, other)
    for bad in (image(4), image(3)[:, 1:].contiguous(), image(3, 2, 2)):
        with pytest.raises(CannotOptimize, match="itself fails"):
            fast(bad, other)


def timestep(y, t):
    dtype = torch.float32 if isinstance(t, float) else torch.int64
    return y + torch.tensor([t], dtype=dtype)


def by_kind(y, k):
    match k:
        case int():
            return y * k
    return y


BY_NUMBER = {
    "type that agrees at first": (lambda y, k: y * k if type(k) is int else y, [1, 2], 2),
    "match that agrees at first": (by_kind, [1, 2], 2),
    "hasattr that agrees at first": (lambda y, k: y * k if hasattr(k, "real") else y, [1, 2], 1),
    "floats": (lambda y, k: y * (1 - k) + k, [1.0, 7.5, 0.0, -3.0], 1),
    "ints": (lambda y, k: y * k + k // 2, [5, 7, 1, 0], 1),
    "an int from 1": (lambda y, k: y * (k if k > 0 else 9), [1, 2, 0], 2),
    "a float timestep": (timestep, [5.0, 2.5], 1),
    "an int timestep": (timestep, [5, 999], 1),
    "kinds": (lambda y, k: (y > 0) * k, [1, True, 1.0, 2, 2.0], 3),
    "a branch on a float": (lambda y, k: y * k if k > 1 else y, [2.0, 0.5], 2),
    "math": (lambda y, k: y * math.exp(k), [2.0, 0.5], 2),
    "not finite": (lambda y, k: (y + 1).clamp(max=k) * (1 if k == k else 2), [2.0, math.inf], 2),
}


@pytest.mark.parametrize("name", BY_NUMBER)
def test_an_export_serves_the_numbers_for_which_it_holds(name, capfd):
    function, numbers, exports = BY_NUMBER[name]

    assert exports_after(Net(function), *((image(), k) for k in numbers)) == exports
    assert capfd.readouterr() == ("", "")


def test_padding_that_follows_the_size_is_still_fused():
    class Same(Net):
        def forward(self, x):
            return self.conv(F.pad(x, (0, 1 + x.shape[3] % 2, 0, 1)))

    assert exports_after(Same(), *((image(width=width),) for width in (10, 12, 7, 9))) == 2
    assert "pad" not in convtune.optimize(Same(), image(), layout=LAST).code


def test_a_large_model_gets_symbolic_sizes_with_its_second_size(monkeypatch):
    monkeypatch.setattr(variants, "_MOST_MODULES_AT_ONCE", 1)

    assert exports_after(Net(), *((image(*size),) for size in SIZES)) == 2


def test_standard_error_is_never_swapped(capsys):
    """Other threads write to it, and a logging handler keeps the stream that it was made with."""

    def function(y):
        print("ran" if type(y) is torch.Tensor else "traced", file=sys.stderr)
        return y

    convtune.optimize(Net(function), image(), layout=LAST)

    assert "traced" in capsys.readouterr().err


def test_no_symbol_is_left_in_the_programs_state():
    exports_after(Net(lambda y: SEEN.update(height=y.shape[2]) or y), (image(),))

    assert type(SEEN["height"]) is int


def test_a_new_size_borrows_its_neighbours_winner(tuned):
    model = Net()
    fast, before = convtune.optimize(model, image(), layout=LAST), convtune.stats()

    assert_same(fast, model, image(height=9))

    assert convtune.stats().problems_tuned == before.problems_tuned
    assert convtune.stats().problems_borrowed == before.problems_borrowed + 1


def test_all_layers_start_compiling_before_one_is_tuned(monkeypatch):
    monkeypatch.setenv("CONVTUNE_MODE", "tune")
    events, tune = [], autotuner.Autotuner.tune
    monkeypatch.setattr(autotuner, "COMPILING_DEVICES", ("cpu",))
    monkeypatch.setattr(autotuner.precompile, "for_search", lambda *_: events.append("compile"))
    monkeypatch.setattr(
        autotuner.Autotuner, "tune", lambda *a, **k: events.append("tune") or tune(*a, **k)
    )
    model = nn.Sequential(nn.Conv2d(4, 8, 1), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)).eval()

    convtune.optimize(model, image(), layout=LAST)

    assert events == ["compile"] * 2 + ["tune"] * 2


def test_the_layout_is_stored(tuned, store, monkeypatch):
    contests, model = [], Net()
    monkeypatch.setattr(timing, "_faster_layout", lambda *_: contests.append(1) or FIRST)

    def layout(**settings):
        with convtune.enabled(**settings):
            return convtune.optimize(model, image()).layout

    assert [layout(mode=mode) for mode in ("cached", "tune", "tune")] == [LAST, FIRST, FIRST]
    assert [layout(mode=mode) for mode in ("strict", "off")] == [FIRST, LAST]
    with torch.backends.cudnn.flags(deterministic=True):
        assert layout() == LAST
    assert len(contests) == 1

    (path,) = store.glob("layouts/*/*/*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"layout": "NHWC"}))
    with pytest.warns(convtune.ConvtuneWarning, match="ignoring the stored layout"):
        assert layout() == FIRST
    eviction.clear(store, rules_too=False, dry_run=False)
    assert len(contests) == 2 and not path.exists()


def test_it_compiles_as_one_graph_and_still_follows_its_weights():
    model, graphs = Net(lambda y, gain: {"y": y * gain}), []
    fast = convtune.optimize(model, {"x": image(), "gain": 2.0}, layout=LAST)

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(fast, backend=backend, fullgraph=True)
    for batch, gain in ((2, 2.0), (2, 2.0), (3, 0.5)):
        assert_same(compiled, model, x=image(batch), gain=gain)
    assert len(graphs) == 2 and all("fused_conv_inference" in code for code in graphs)

    compiled = torch.compile(fast, backend=backend)
    assert_same(compiled, model, x=image(), gain=2.0)
    for each in (fast, model):
        each.conv.weight.data.mul_(2)
    assert_same(compiled, model, x=image(), gain=2.0)


def test_fake_tensors_are_refused():
    model, x = Net(), image()

    with torch._subclasses.FakeTensorMode(), pytest.raises(CannotOptimize, match="fake tensors"):
        convtune.optimize(model, x)


def test_a_codec_that_computes_its_padding_from_buffers():
    transformers = pytest.importorskip("transformers")
    config = transformers.EncodecConfig(
        num_filters=4, hidden_size=8, upsampling_ratios=[2], num_lstm_layers=1, codebook_size=4
    )
    encoder = transformers.EncodecModel(config).eval().encoder
    del encoder.layers[4:]  # Its LSTM is slow to export.

    exports_after(encoder, (torch.randn(1, 1, 16),), (torch.randn(1, 1, 13),))


def test_an_image_decoder_in_its_autoencoder():
    diffusers = pytest.importorskip("diffusers")
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2).eval()
    latents = [image(1), image(1, 6, 7)]
    wanted = [vae.decode(each).sample for each in latents]

    vae.decoder = convtune.optimize(vae.decoder, latents[0], layout=LAST)

    got = [vae.decode(each).sample for each in latents]
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
    assert len(vae.decoder._variants.exports) == 1


def test_a_u_net_in_its_pipeline(monkeypatch):
    diffusers = pytest.importorskip("diffusers")
    monkeypatch.setattr(variants, "_MOST_MODULES_AT_ONCE", 1)  # As for a real one.
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [8], "layers_per_block": 1, "norm_num_groups": 2}
    unet = diffusers.UNet2DModel(8, mid_block_type=None, **blocks, **sizes).eval()
    pipe = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())

    def images():
        return pipe(generator=torch.manual_seed(0), num_inference_steps=2, output_type="np").images

    wanted = images()
    pipe.unet = convtune.optimize(unet, (torch.randn(1, 3, 8, 8), torch.tensor(5)), layout=LAST)

    torch.testing.assert_close(images(), wanted, rtol=1e-3, atol=1e-3)
