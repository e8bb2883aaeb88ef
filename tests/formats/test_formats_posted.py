"""Logs, traces and dumps as people post them: with other lines around them, and cut short."""

import gzip
import json
import re
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from formats_support import assert_survives_damage, only, output_of, random_layers, read
from rewriter_support import one_thread  # noqa: F401
from torch.profiler import ProfilerActivity, profile

from convtune.core.errors import InvalidWorkload
from convtune.core.layouts import dense_strides
from convtune.core.problem import DIRECTIONS
from convtune.formats import profiler_trace, workloads

BENCHDNN = """$ numactl -C 0 ./benchdnn --conv -v1 --dir=BWD_D --batch=not_posted 2>&1 | tee log
run: --conv --dir=BWD_D --dt=f32 mb3ic10ih15oc14oh8kh3sh2ph1
0:FAILED (errors:3 total:6750) __REPRO: --conv --dir=BWD_D --dt=f32 mb3ic10ih15oc14oh8kh3sh2ph1
= Failed cases summary (--summary=no-failures to disable) =
0:FAILED (errors:3 total:6750) __REPRO: --conv --dir=BWD_D --dt=f32 mb3ic10ih15oc14oh8kh3sh2ph1
tests:1 passed:0 skipped:0 mistrusted:0 unimplemented:0 invalid_arguments:0 failed:1 listed:0
"""
PROBLEM = "mb5_ic12oc20_ih22oh11kh3sh2dh0ph1_iw18ow18kw5sw1dw0pw2"
MEMORY = "src:f32:a:blocked:abcd::f0 wei:f32:ap:blocked:Acdb16a::f0 bia:undef::undef::: dst:f32:ap:"
RUN = (
    f"onednn_verbose,v1,primitive,exec,cpu,convolution,jit:avx2,forward_training,{MEMORY}"
    f"blocked:aBcd16b::f0,attr-scratchpad:user,alg:convolution_direct,{PROBLEM},0.189941\n"
)
VERBOSE = f"""onednn_verbose,v1,info,oneDNN v3.12.0
onednn_verbose,v1,primitive,exec,cpu,reorder,jit:uni,undef,src:f32::blocked:abcd::f0,,,20x12,0.01
{RUN}"""


def dump_of(input, weight, output, stride, padding, dilation, groups, layout="channels_first"):
    def padded(values):
        return [*values, 0][:3]

    def tensor(name, shape):
        sizes, steps = ("".join(f"{n}, " for n in x) for x in (shape, dense_strides(shape, layout)))
        return (
            f"{name}: TensorDescriptor 0x1000\n    type = CUDNN_DATA_FLOAT\n"
            f"    nbDims = {len(shape)}\n    dimA = {sizes}\n    strideA = {steps}\n"
        )

    return (
        "ConvolutionParams \n    data_type = CUDNN_DATA_FLOAT\n"
        f"    padding = {padded(padding)}\n    stride = {padded(stride)}\n"
        f"    dilation = {padded(dilation)}\n    groups = {groups}\n"
        "    deterministic = false\n    allow_tf32 = true\n"
        f"{tensor('input', input)}{tensor('output', output)}"
        "weight: FilterDescriptor 0x3000\n    type = CUDNN_DATA_FLOAT\n"
        f"    tensor_format = CUDNN_TENSOR_{'NHWC' if layout == 'channels_last' else 'NCHW'}\n"
        f"    nbDims = {len(weight)}\n    dimA = {''.join(f'{n}, ' for n in weight)}\n"
    )


PARAMS = dump_of((6, 10, 30, 26), (14, 10, 3, 1), (6, 14, 15, 26), (2, 1), (1, 0), (1, 1), 1)
TRACEBACK = """Traceback (most recent call last):
    return F.conv2d(
        input, weight, bias, self.stride, self.padding, self.dilation, self.groups
RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR
import torch
net = torch.nn.Conv2d(1, 1, kernel_size=[3, 3], padding=[9, 9], stride=[9, 9], groups=9)
"""


def event(name, start, length, *values, thread=1):
    arguments = {
        "Concrete Inputs": ["", "", "", *values],
        "Input type": ["float", "float", ""],
        "Input Dims": [[3, 5, 21, 17], [7, 5, 3, 3], []],
    }
    times = {"tid": thread, "ts": start, "dur": length}
    return {"ph": "X", "cat": "cpu_op", "name": name, **times, "args": arguments}


def trace_of(*events):
    return json.dumps({"schemaVersion": 1, "traceEvents": events}, indent=1)


WINDOW = ("[2, 2]", "[1, 1]", "[1, 1]")
WRAPPER = event("aten::conv2d", 0, 100, *WINDOW, "1")
CALL = event("aten::convolution", 1, 99.001, *WINDOW, "False", "[0, 0]", "1")
INNER = event("aten::mkldnn_convolution", 2, 90, "[1, 1]", "[2, 2]", "[1, 1]", "1")
TRACE = trace_of(INNER, WRAPPER, CALL)
FLIPPED = """
%0 = stablehlo.reverse %w, dims = [0, 1] : tensor<5x5x1x6xf32>
%1 = stablehlo.convolution(%x, %0) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f],
  window = {} {feature_group_count = 2 : i64}
  : (tensor<1x6x6x2xf32>, tensor<5x5x1x6xf32>) -> tensor<1x2x2x6xf32>
"""
SAMPLES = {"benchdnn": BENCHDNN, "verbose": VERBOSE, "params": PARAMS, "trace": TRACE}
every_sample = pytest.mark.parametrize("text", SAMPLES.values(), ids=SAMPLES)
every_log = pytest.mark.parametrize("text", [BENCHDNN, VERBOSE, PARAMS], ids=[*SAMPLES][:3])


@pytest.mark.parametrize(
    ("text", "input", "weight", "stride", "padding", "direction"),
    [
        (BENCHDNN, (3, 10, 15, 15), (14, 10, 3, 3), (2, 2), (1, 1), "backward_input"),
        (VERBOSE, (5, 12, 22, 18), (20, 12, 3, 5), (2, 1), (1, 2), "forward"),
        (PARAMS, (6, 10, 30, 26), (14, 10, 3, 1), (2, 1), (1, 0), None),
        (TRACE, (3, 5, 21, 17), (7, 5, 3, 3), (2, 2), (1, 1), "forward"),
        (FLIPPED, (1, 2, 6, 6), (6, 1, 5, 5), (1, 1), (0, 0), "forward"),
    ],
    ids=[*SAMPLES, "flipped"],
)
def test_a_sample_gives_its_one_layer(text, input, weight, stride, padding, direction):
    layer = only(text)

    assert (layer.input, layer.weight, layer.stride) == (input, weight, stride)
    assert layer.padding == tuple((each, each) for each in padding)
    assert (layer.direction, layer.dtype, layer.count) == (direction, "float32", 1)


@every_sample
def test_a_sample_reads_the_same_from_windows_gzip_and_markdown(text):
    assert only(text.replace("\n", "\r\n").encode("utf-16")) == only(text)
    assert only(gzip.compress(text.encode())) == only(f"```text\n{text}\n```\n") == only(text)


@every_sample
def test_damage_never_gives_a_traceback(text):
    assert_survives_damage(text, 80)


def test_a_damaged_gzip_file_is_refused():
    packed = gzip.compress(TRACE.encode())

    for damaged in (packed[:-20], packed[:30] + bytes(9) + packed[39:], packed[:-1] + b"x"):
        with pytest.raises(InvalidWorkload, match="gzip file is damaged or cut short"):
            read(damaged)


@every_log
@pytest.mark.parametrize(
    "prefix", ["2024-05-01T12:00:03.1234567Z ", "[12:00:03] [rank0]: ", "#12 3.41 ", "> ", "7: "]
)
def test_a_log_is_found_among_other_lines(text, prefix):
    log = f"-- Build done\nInput type and weight type differ\n{TRACEBACK}```\n{text}```\nExit 1\n"

    assert only(log) == only(re.sub("(?m)^", prefix, log)) == only(text)


def test_a_second_format_in_a_log_is_reported():
    layers, (remark,) = read(VERBOSE + BENCHDNN)

    assert layers == [only(BENCHDNN)]
    assert remark.endswith("passed over: oneDNN's verbose lines")


@pytest.mark.parametrize(
    "data",
    [
        "Dear team,\nthe input has a name, and its weight is unknown.\n",
        TRACEBACK,
        "$ python train.py --batch=32\nepoch 1: loss 0.5\n",
        '{"model_type": "resnet", "depths": [3, 4, 6, 3]}',
        "city,population\nOslo,700000\n",
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
    ],
    ids=["prose", "traceback", "log", "json", "table", "image"],
)
def test_a_file_of_unknown_kind_gets_the_list_of_formats(data):
    with pytest.raises(InvalidWorkload, match=r"ONNX.*profiler.*benchdnn.*verbose") as raised:
        read(data)

    assert "header" not in str(raised.value)


def test_benchdnns_results_have_its_defaults_and_each_counts_once():
    layers, remarks = read('''Output template: perf,%engine%,%impl%,%name%,%prb%,%Gops%
        0:PASSED (3 ms) __REPRO: --mode=P --conv ic2oc2ih4kh1n"a*2"
        perf,cpu,jit:avx2,"""a*2""","--mode=P --conv ic2oc2ih4kh1n""a*2""",0.1,0.2
        perf,cpu,jit:avx2,b,--mode=P --conv ic2oc2ih4kh1n"b*3",0.1,0.2
        perf,gpu,ocl:ref,,--deconv --dir=BWD_W --cfg=f16 ic2oc2ih4kh1,0.1,0.2
        3:PASSED __REPRO: --matmul 2x3:3x4
        perf,cpu,jit:avx2,,FWD_B,f32,1,2,2,4,4
        4:PASSED __REPRO: --conv --dir=BWD_D
        I also tried bm9ic2oc2ih4kh1
    ''')

    assert [(x.count, x.transposed, x.direction, x.dtype, x.bias) for x in layers] == [
        (5, False, "forward", "float32", True),
        (1, True, "backward_filter", "float16", False),
    ]
    assert sorted(re.search(r"line (\d)", remark)[1] for remark in remarks) == [*"6789"]


def test_a_benchdnn_command_is_read_unless_its_results_follow():
    layers, remarks = read("""#!/bin/sh
        export OMP_NUM_THREADS=1; cd tests/benchdnn
        # ./benchdnn --conv mb9ic2oc2ih4kh1
        12:00 + taskset 1 ./benchdnn --conv --dir=BWD_D \\
            'mb1ic2oc2ih4kh1' > log 2>&1
        Segmentation fault
        ./benchdnn --conv mb3_ic2oc2_ih4kh1
        0:PASSED __REPRO: --conv mb3ic2ih4oc2oh4kh1ph0
        ./benchdnn --conv mb4ic2oc2ih4kh1 && ./benchdnn --conv mb5ic2oc2ih4kh1; echo done
    """)

    assert remarks == []
    assert [(x.input[0], x.direction) for x in layers] == [
        (1, "backward_input"),
        (3, "forward"),
        (4, None),
        (5, None),
    ]


def test_results_stand_only_for_the_descriptors_that_they_name():
    layers, _ = read("""./benchdnn --conv --dir=BWD_D --batch=not_posted mb1ic2oc2ih4kh1 \\
            mb2ic2oc2ih4kh1sh2
        0:PASSED __REPRO: --conv --dir=BWD_D mb1ic2ih4oc2oh4kh1ph0
        ./benchdnn --conv mb3ic2oc2ih4kh1
        Another failure:
        0:FAILED __REPRO: --conv mb4ic2ih5oc2oh5kh1ph0
    """)

    assert sorted((x.input[0], x.count, x.direction) for x in layers) == [
        (1, 1, "backward_input"),
        (2, 1, "backward_input"),
        (3, 1, None),
        (4, 1, "forward"),
    ]


def test_another_drivers_results_leave_a_commands_batch_file_alone(tmp_path):
    (batch := tmp_path / "shapes").write_text("mb3ic2oc2ih4kh1")
    log = f"benchdnn --conv --batch={batch}\nbenchdnn --matmul 2x3:3x4\n"

    layers, _ = read(f"{log}0:PASSED __REPRO: --matmul 2x3:3x4\n")

    assert [x.input for x in layers] == [(3, 2, 4, 4)]


def test_a_numbered_comment_is_not_a_logs_prefix():
    layers, _ = read("""#1 ./benchdnn --conv mb9ic2oc2ih4kh1
        mb1ic2oc2ih4kh1 #2 see benchdnn --conv --batch=other
        #12 [2/5] RUN ./benchdnn --conv mb2ic2oc2ih5kh1
        #13 0.345 + ./benchdnn --conv mb3ic2oc2ih6kh1
        worker #3 0:PASSED __REPRO: --conv mb4ic2oc2ih7kh1
    """)

    assert [x.input[0] for x in layers] == [1, 2, 3, 4]


def test_hlo_beside_a_verbose_log_is_reported():
    layers, (remark,) = read(f"{VERBOSE}HloModule jit_step\n")

    assert layers == [only(VERBOSE)]
    assert remark.endswith("passed over: HLO")


def run(layer, dtype=torch.float32):
    """Forward and backward, in PyTorch."""
    x, w = (torch.zeros(s, dtype=dtype, requires_grad=True) for s in (layer.input, layer.weight))
    options = {"stride": layer.stride, "dilation": layer.dilation, "groups": layer.groups}
    options["padding"] = [low for low, _ in layer.padding]
    if layer.transposed:
        options["output_padding"] = layer.output_padding
    channels = layer.weight[1] * layer.groups if layer.transposed else layer.weight[0]
    bias = torch.zeros(channels, dtype=dtype, requires_grad=True) if layer.bias else None
    convolve = getattr(F, f"conv{'_transpose' * layer.transposed}{len(layer.stride)}d")
    convolve(x, w, bias, **options).sum().backward()


def problems_of(layers):
    """With their counts, and in all three directions where that is open."""
    return Counter(
        replace(layer, direction=direction, layout=None).problem("cpu")
        for layer in layers
        for direction in ([layer.direction] if layer.direction else DIRECTIONS) * layer.count
    )


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_real_verbose_log_leads_back_to_the_layers(capfd):
    # PyTorch leaves one image, and a 1x1 filter, to its own kernels.
    drawn = random_layers(40, even=True, bias=(False, True))
    layers = [replace(x, input=(2, *x.input[1:])) for x in drawn if max(x.weight[2:][-2:]) > 1]
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON_CREATION):
        for layer in layers:
            run(layer)
    got, remarks = read(capfd.readouterr().out)

    def as_2d(x):  # As PyTorch hands a 1-D layer to oneDNN.
        first = {"stride": 1, "dilation": 1, "padding": (0, 0), "output_padding": 0}
        shapes = {n: (*getattr(x, n)[:2], 1, getattr(x, n)[2]) for n in ("input", "weight")}
        return replace(x, **shapes, **{n: (v, *getattr(x, n)) for n, v in first.items()})

    assert remarks == []
    assert problems_of(got) == problems_of(as_2d(x) if len(x.stride) == 1 else x for x in layers)


@pytest.mark.parametrize(
    ("start", "memory", "dtype", "layout"),
    [
        ("mkldnn_verbose,exec", "fsrc:nchw fwei:oihw fbia:x fdst:nchw", None, "channels_first"),
        ("mkldnn_verbose,create", "fsrc:nChw8c fwei:OIhw8i8o fbia:x fdst:nChw8c", None, None),
        ("dnnl_verbose,exec,cpu", "{}_f32::blocked:acdb:f0", "float32", "channels_last"),
        ("onednn_verbose,1693533.71,exec,gpu:0", "{}_f16:p:blocked:aBcd8b:f0", "float16", None),
        ("onednn_verbose,primitive,exec,cpu", "{}_bf16:a:blocked:acdb::f0", "bfloat16", None),
        (
            "onednn_verbose,v1,1.5,primitive,create:cache_hit,cpu",
            "{}:f32:a:any:any",
            "float32",
            None,
        ),
    ],
)
def test_verbose_lines_of_other_releases(start, memory, dtype, layout):
    if "{}" in memory:
        memory = " ".join(map(memory.format, ("src", "wei", "bia", "dst"))) + ","
    problem = "mb1_g2ic4oc6_iw9ow4kw3sw2dw0pw0"
    layer = only(
        f"{start},convolution,jit:avx2,backward_weights,{memory},alg:direct,{problem},9,47"
    )

    assert (layer.input, layer.weight, layer.groups) == ((1, 4, 9), (6, 2, 3), 2)
    assert (layer.dtype, layer.layout, layer.bias) == (dtype, layout, True)
    assert layer.direction == "backward_filter"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (RUN[: RUN.index("_iw")], "left out: the line is cut short"),
        (RUN[: RUN.index(",0.18")], "left out: the line is cut short"),
        (RUN.replace("src:f32", "src:u8"), "left out: .*uint8"),
        (RUN.replace("dst:f32", "dst:bf16"), "left out: .*one dtype"),
        (RUN.replace("user", "user attr-post-ops:eltwise_relu"), "without its post-ops"),
    ],
    ids=["square", "no time", "integers", "mixed", "post-ops"],
)
def test_what_a_verbose_line_cannot_give_is_reported(line, cause):
    layers, (remark,) = read(RUN.strip() + RUN + line)

    assert [layer.count for layer in layers] == [2 + ("post-ops" in line)]
    assert re.match(f"w.txt, line 2: .*{cause}", remark)


def test_convolution_params_round_trip():
    for x in random_layers(40, (2, 3), [False], True, layout=("channels_first", "channels_last")):
        window = (x.stride, [low for low, _ in x.padding], x.dilation, x.groups, x.layout)

        assert only(dump_of(x.input, x.weight, output_of(x), *window)) == replace(
            x, dtype="float32"
        )


def test_convolution_params_as_they_are_pasted():
    newer = PARAMS.replace("    data_type", "    memory_format = ChannelsLast\n    data_type")

    for text in (" ".join(PARAMS.split()), repr(PARAMS), (TRACEBACK + PARAMS) * 2):
        assert only(text) == only(PARAMS)
    assert only(newer).layout == "channels_last"
    assert only(PARAMS.replace("tf32 = true", "tf32 = false")).tf32 is False
    assert only(PARAMS.replace("CUDNN_DATA_FLOAT", "(unknown data-type 9)")).dtype == "bfloat16"


def profiled(path, work, **options):
    with profile(activities=[ProfilerActivity.CPU], **options) as profiler:
        work()
    profiler.export_chrome_trace(str(path))
    return path.read_bytes()


def test_a_real_trace_leads_back_to_the_layers(tmp_path):
    layers = list(random_layers(30, even=True, bias=(False, True), count=(1, 3)))

    def work():
        for layer in layers:
            for _ in range(layer.count):
                run(layer)

    got, remarks = read(profiled(tmp_path / "trace.json.gz", work, record_shapes=True))

    assert remarks == []
    assert problems_of(got) == problems_of(layers)


def test_a_real_trace_shows_what_ran(tmp_path):
    x, w = torch.zeros(2, 4, 6, 6), torch.zeros(4, 4, 3, 3)

    def work():
        with torch.autocast("cpu", torch.bfloat16):
            F.conv2d(x[0], w, padding="same")
        last = x.contiguous(memory_format=torch.channels_last)
        F.conv2d(last, w.clone().requires_grad_(), stride=[2]).sum().backward()
        torch.conv_tbc(x[0], torch.zeros(1, 6, 2), torch.zeros(2))
        with pytest.raises(RuntimeError):
            F.conv2d(x, w[:, :3])

    layers, remarks = read(profiled(tmp_path / "trace.json", work, record_shapes=True))

    assert [(x.input[0], x.padding[0], x.dtype, x.layout, x.direction) for x in layers] == [
        (1, (1, 1), "bfloat16", "channels_first", "forward"),
        (2, (0, 0), "float32", "channels_last", "forward"),
        (2, (0, 0), "float32", "channels_last", "backward_filter"),
    ]
    assert [remark.split(": ")[:2] for remark in remarks] == [
        ["w.txt, aten::conv_tbc", "left out"],
        ["w.txt, aten::convolution", "left out"],
    ]
    with pytest.raises(InvalidWorkload, match=r"has no shapes; .*record_shapes=True"):
        read(profiled(tmp_path / "bare.json", work))


def test_a_trace_has_the_layout_that_pytorch_chose(tmp_path):
    def last(*shape):
        return torch.zeros(shape).to(memory_format=torch.channels_last)

    x = torch.zeros(2, 4, 6, 6)
    calls = [
        (last(2, 8, 6, 6)[:, :4], torch.zeros(2, 4, 1, 1), 1),
        (last(2, 4, 8, 8)[:, :, 1:-1, 1:-1], torch.zeros(3, 4, 3, 3), 1),
        (x, last(4, 1, 3, 3), 4),
        (x, last(5, 4, 1, 1), 1),
        (x, torch.zeros(6, 4, 1, 1), 1),
    ]
    results = []

    def work():
        results.extend(F.conv2d(input, w, groups=groups) for input, w, groups in calls)

    layers, _ = read(profiled(tmp_path / "trace.json", work, record_shapes=True))

    assert [y.is_contiguous() for y in results] == [False] * 4 + [True]
    assert [layer.layout for layer in layers] == ["channels_last"] * 4 + ["channels_first"]


def test_the_gradients_of_a_grey_image_have_the_layout_of_the_outputs(tmp_path):
    def work():
        w = torch.zeros(4, 1, 3, 3).to(memory_format=torch.channels_last).requires_grad_()
        F.conv2d(torch.zeros(2, 1, 6, 6), w).backward(torch.zeros(2, 4, 4, 4))

    layers, _ = read(profiled(tmp_path / "trace.json", work, record_shapes=True))

    assert [layer.layout for layer in layers] == ["channels_last", "channels_first"]


def test_events_nest_only_within_a_thread_and_any_level_can_stand_alone():
    kernel = CALL | {"cat": "kernel", "tid": 7}
    later, beside = CALL | {"ts": 100.001}, CALL | {"tid": 2}

    assert only(trace_of(WRAPPER, CALL, INNER, kernel, later, beside)).count == 3
    assert only(trace_of(WRAPPER)) == only(trace_of(INNER)) == only(json.dumps([CALL]))


def test_what_runs_inside_convtunes_operators_is_not_the_programs():
    own = event("convtune::convolve", 0, 100, thread=2)
    layers, (remark,) = read(trace_of(CALL, own, CALL | {"tid": 2}))

    assert layers == [only(TRACE)]
    assert "convtune run --record" in remark


def test_a_trace_may_be_larger_than_other_text(monkeypatch):
    monkeypatch.setattr(workloads, "_MOST_BYTES", 100)

    assert only(TRACE)
    with pytest.raises(InvalidWorkload, match="at most"):
        read(gzip.compress(VERBOSE.encode()))


def test_the_operators_arguments_are_in_the_order_of_their_schemas():
    other_names = {"self": "input", "X": "input", "W": "weight", "B": "bias"}
    for name, listed in (profiler_trace.ARGUMENTS | profiler_trace.WRAPPERS).items():
        space, _, short = name.partition("::")
        if space == "aten" or torch.backends.mkldnn.is_available():
            packet = getattr(getattr(torch.ops, space), short)
            overload = "default" if "default" in packet.overloads() else packet.overloads()[0]
            names = [each.name for each in getattr(packet, overload)._schema.arguments]

            assert " ".join(other_names.get(each, each) for each in names).startswith(listed), name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PARAMS[: PARAMS.index("weight:")], "line 1: the dump has no descriptor of its weight"),
        (PARAMS.removesuffix("1, \n"), "line 1: dimA is incomplete"),
        (PARAMS.replace("    groups = 1\n", ""), "line 1: the dump lacks its line 'groups"),
        ("\n" + PARAMS.replace("[2, 1, 0]", "[1, 1, 0]"), "line 2: the output's shape must follow"),
        (PARAMS + PARAMS[PARAMS.index("input:") :], "several dumps are mixed"),
        (RUN.replace("forward_training", "sideways"), "line 1: prop_kind must be one of"),
        (RUN.replace("wei:", "w:"), "line 1: the memory descriptors need wei"),
        (VERBOSE.replace(RUN, ""), "there is no convolution"),
        (TRACE[:-40], r"line \d+: this trace is not valid JSON, and may be cut short"),
        (TRACE.replace("Concrete Inputs", "Other"), "no strides and padding; .* 2.1 or later"),
        (trace_of(CALL | {"ts": float("inf")}), "damaged .*ts and dur must be finite"),
        (trace_of(CALL | {"cat": "kernel"}), "no convolution operator .*ProfilerActivity.CPU"),
    ],
    ids=lambda text: text[:20],
)
def test_a_fault_is_refused_with_its_place(text, message):
    with pytest.raises(InvalidWorkload, match=f"^w.txt.*{message}"):
        read(text)


@pytest.mark.parametrize(
    ("size", "taps", "stride", "padding", "groups"),
    [(6, 5, 1, 0, 2), (10, 9, 1, 0, 1), (6, 5, 2, 0, 1), (2, 7, 1, 3, 2), (4, 7, 3, 3, 1)],
)
def test_a_reversed_filter_stays_the_filter_on_a_tiny_image(size, taps, stride, padding, groups):
    jax = pytest.importorskip("jax")
    shapes = ((3, 2, size, size), (6, 2 // groups, taps, taps))

    def plain(x, w):
        window = ((stride,) * 2, [(padding, padding)] * 2)
        return jax.lax.conv_general_dilated(x, w, *window, feature_group_count=groups).sum()

    def layers_of(function):
        lowered = jax.jit(function).lower(*(jax.ShapeDtypeStruct(s, "float32") for s in shapes))
        return [read(lowered.as_text(dialect))[0][-1] for dialect in ("hlo", "stablehlo")]

    for flipped in layers_of(lambda x, w: plain(x, jax.lax.rev(w, (2, 3)))):
        assert (flipped.input[0], flipped.weight[2:]) == (3, (taps, taps))
    for gradient in layers_of(jax.grad(plain)):
        assert (gradient.input, gradient.weight, gradient.direction) == (*shapes, "backward_input")
