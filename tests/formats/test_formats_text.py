"""benchdnn, MIOpenDriver, HLO and StableHLO, and a shape given by flags."""

import json
import re
from dataclasses import replace

import pytest
from formats_support import (
    assert_survives_damage,
    assert_tunes,
    only,
    output_of,
    random_layers,
    read,
)
from rewriter_support import one_thread  # noqa: F401

from convtune.cli import main
from convtune.core.errors import ConvtuneWarning, InvalidWorkload
from convtune.core.problem import DIRECTIONS
from convtune.formats import benchdnn
from convtune.formats.workloads import parse_workload, read_workload
from convtune.log.schema import message

LAYOUTS = ("channels_first", "channels_last")

BENCHDNN = """# A batch file
--reset --conv --dir=FWD_B --dt=f32 --stag=axb
g2mb1_ic4ih6oc4oh3kh3sh2ph1n"first*2"
--deconv --dir=BWD_D mb1ic2iw4oc3kw2sw2
"""
MIOPEN = """MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv -n 1 -c 2 -H 5 -W 4 \\
  -k 2 -y 2 -x 3 -p 0 -q 1 -u 2 -v 1 -l 1 -j 1 -m conv -g 1 -F 1 -t 1
./bin/MIOpenDriver conv -n 1 -c 2 -H 3 -W 3 -k 4 -u 2 -v 2 -Y 1 -m trans -F 4 > log 2>&1
"""
HLO = """HloModule m, entry_computation_layout={(f32[1,3,3,4]{3,2,1,0})->f32[1,6,6,2]{3,2,1,0}}

ENTRY %main (dy: f32[1,3,3,4]) -> f32[1,6,6,2] {
  %dy = f32[1,3,3,4]{3,2,1,0} parameter(0)
  %w = f32[3,3,2,4]{3,2,1,0} parameter(1)
  %r = f32[3,3,2,4]{3,2,1,0} reverse(%w), dimensions={0,1}
  %dx = f32[1,6,6,2]{3,2,1,0} convolution(%dy, %r), window={size=3x3 pad=1_2x1_2 lhs_dilate=2x2},
    dim_labels=b01f_01oi->b01f, metadata={op_name="jit(f)/convolution(}" source_line=3}
  ROOT %call = (f32[1,6,6,2]{3,2,1,0}, u8[0]{0}) custom-call(%dy, %w),
    window={size=3x3 stride=2x2 pad=1_1x1_1}, dim_labels=b01f_01io->b01f,
    custom_call_target="__cudnn$convBackwardInput", backend_config={"a":{"b":"}"}}
}
"""
STABLEHLO = """func.func public @main(%arg0: tensor<1x8x2xf32>, %arg1: tensor<3x2x4xf32>) {
  %0 = stablehlo.convolution(%arg0, %arg1) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f],
    window = {stride = [2], pad = [[0, 1]], lhs_dilate = [1], rhs_dilate = [1], reverse = [false]}
    {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
    : (tensor<1x8x2xf32>, tensor<3x2x4xf32>) -> tensor<1x4x4xf32>
}
"""
every_sample = pytest.mark.parametrize(
    "text", [BENCHDNN, MIOPEN, HLO, STABLEHLO], ids=["benchdnn", "miopen", "hlo", "stablehlo"]
)


@every_sample
def test_a_sample_is_tuned_and_checked(text, tmp_path, capsys):
    (tmp_path / "w").write_text(text)

    assert len(assert_tunes(capsys, tmp_path / "w")) == len(read(text)[0])


@every_sample
def test_damaged_text_never_gives_a_traceback(text):
    assert_survives_damage(text)


@every_sample
def test_text_from_windows_reads_the_same(text):
    assert read(text.replace("\n", "\r\n").encode("utf-16")) == read(text)


@every_sample
def test_a_terminals_colours_are_passed_over(text):
    assert read(re.sub(r"\S+", "\x1b[1;32m\\g<0>\x1b[0m", text)) == read(text)


def test_benchdnn_round_trip():
    names = {"forward": "FWD_D", "backward_input": "BWD_D", "backward_filter": "BWD_W"}
    for layer in random_layers(150, direction=DIRECTIONS, layout=LAYOUTS, count=(1, 3)):
        out = output_of(layer)
        word = f"g{layer.groups}mb{layer.input[0]}ic{layer.input[1]}oc{out[1]}" + "".join(
            f"_i{a}{layer.input[2 + i]}o{a}{out[2 + i]}k{a}{layer.weight[2 + i]}"
            f"s{a}{layer.stride[i]}p{a}{layer.padding[i][0]}d{a}{layer.dilation[i] - 1}"
            for i, a in enumerate("dhw"[-len(layer.stride) :])
        )
        got = only(
            f"--{'de' * layer.transposed}conv --dir={names[layer.direction]} "
            f'--stag={"axb" if layer.layout == "channels_last" else "abx"} {word}n"a*{layer.count}"'
        )

        assert (got.problem("cpu"), got.count) == (layer.problem("cpu"), layer.count)


@pytest.mark.parametrize(
    ("text", "input", "padding", "output"),
    [
        ("ic3oc4ih8kh3", (2, 3, 8, 8), ((0, 0),) * 2, (2, 4, 6, 6)),
        ("ic3oc4id5od5kd3", (2, 3, 5, 5, 5), ((1, 1),) * 3, (2, 4, 5, 5, 5)),
        ("--mb=7 mb1ic3oc4iw8ow8kw4", (7, 3, 8), ((1, 2),), (7, 4, 8)),
        ("ic3oc4iw8ow4kw1sw2", (2, 3, 8), ((0, 0),), (2, 4, 4)),  # -1 / 2 is 0 in C.
        ("ic3oc4iw9ow4kw1", (2, 3, 4), ((0, 0),), (2, 4, 4)),  # Negative padding crops.
        ("--deconv ic3oc4iw4ow8kw3sw2pw1", (2, 3, 4), ((1, 1),), (2, 4, 8)),
        ("0:PASSED (3 ms) __REPRO: --conv ic3oc4\\\niw8kw3", (2, 3, 8), ((0, 0),), (2, 4, 6)),
    ],
)
def test_benchdnn_deduces_what_is_not_given(text, input, padding, output):
    layer = only(text)

    assert (layer.input, layer.padding, output_of(layer)) == (input, padding, output)


def test_a_batch_file_includes_others_under_its_options(tmp_path):
    (tmp_path / "shapes").write_text('ic2oc2ih4kh1n"a"\nic2oc2ih5kh1n"b"')
    (tmp_path / "set").write_text(
        "--dir=FWD_B,BWD_W --cfg=bf16bf16bf16 --match=.*ih4.* --batch=shapes\n"
        "--reset --dt=u8:s8:u8,f16 --batch=shapes"
    )
    with pytest.warns(ConvtuneWarning, match=r"shapes, line 1: left out: .*uint8 \(also line 2\)"):
        layers = read_workload(tmp_path / "set")

    assert [(x.name, x.dtype, x.direction, x.bias) for x in layers] == [
        ("a", "bfloat16", "forward", True),
        ("a", "bfloat16", "backward_filter", False),
        ("a", "float16", None, None),
        ("b", "float16", None, None),
    ]
    (tmp_path / "shapes").write_text("--batch=set")
    with pytest.raises(InvalidWorkload, match="shapes, line 1: --batch=set includes itself"):
        read_workload(tmp_path / "set")


def test_lists_beyond_the_limit_are_refused_before_any_layer_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(benchdnn, "read_descriptor", None)
    (tmp_path / "shapes").write_text("ic2oc2ih4kh1\n" * 10)
    (tmp_path / "twice").write_text("--batch=shapes --batch=shapes")
    sizes = ",".join(map(str, range(1, 1001)))
    (tmp_path / "set").write_text(f"--mb={sizes} --dir=FWD_B,BWD_DW --dt=f32,f16 --batch=twice")

    with pytest.raises(InvalidWorkload) as raised:
        read_workload(tmp_path / "set")
    assert (
        "shapes, line 7: a batch can give at most 100,000 layers, but gives 102,000 up to this "
        "descriptor, which has 6,000 (1,000 of --mb x 3 of --dir x 2 of --dt)"
    ) in str(raised.value)


def test_the_limit_counts_only_what_is_read(monkeypatch):
    monkeypatch.setattr(benchdnn, "_MOST_LAYERS", 2)
    text = "--mb=1,2,2 --match=ih4 ic2oc2ih4kh1 ic2oc2ih5kh1 --pool ic2ih4kh1"

    assert [layer.input[0] for layer in read(text)[0]] == [1, 2]


def test_files_that_include_each_other_many_times_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(benchdnn, "_MOST_INCLUSIONS", 100)
    for level in range(20):
        (tmp_path / f"{level}").write_text(f"--batch={level + 1} " * 9)
    (tmp_path / "20").touch()

    with pytest.raises(InvalidWorkload, match=r"at most 100 files in all, .* is number 101"):
        read_workload(tmp_path / "0")


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "set").write_text("--batch=~/shapes")
    (tmp_path / "shapes").write_text("mb7ic2oc2ih4kh1")

    assert [layer.input[0] for layer in read_workload("~/set")] == [7]


@pytest.mark.parametrize(
    ("text", "remark"),
    [
        ("--strides=2 ic2oc2ih4kh1", "'--strides' is not known"),
        ("--dtype=f16 ic2oc2ih4kh1", "'--dtype' is not known"),
        ("--stag=nhcw ic2oc2ih4kh1", "--stag=nhcw is neither abx nor axb"),
        (HLO.replace("metadata=", "strides={1,1}, metadata="), "'strides' is not known"),
        (STABLEHLO.replace("rhs_dilate", "gaps"), "'gaps' is not known"),
    ],
    ids=lambda text: text[:20],
)
def test_an_unknown_option_is_named(text, remark):
    (told,) = read(text)[1]

    assert remark in told


def test_options_that_do_not_change_the_layer_pass_in_silence():
    options = "-v2 --mode=P --engine=gpu --alg=wino --wtag=any --stag=any --bia_dt=f32"
    attributes = 'mhlo.frontend_attributes = {stide = "a = 1"}, batch_group_count'

    assert only(f"{options} ic2oc2ih4kh1").bias
    assert only(STABLEHLO.replace("batch_group_count", attributes)) == only(STABLEHLO)


def test_miopen_round_trip():
    dtypes = {"float32": "", "float16": "fp16", "bfloat16": "bfp16"}
    fields = {"direction": DIRECTIONS, "layout": LAYOUTS, "dtype": [*dtypes], "bias": (False, True)}
    for layer in random_layers(150, (2, 3), even=True, **fields):
        rank, is_last = len(layer.stride), layer.layout == "channels_last"
        layout = ("NDHWC" if is_last else "NCDHW").replace("D", "D" * (rank - 2))
        lows = [low for low, _ in layer.padding]
        values = (layer.input[2:], layer.weight[2:], layer.stride, lows, layer.dilation)
        letters = ("!HW", "@yx", "#uv", "$pq", "^lj", "%YX")
        line = (
            f"MIOpenDriver conv{dtypes[layer.dtype]} -n {layer.input[0]} -c {layer.input[1]} "
            f"-k {output_of(layer)[1]} -g {layer.groups} --spatial_dim {rank} -b {layer.bias:d} "
            f"-m {'trans' if layer.transposed else 'conv'} -I {layout} -f {layout} -O {layout} "
            f"-F {1 << DIRECTIONS.index(layer.direction)}"
        ) + "".join(
            f" -{letter} {value}"
            for flags, sizes in zip(letters, (*values, layer.output_padding), strict=True)
            for letter, value in zip(flags[-rank:], sizes, strict=True)
        )

        assert only(line) == layer


def test_miopen_defaults_and_long_flags():
    plain = only("MIOpenDriver conv -t 1")
    same = only('"MIOpenDriver convfp16 --in_h 8 --fil_h 4 --pad_mode same --conv_stride_d 0"')

    assert (plain.input, plain.weight, plain.direction) == ((100, 3, 32, 32), (32, 3, 3, 3), None)
    assert (same.input[2:], same.padding, same.dtype) == ((8, 32), ((1, 1), (1, 1)), "float16")


def test_a_miopen_log_counts_runs_but_not_searches():
    line = "MIOpen(HIP): Command [LogCmd{}Convolution] ./bin/MIOpenDriver conv -n {} -F 1\n"
    calls = [("Find", 1), ("", 1), ("", 1), ("Find", 2)]
    layers, _ = read("Other output\n" + "".join(line.format(*call) for call in calls))

    assert [(layer.input[0], layer.count) for layer in layers] == [(1, 2), (2, 1)]


def test_a_gradient_and_its_cudnn_call_are_one_layer():
    layer = only(HLO)

    assert (layer.name, layer.count, layer.direction) == ("dx", 2, "backward_input")
    assert (layer.input, layer.weight, layer.stride) == ((1, 2, 6, 6), (4, 2, 3, 3), (2, 2))


def cudnn_call(layer):
    def array(shape):
        order = list(reversed(range(len(shape))))
        order = sorted(order, key=lambda axis: axis != 1) if layer.layout == LAYOUTS[1] else order
        return f"f16[{','.join(map(str, shape))}]{{{','.join(map(str, order))}}}"

    x, w, y = map(array, (layer.input, layer.weight, output_of(layer)))
    target, a, b, out = {
        "forward": ("Forward", x, w, y),
        "backward_input": ("BackwardInput", y, w, x),
        "backward_filter": ("BackwardFilter", x, y, w),
    }[layer.direction]
    pads = [f"{low}_{high}" for low, high in layer.padding]
    fields = {"size": layer.weight[2:], "stride": layer.stride, "pad": pads}
    fields["rhs_dilate"] = layer.dilation
    window = " ".join(f"{key}={'x'.join(map(str, value))}" for key, value in fields.items())
    axes = "012"[: len(pads)]
    return (
        f"({out}, u8[0]{{0}}) custom-call({a}, {b}), window={{{window}}}, "
        f"dim_labels=bf{axes}_oi{axes}->bf{axes}, feature_group_count={layer.groups}, "
        f'custom_call_target="__cudnn$conv{target}", backend_config="{{\\"scale\\":1}}"'
    )


def test_cudnn_call_round_trip_in_logs_and_dumps():
    fields = {"direction": DIRECTIONS, "layout": LAYOUTS, "dtype": ["float16"]}
    for layer in random_layers(60, transposed=[False], **fields):
        call = cudnn_call(layer)
        log = f"12:01 W picker.cc:729] Trying (eng0{{k2=1}} for conv {call} is taking a while..."
        dump = f"results {{\n  hlo: {json.dumps(call)}\n}}\n"
        table = message("xla.AutotuneResults")(version=3, results=[{"hlo": call, "result": {}}])
        damaged = b"\x08\x04\x00\x12\xd5\x03" + call.encode() + b"\x1a\x00"
        for data in (log, dump * 2, table.SerializeToString(), damaged):
            got = only(data)

            assert (got.problem("cpu"), got.count) == (layer.problem("cpu"), 1)


def test_what_jax_prints_leads_back_to_the_layer():
    jax = pytest.importorskip("jax")

    for layer in random_layers(12, transposed=[False]):
        window = (layer.stride, layer.padding, None, layer.dilation, None, layer.groups)

        def loss(x, w, window=window):
            return jax.lax.conv_general_dilated(x, w, *window).sum()

        shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in (layer.input, layer.weight)]
        lowered = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*shapes)
        generic = lowered.compiler_ir().operation.get_asm(print_generic_op_form=True)
        texts = (
            lowered.as_text("hlo"),
            lowered.as_text(),
            lowered.as_text(debug_info=True),
            generic,
        )
        hlo, first, *others = ({x.problem("cpu") for x in read(text)[0]} for text in texts)

        assert others == [first] * 2
        assert hlo == first or max(layer.weight[2:]) == 1  # HLO drops a 1x1 filter's reverse.
        assert len(first) == 3
        assert layer.problem("cpu") in hlo & first
    assert read(lowered.compile().as_text())[0]


def test_a_transposed_layer_on_a_small_image_keeps_its_batch_and_filter():
    text = (
        "d = f32[64,8,8,256] convolution(f32[64,4,4,512] x, f32[4,4,512,256] w), "
        "window={size=4x4 pad=2_2x2_2 lhs_dilate=2x2}, dim_labels=b01f_01io->b01f"
    )

    (layer,) = parse_workload(text.encode(), "m.txt")

    assert (layer.input, layer.weight) == ((64, 256, 8, 8), (512, 256, 4, 4))
    assert layer.direction == "backward_input"


def test_the_gradients_of_a_strided_grouped_layer_are_its_own_directions():
    jax = pytest.importorskip("jax")

    def loss(x, w):
        return jax.lax.conv_general_dilated(x, w, (2, 2), "SAME", feature_group_count=2).sum()

    shapes = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((2, 4, 8, 8), (6, 2, 3, 3))]
    layers, _ = read(jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*shapes).as_text())

    assert {(x.input, x.weight, x.dtype) for x in layers} == {
        (*(s.shape for s in shapes), "bfloat16")
    }
    assert {layer.direction for layer in layers} == set(DIRECTIONS)


FOUR_AXES = (
    "c = f32[2,2,3,3,3,3] convolution(f32[2,2,4,4,4,4] x, f32[2,2,2,2,2,2] w), "
    "window={size=2x2x2x2}, dim_labels=bf0123_oi0123->bf0123"
)


@pytest.mark.parametrize(
    ("good", "other", "cause"),
    [
        (BENCHDNN, "--dt=s8:s8:f32 ic2oc2ih4kh1", "got int8"),
        (BENCHDNN, "--dt=bf16:bf16:f32 ic2oc2ih4kh1", "one dtype"),
        (BENCHDNN, "mb0ic2oc2ih4kh1", "mb0"),
        (BENCHDNN, "--pool ic2ih4kh1", "--pool is not a convolution"),
        (MIOPEN, "MIOpenDriver convint8 -n 1", "got int8"),
        (MIOPEN, "MIOpenDriver convfp16 -I NCHWc", "got NCHWC"),
        (MIOPEN, "MIOpenDriver CBAInferfp16 -n 1", "got CBAInfer"),
        (HLO, FOUR_AXES, "3 axes at most, got 4"),
        (HLO, FOUR_AXES.replace("f32", "s8"), "got int8"),
        (HLO, FOUR_AXES.replace("[2,", "[<=2,"), "dynamic"),
        (STABLEHLO, " ".join(STABLEHLO.split("\n")[1:5]).replace("<1x", "<?x"), "dynamic"),
    ],
    ids=lambda text: text[:20],
)
def test_what_cannot_be_held_is_reported_with_its_line(good, other, cause):
    layers, (remark,) = read(good + other)

    assert layers == read(good)[0]
    assert re.match(rf"w.txt, line {good.count(chr(10)) + 1}: left out: .*{cause}", remark)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nic2oc2ih8iw8kh3", "line 2: iw, kw and sw must be above 0, got 8, 0 and 1"),
        ("ic2oc2ih8kh3zz1", "line 1: .* has 'zz1'"),
        ("g3ic4oc6ih8kh3", "line 1: the groups must divide the channels: 3 groups, 4"),
        ("--dir=UP ic2oc2ih8kh3", "line 1: --dir must be one of"),
        ("--dri=BWD_D ic2oc2ih8kh3", "line 1: '--dri' is not known, but looks like --dir"),
        ("--decnov ic2oc2ih8kh3", "line 1: '--decnov' .* looks like --deconv"),
        ("--dir ic2oc2ih8kh3", "line 1: --dir needs its value after an ="),
        ("--bia-dt=undfe ic2oc2ih8kh3", "line 1: --bia-dt must be undef or a type"),
        (HLO.replace("metadata=", "feature_groups_count=2, metadata="), "like feature_group_count"),
        (HLO.replace("metadata=", "pad=1_1x1_1, metadata="), "pad must stand inside window"),
        (STABLEHLO.replace("stride", "strides"), "line 2: 'strides' .* looks like stride"),
        (STABLEHLO.replace("pad", "pads"), "line 2: 'pads' .* looks like pad"),
        (STABLEHLO.replace("rhs_dilate = [1]", "rhs_dilate = 1"), "rhs_dilate must be followed"),
        (STABLEHLO.replace("rhs_dilate", "window_strides"), "stride and window_strides state"),
        ("--batch=absent", "line 1: --batch=absent is not beside"),
        ("MIOpenDriver conv -n", "line 1: flags come as pairs"),
        ("\nMIOpenDriver conv --pad_hh 1", "line 2: .* no flag '--pad_hh'"),
        ("MIOpenDriver conv -F 7", "line 1: --forw must be one of"),
        ("MIOpenDriver convint8 -n 1", "no convolution that convtune can tune; w.txt, line 1"),
        ("HloModule empty\n", "there is no convolution$"),
        (HLO.replace("pad=1_2x1_2", "pad=1_1x1_1"), "line 7: the result's shape must follow"),
        (HLO.replace("stride=2x2", "stride=1x1"), "line 9: the output's shape must follow"),
        (STABLEHLO.replace("[2]", "[1]"), "line 2: the result's shape must follow"),
    ],
    ids=lambda text: text[:20],
)
def test_a_fault_is_refused_with_its_line(text, message):
    with pytest.raises(InvalidWorkload, match=f"^w.txt.*{message}"):
        read(text)


def test_a_csv_file_may_quote_other_formats():
    text = b"name,input,weight,note\nmb1ic2ih4,1x2x4,2x2x1,MIOpenDriver conv -n 1\n"

    assert [layer.input for layer in parse_workload(text, "w")] == [(1, 2, 4)]


def test_a_line_can_be_the_argument_itself():
    assert read_workload("mb1ic2oc3ih4kh1")[0].weight == (3, 2, 1, 1)
    assert read_workload("./bin/MIOpenDriver conv -n 7 " + "-t 1 " * 99)[0].input[0] == 7


def test_batch_replaces_a_lists_own_and_an_idle_flag_is_reported():
    layers, remarks = read(MIOPEN, batch=9, image_size=(64,))

    assert layers == [replace(x, input=(9, *x.input[1:])) for x in read(MIOPEN)[0]]
    assert remarks == ["w.txt: --image-size is not used, as the image's size is fixed"]


def test_a_shape_given_by_flags(capsys):
    flags = "--input 1x4x5 --weight 4x1x3 --stride 2 --padding 0:1 --groups 2 --transposed"
    assert main(["shapes", *flags.split(), "--output-padding", "1", "--json"]) == 0
    (layer,) = json.loads(capsys.readouterr().out)

    assert (layer["padding"], layer["output_padding"], layer["groups"]) == ([[0, 1]], [1], 2)
    assert len(assert_tunes(capsys, *flags.split(), "--direction", "forward")) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("shapes small --stride 2", "needs --input and --weight too"),
        ("shapes --input 1x2x3 --weight 2x5x1", "channels"),
        ("shapes --input 1x2x3 --weight 2x2x1 --batch 2", "need a WORKLOAD"),
        ("shapes small --dim 3", "such as height=224"),
        ("shapes small --image-size 0", "from 1 to"),
    ],
)
def test_bad_flags_exit_with_2_and_one_line(capsys, arguments, message):
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_bad_csv_row_is_reported_even_if_a_cell_quotes_another_format():
    line = "MIOpenDriver conv -n 1 -c 2 -H 8 -W 8 -k 2 -y 3 -x 3"
    text = f"name,input,weight\n{line},1x2x8x8,2x2x3x3\nbad,1x2x8x8,2x5x3x3\n"

    with pytest.raises(InvalidWorkload, match="3"):
        parse_workload(text.encode(), "mixed.csv")
