"""From made-up measurements, so that no outcome depends on a clock."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import DeviceType

from convtune.comparison.findings import conclude
from convtune.comparison.profile import Geometry, Profile, Work, kind_of
from convtune.comparison.side import Side
from convtune.comparison.survey import Layer
from convtune.integrations.torch import operators

STEM = Geometry.of((8, 3, 64, 64), (16, 3, 3, 3), [2], [1], False)
CONVOLUTION = Work("aten::convolution", "convolution", readings=(STEM,))
NORM = Work("aten::batch_norm", "norm")


def side(samples, seconds=None, winners=("cudnn",), trains=False, **more):
    profile = Profile(1.0, True, trains, seconds or {CONVOLUTION: 0.5}, {STEM: 1})
    layers = {STEM: Layer(torch.bfloat16, True, None, ["stem"])}
    return Side(list(samples), profile, layers, set(winners), is_cudnn_benchmarking=True, **more)


@pytest.mark.parametrize(
    ("before", "after", "winners", "speedup"),
    [
        ([2.0, 2.1, 1.9], [1.0, 1.1, 0.9], ["cudnn"], 2),
        ([1.0, 1.1, 0.9], [2.0, 2.1, 1.9], ["cudnn"], 0.5),
        ([2.0, 2.1, 1.0], [1.0, 1.1, 0.9], ["cudnn"], 1),  # The spreads overlap.
        ([1.2, 1.3, 1.4], [1.0, 1.1, 1.19], ["cudnn"], 1),  # Three rounds often part by chance.
        ([1.01, 1.01, 1.01], [1.0, 1.0, 1.0], ["cudnn"], 1),
        ([2.0] * 8 + [0.5], [1.0] * 8 + [9.0], ["cudnn"], 2),  # One outlier hides nothing.
        ([2.0, 2.1, 1.9], [1.0, 1.1, 0.9], ["pytorch"], 1),  # The same kernels ran.
        ([1.0, 1.1, 0.9], [2.0, 2.1, 1.9], ["pytorch"], 0.5),  # Hooks can cost time even so.
        ([2.0, 2.1, 1.9], [1.0, 1.1, 0.9], [], 1),
        ([1.0, 1.1, 0.9], [2.0, 2.1, 1.9], [], 1),
    ],
)
def test_only_a_difference_beyond_the_noise_is_claimed(before, after, winners, speedup):
    found = conclude(side(before), side(after, winners=winners, tuned=3, tuning_seconds=9.5), "")

    assert found.speedup == speedup
    assert found.repaid_after == (10 if speedup > 1 else None)
    assert str(found).startswith("No gain") == (speedup <= 1)


def test_no_gain_is_claimed_over_a_baseline_that_runs_convtunes_operators():
    own = {Work("convtune::fused_conv", "convolution"): 0.5}

    found = conclude(side([2.0] * 3, own), side([1.0] * 3, own), "")

    assert found.speedup == 1
    assert "neither side is free of convtune" in str(found) and "no need" not in str(found)


def test_what_was_not_measured_is_not_advised_against():
    def advice(before, after):
        return conclude(before, after, "").advice[0]

    steady, unseen = side([1.0] * 3), side([1.0] * 3, {NORM: 0.1})

    assert "noise may be hiding a gain" in advice(side([0.9, 1.3, 2.0]), steady)
    assert "Compare in mode 'tune'" in advice(steady, side([1.0] * 3, winners=()))
    assert "the profiler saw no convolution" in advice(unseen, unseen)


def event(name, parent=None, kernels=(), shapes=(), values=(), span=None, is_label=False):
    start, end = span or (0, 0)
    return SimpleNamespace(
        name=name,
        device_type=DeviceType.CUDA if span else DeviceType.CPU,
        cpu_parent=parent,
        is_user_annotation=is_label,
        kernels=[SimpleNamespace(name=name, duration=time) for name, time in kernels],
        input_shapes=shapes,
        concrete_inputs=values,
        time_range=SimpleNamespace(start=start, end=end, elapsed_us=lambda: end - start),
    )


def test_a_gpus_kernels_count_once_under_their_operators_and_the_rest_is_waiting():
    wrapper = event("aten::conv2d")
    window = [None, None, None, [2], [1], [1], False]
    layer = event("aten::convolution", wrapper, (), [STEM.input, STEM.weight], window)
    events = [
        wrapper,
        event("aten::to", wrapper, [("cast", 100)]),
        layer,
        event("aten::add_", layer, [("bias", 50)]),
        event("aten::cudnn_convolution", layer, [("xmma", 250)]),
        event("Command Buffer Full", layer, [("bn", 300)]),
        event("aten::cudnn_batch_norm", event("aten::batch_norm"), [("bn", 300)]),
        event("Optimizer.step", kernels=[("Optimizer.step", 700)], is_label=True),
        event("Optimizer.step", span=(0, 700)),
        event("cast", span=(0, 100)),
        event("xmma", span=(100, 350)),
        event("bias", span=(350, 400)),
        event("bn", span=(300, 600)),  # It starts early, and waits for 100 us.
        event("convtune_pointwise_3", span=(600, 700)),
    ]

    profile = Profile.of(events, steps=2, wall_seconds=5.0).fitted_to(500e-6)

    # The bias kernel is hidden behind the norm's early start, so the two share 250 us.
    assert profile.shares == pytest.approx(
        {
            "convolution": 0.25,
            "norm": 0.25,
            "pointwise": 0.1,
            "copies": 0.1,
            "products": 0,
            "host": 0.3,
        }
    )
    assert profile.forward_calls == {STEM: 0.5}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("triton_poi_fused_convolution_relu_3", "pointwise"),
        ("triton_red_fused_convolution_native_group_norm_1", "norm"),
        ("triton_tem_fused_convolution_0", "convolution"),
        ("triton_tem_fused_addmm_0", "products"),
        ("sm90_xmma_fprop_implicit_gemm_bf16<copy, pad>", "convolution"),
        ("void cudnn::engines_precompiled::nchwToNhwcKernel<half>", "copies"),
        ("void at::native::elementwise_kernel<at::native::direct_copy_kernel_cuda>", "copies"),
        ("convtune_warpgroup_gemm", "convolution"),
        ("convtune::statistics", "norm"),
        ("aten::native_layer_norm_backward", "norm"),
        ("aten::linalg_vector_norm", "pointwise"),
        ("aten::upsample_bilinear2d", "copies"),
        ("aten::scaled_dot_product_attention", "products"),
        ("aten::linear", "products"),
        ("aten::cat", "copies"),
        ("aten::silu", "pointwise"),
    ],
)
def test_a_name_tells_the_kind(name, kind):
    assert kind_of(name) == kind


def test_only_convtunes_layers_count_as_convolutions():
    for operator, call in operators.CALL_CLASSES.items():
        assert (kind_of(operator.name()) == "convolution") == hasattr(call, "info"), operator


def test_convtunes_own_kernels_did_not_stay_unfused():
    own = {
        Work(name, kind_of(name), True): 0.2
        for name in ("convtune::channelwise", "convtune_statistics")
    }

    assert conclude(side([1.0] * 3), side([1.0] * 3, own, trains=True), "").unfused == []


def test_advice_follows_from_where_the_time_is():
    def advice(seconds, layer=None, trains=False):
        before = side([1.0] * 3, seconds, trains=trains)
        before.layers[STEM] = layer or before.layers[STEM]
        return " ".join(conclude(before, side([1.0] * 3, seconds, trains=trains), "").advice)

    assert advice({CONVOLUTION: 0.95}) == "This step, as it is, has no need of convtune."
    assert "only 5% of the step" in advice({CONVOLUTION: 0.05})
    assert "waits for the host during 50%" in advice({CONVOLUTION: 0.5})
    assert "convtune.optimize" in advice({CONVOLUTION: 0.5, NORM: 0.5})
    training = advice({CONVOLUTION: 0.5, NORM: 0.5}, trains=True)
    assert 'backend="convtune"' in training and "optimize" not in training
    plain = advice({CONVOLUTION: 0.95}, Layer(torch.float32, False, None))
    assert "torch.channels_last)" in plain and "autocast" in plain

    def suggests_layout(norm, seconds):
        seconds = {CONVOLUTION: 0.5, Work(f"aten::{norm}_norm", "norm"): seconds}
        return "channels_last" in advice(seconds, Layer(torch.float16, False, None))

    assert suggests_layout("batch", 0.4) and suggests_layout("group", 0.1)
    assert not suggests_layout("instance", 0.2) and not suggests_layout("group", 0.2)


@pytest.mark.parametrize(
    ("layer", "rest", "trains", "why"),
    [
        (CONVOLUTION, NORM, False, "eager code"),
        (CONVOLUTION._replace(is_compiled=True), NORM, True, "outside the compiled graph"),
        (
            CONVOLUTION._replace(is_compiled=True),
            Work("triton_red_norm", "norm", True),
            True,
            "only for inference",
        ),
        (
            Work("convtune::fused_conv_inference", "convolution", True),
            Work("triton_red_norm", "norm", True),
            False,
            "all of its statistics",
        ),
    ],
)
def test_unfused_work_has_the_reason_of_its_way_in(layer, rest, trains, why):
    after = side([1.0] * 3, {layer: 0.5, rest: 0.25}, trains=trains)

    (found,) = conclude(side([1.0] * 3), after, "").unfused

    assert found.seconds == 0.25 and why in found.why


def test_text_json_and_page_say_the_same():
    before = side([2.0, 2.5, 1.5], {CONVOLUTION: 1.5, NORM: 0.25})
    before.layers[STEM].names = ["<b>\x1b", "other"]
    after = side([1.0] * 3, {CONVOLUTION: 0.5, NORM: 0.25}, tuned=2, tuning_seconds=30)

    found = conclude(before, after, "A step is a step.")

    data, page = json.loads(json.dumps(found.to_dict())), found.to_html()
    assert (data["speedup"], data["convolution_share"], data["repaid_after"]) == (2, 0.75, 30)
    assert data["before"] == {"median": 2, "spread": [1.5, 2.5], "rounds": [2, 2.5, 1.5]}
    assert data["layers"] == [
        {
            "names": ["<b>\x1b", "other"],
            "shape": "8x3x64x64 * 16x3x3x3, stride 2",
            "count": 1,
            "before": 1.5,
            "after": 0.5,
        }
    ]
    for words in ("2.00x as fast", "30 steps repay", "1.50 s to 2.50 s", "75%", "\\x1b and 1 more"):
        assert words in str(found) and words in page
    assert "<b>" not in page and "\x1b" not in page + str(found)
