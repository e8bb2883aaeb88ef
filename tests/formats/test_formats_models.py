"""ONNX and torch.export files, models by name, and recorded programs."""

import io
import sys
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from formats_support import (
    assert_survives_damage,
    assert_tunes,
    only,
    output_of,
    random_layers,
    read,
)
from rewriter_support import one_thread  # noqa: F401
from support import run_python
from torch import nn

from convtune.cli import main
from convtune.core.errors import InvalidWorkload, Unsupported
from convtune.core.problem import DIRECTIONS
from convtune.formats.exported import evaluate
from convtune.formats.request import Request
from convtune.formats.workloads import read_workload


@pytest.fixture
def onnx():
    return pytest.importorskip("onnx")


def model_of(onnx, nodes, input, weight, element=1, functions=(), **constants):
    helper = onnx.helper
    arrays = {"w": np.zeros(weight, np.float32), **constants}
    graph = helper.make_graph(
        nodes,
        "g",
        [helper.make_tensor_value_info("x", element, input)],
        [helper.make_tensor_value_info("y", element, None)],
        [onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()],
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("mine", 1)]
    return helper.make_model(graph, opset_imports=opsets, functions=functions)


def one_node(onnx, kind, input=(1, 2, 6, 6), weight=(2, 2, 3, 3), **attributes):
    node = onnx.helper.make_node(kind, ["x", "w"], ["y"], **attributes)
    return model_of(onnx, [node], input, weight).SerializeToString()


def test_an_unknown_onnx_attribute_is_refused_or_named(onnx):
    with pytest.raises(InvalidWorkload, match="'pad' is not known, but looks like pads"):
        read(one_node(onnx, "Conv", pad=[1] * 4))
    (remark,) = read(one_node(onnx, "Conv", output_padding=[1, 1]))[1]

    assert "'output_padding' is not known" in remark


def test_onnx_round_trip(onnx):
    for layer in random_layers(60):
        extra = {"output_padding": layer.output_padding} if layer.transposed else {}
        data = one_node(
            onnx,
            "ConvTranspose" if layer.transposed else "Conv",
            layer.input,
            layer.weight,
            strides=layer.stride,
            dilations=layer.dilation,
            group=layer.groups,
            pads=[pair[side] for side in (0, 1) for pair in layer.padding],
            **extra,
        )

        assert only(data).problem("cpu") == layer.problem("cpu")


@pytest.mark.parametrize(
    ("kind", "attributes", "padding", "size"),
    [
        ("Conv", {"auto_pad": "SAME_UPPER"}, (0, 1), 3),
        ("Conv", {"auto_pad": "SAME_LOWER"}, (1, 1), 3),
        ("Conv", {"auto_pad": "VALID"}, (0, 0), 2),
        ("ConvTranspose", {"auto_pad": "SAME_UPPER"}, (0, 1), 12),
        ("ConvTranspose", {"auto_pad": "SAME_LOWER"}, (1, 1), 12),
        ("ConvTranspose", {"output_shape": [14]}, (0, 0), 14),
    ],
)
def test_onnx_automatic_padding(onnx, kind, attributes, padding, size):
    layer = only(one_node(onnx, kind, (1, 2, 6), (2, 2, 3), strides=[2], **attributes))

    assert (layer.padding, output_of(layer)) == ((padding,), (1, 2, size))


def test_onnx_dynamic_sizes(onnx):
    data = one_node(onnx, "Conv", ("n", 2, "height", None))

    assert only(data, batch=4, image_size=(8, 9)).input == (4, 2, 8, 9)
    assert only(data, batch=4, image_size=(8,), dims={"x.3": 5}).input == (4, 2, 8, 5)
    assert only(one_node(onnx, "Conv"), batch=4).input == (4, 2, 6, 6)
    with pytest.raises(InvalidWorkload, match=r"node y: .* give --dim height=N --dim x.3=N"):
        read(data, batch=4)


def test_onnx_subgraphs_functions_and_computed_sizes(onnx):
    helper, node = onnx.helper, onnx.helper.make_node
    inner = [node("Conv", ["a", "b"], ["c"], name="in_function")]
    function = helper.make_function(
        "mine", "Block", ["a", "b"], ["c"], inner, [helper.make_opsetid("", 18)]
    )

    def branch(name, **attributes):
        conv = node("Conv", ["padded", "w"], [name], **attributes)
        return helper.make_graph([conv], name, [], [helper.make_tensor_value_info(name, 1, None)])

    nodes = [
        node("Block", ["x", "w"], ["h"], domain="mine"),
        node("Shape", ["h"], ["shape"]),
        node("Div", ["shape", "by"], ["ends"]),
        node("Concat", ["starts", "ends"], ["pads"], axis=0),
        node("Pad", ["h", "pads"], ["padded"]),
        node("If", ["go"], ["y"], then_branch=branch("a"), else_branch=branch("b", strides=[2])),
        node("ConvInteger", ["q", "q"], ["z"]),
    ]
    constants = {"by": [9, 9, 2], "starts": [0, 0, 0], "go": True, "q": np.ones((1, 1, 1), "u1")}
    model = model_of(onnx, nodes, (1, 2, "t"), (2, 2, 3), functions=[function], **constants)
    layers, remarks = read(model.SerializeToString(), dims={"t": 10})

    assert sorted((x.input[2], *x.stride) for x in layers) == [(10, 1), (12, 1), (12, 2)]
    assert remarks == [
        "w.txt, node z: left out: only Conv and ConvTranspose are read, got ConvInteger"
    ]


def parsed(onnx, body, inputs="float[n, 2, 9] x"):
    """A model with the filter w, and a few constants."""
    text = f"""<ir_version: 8, opset_import: ["" : 18, "com.microsoft" : 1, "mine" : 1]>
        model ({inputs}) => (float[?, ?, ?] y) <
            float[2, 2, 1] w = {{0, 0, 0, 0}}, int64 zero = {{0}}, int64 one = {{1}},
            int64 two = {{2}}, int64[1] first = {{0}}, int64[1] last = {{2}},
            int64[2] lead = {{1, 2}}
        > {{ {body} }}"""
    return onnx.parser.parse_model(text).SerializeToString()


# As a speech model does: durations give the number of frames, which sizes two tensors.
SPEECH = """
    durations = Conv(x, w)
    sums = ReduceSum <keepdims = 0> (durations, lead)
    lengths = Cast <to = 7> (sums)
    frames = ReduceMax <keepdims = 0> (lengths)
    steps = Range(zero, frames, one)
    spread = Gather <axis = 2> (x, steps)
    up = ConvTranspose <strides = [2], output_padding = [1]> (spread, w)
    twice = Mul(frames, two)
    listed = Unsqueeze(twice, first)
    shape = Concat <axis = 0> (lead, listed)
    noise = ConstantOfShape(shape)
    mixed = Add(up, noise)
    y = Conv(mixed, w)
"""


@pytest.mark.parametrize("batch", [1, 3])
def test_an_onnx_size_that_depends_on_the_data_has_a_name_and_a_default(onnx, batch):
    assumed, (remark,) = read(parsed(onnx, SPEECH), batch=batch)
    given, remarks = read(parsed(onnx, SPEECH), batch=batch, dims={"frames": 7, "frame": 1})

    assert [x.input for x in assumed] == [(batch, 2, size) for size in (9, 100, 200)]
    assert remark.endswith("depends on the data is taken to be 100; set it with --dim frames=N")
    assert [x.input[2] for x in given] == [9, 7, 14]
    assert remarks == ["w.txt: --dim frame is not used; the dynamic sizes are: n, frames"]


def test_onnx_sizes_from_a_count_and_from_an_input(onnx):
    body = """
        unused = NonZero(x)
        found = NonZero(scores)
        chosen = Squeeze(found, first)
        boxes = Gather(x, chosen)
        features = Conv(boxes, w)
        steps = Range(zero, length, one)
        spread = Gather <axis = 2> (features, steps)
        y = Conv(spread, w)
    """
    data = parsed(onnx, body, "float[n, 2, 9] x, float[n] scores, int64 length")
    layers, (remark,) = read(data, batch=8, dims={"found": 5})

    assert [x.input for x in layers] == [(5, 2, 9), (5, 2, 100)]
    assert remark.endswith("set it with --dim length=N")


@pytest.mark.parametrize(
    ("body", "size"),
    [
        # PyTorch's export of a pad joins an empty list to the amounts.
        (
            "none = ConstantOfShape <value = int64[1] {0}> (first) "
            "pads = Concat <axis = 0> (first, first, last, none, first, first, last) "
            "h = Pad(x, pads)",
            13,
        ),
        ("found = NonZero(lead) steps = Squeeze(found, first) h = Gather <axis = 2> (x, steps)", 2),
        ("beyond = Gather(lead, two) h = Relu(x)", 9),
        ('h = com.microsoft.FusedConv <activation = "Relu", strides = [2]> (x, w)', 5),
        (
            "flat = Flatten(x) parts = STFT <onesided = 1> (flat, one, , two) "
            "both = ReduceSum <keepdims = 0> (parts, last) h = Transpose <perm = [0, 2, 1]> (both)",
            17,
        ),
    ],
    ids=["empty list", "arange", "bad index", "fused", "stft"],
)
def test_an_onnx_size_that_the_graph_settles_is_never_assumed(onnx, body, size):
    layers, remarks = read(parsed(onnx, f"{body} y = Conv(h, w)"), batch=1)

    assert layers[-1].input == (1, 2, size)
    assert not any("left out" in remark or "--dim" in remark for remark in remarks)


def test_an_onnx_size_behind_an_unknown_operator_is_not_assumed(onnx):
    body = """
        seen = Conv(x, w)
        hidden = mine.Secret(x)
        shape = Shape(hidden)
        size = Gather(shape, two)
        steps = Range(zero, size, one)
        h = Gather <axis = 2> (x, steps)
        y = Conv(h, w)
    """
    layers, (remark,) = read(parsed(onnx, body), batch=1)

    assert [layer.name for layer in layers] == ["seen"]
    assert "node y: left out: its sizes cannot be inferred" in remark


def test_onnx_is_tuned_without_its_external_weights(onnx, tmp_path, capsys):
    model = onnx.load_model_from_string(one_node(onnx, "Conv"))
    where = {"location": "weights", "size_threshold": 0}
    onnx.save_model(model, tmp_path / "m.onnx", save_as_external_data=True, **where)
    (tmp_path / "weights").unlink()

    assert len(assert_tunes(capsys, tmp_path / "m.onnx", "--direction", "forward")) == 1


def test_damaged_onnx_never_gives_a_traceback(onnx):
    assert_survives_damage(one_node(onnx, "ConvTranspose", pads=[1] * 4, strides=[2, 2]), 200)


def test_a_missing_package_names_its_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "convtune.formats.onnx_model", raising=False)
    for package in ("onnx", "timm", "torchvision"):
        monkeypatch.setitem(sys.modules, package, None)

    with pytest.raises(InvalidWorkload, match=r"pip install '\.\[onnx\]'"):
        read(b"\x08\x08\x12\x00")
    with pytest.raises(InvalidWorkload, match=r"pip install '\.\[timm\]'"):
        read_workload("timm:resnet18")
    with pytest.raises(InvalidWorkload, match="pip install torchvision"):
        read_workload("torchvision:resnet18")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, stride=2, padding=1)
        self.twice = nn.Conv2d(4, 4, 3, padding="same", groups=2, bias=False)
        self.up = nn.ConvTranspose2d(4, 2, 3, stride=2, output_padding=1)

    def forward(self, x):
        return self.up(self.twice(self.twice(self.stem(x))))


def assert_is_net(layers, batch, size):
    half = (size + 1) // 2
    assert [(x.name, x.input, x.count, x.bias) for x in layers] == [
        ("stem", (batch, 3, size, size), 1, True),
        ("twice", (batch, 4, half, half), 2, False),
        ("up", (batch, 4, half, half), 1, True),
    ]
    assert output_of(layers[-1]) == Net()(torch.zeros(batch, 3, size, size)).shape


@pytest.fixture(scope="module")
def exported():
    dynamic = [dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)]
    program = torch.export.export(Net(), (torch.zeros(2, 3, 8, 8),), dynamic_shapes=dynamic)
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


def test_an_export_has_its_examples_sizes_unless_told_otherwise(exported):
    assert_is_net(read(exported)[0], 2, 8)
    assert_is_net(read(exported, batch=5, image_size=(13,))[0], 5, 13)


@pytest.mark.parametrize("way", ["sliced input", "1x1 filter", "neither"])
def test_an_export_has_the_layout_that_pytorch_would_run(way):
    layer, x = torch.nn.Conv2d(4, 4, 1), torch.zeros(2, 4, 6, 6)
    if way == "sliced input":
        x = x.contiguous(memory_format=torch.channels_last)[..., 1:]
    elif way == "1x1 filter":
        layer.to(memory_format=torch.channels_last)
    torch.export.save(torch.export.export(layer, (x,)), file := io.BytesIO())

    (found,), _ = read(file.getvalue())

    assert (found.layout == "channels_last") == (not layer(x).is_contiguous()) == (way != "neither")


def with_members(data, change):
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(new := io.BytesIO(), "w") as out:
        for name in old.namelist():
            out.writestr(name, change(name, old.read(name)))
    return new.getvalue()


def test_an_export_is_tuned_from_its_graph_alone(exported, tmp_path, capsys):
    data = with_members(exported, lambda name, data: data if "/models/" in name else b"no pickle")
    (tmp_path / "m.pt2").write_bytes(data)

    assert len(assert_tunes(capsys, tmp_path / "m.pt2", "--direction", "forward")) == 3


def test_a_damaged_export_never_gives_a_traceback(exported):
    assert_survives_damage(exported, 100)
    for key in (b'"sizes"', b'"as_tensor"', b'"nodes"', b'"weight"', b'"expr_str"'):
        with pytest.raises(InvalidWorkload, match="damaged"):
            read(with_members(exported, lambda _, data, key=key: data.replace(key, b'"other"')))


def test_a_checkpoint_is_refused_with_advice():
    torch.save(Net().state_dict(), file := io.BytesIO())

    with pytest.raises(InvalidWorkload, match=r"torch\.export\.save"):
        read(file.getvalue())


@pytest.mark.parametrize("text", ["print(1)", "Symbol('t')", "Mod(1, 0)", "Mul('a', 9)", "("])
def test_a_size_is_only_ever_arithmetic(text):
    with pytest.raises(Unsupported, match="cannot be computed"):
        evaluate(text, {"s": 1})


def test_a_model_is_traced_on_the_meta_device(monkeypatch, capsys):
    devices = []

    def create_model(name, pretrained):
        assert not pretrained
        devices.append((model := Net()).stem.weight.device.type)
        return model

    timm = SimpleNamespace(
        __name__="timm",
        is_model="net".__eq__,
        create_model=create_model,
        get_pretrained_cfg=lambda name: None,
    )
    monkeypatch.setitem(sys.modules, "timm", timm)

    assert_is_net(read_workload("timm:net"), 32, 224)
    assert_tunes(capsys, "timm:net", "--batch", 1, "--image-size", 6, "--sample", 1)
    assert read_workload("net") == read_workload("timm:net")
    assert set(devices) == {"meta"}
    with pytest.raises(InvalidWorkload, match="no such model"):
        read_workload("timm:other")


@pytest.mark.parametrize("package", ["timm", "torchvision"])
def test_a_real_resnet_has_the_built_in_ones_layers(package):
    pytest.importorskip(package)
    request = Request(batch=4)
    traced, built_in = (
        {(x.problem("cpu"), x.count) for x in read_workload(name, request)}
        for name in (f"{package}:resnet50", "resnet50")
    )

    assert traced == built_in


PROGRAM = """
import os, threading, torch, convtune
convtune.enable()
os.chdir(os.sep)
first, second = torch.nn.Conv2d(3, 4, 3), torch.nn.ConvTranspose2d(4, 2, 2, 2, bias=False)
x = torch.zeros(2, 3, 6, 6).contiguous(memory_format=torch.channels_last)
for _ in range(3):
    second(first(x).contiguous()).sum().backward()
threading.Thread(target=first, args=[x]).start()
torch.conv1d(*[torch.ones(1, 1, 2, dtype=torch.int64)] * 2)
raise SystemExit(0)
"""


def test_a_program_is_recorded_and_not_tuned(tmp_path, store, capsys):
    (tmp_path / "train.py").write_text(PROGRAM)
    done = run_python(f"""
import os
from convtune.cli import main
os.chdir({str(tmp_path)!r})
main(["run", "--record", "out.csv", "train.py"])
""")
    layers = read_workload(tmp_path / "out.csv")

    assert {(x.name, x.direction, x.count, x.layout, x.bias) for x in layers} == {
        ("conv.0", "forward", 4, "channels_last", True),
        ("conv.0", "backward_filter", 3, "channels_last", True),
        *(("conv.1", each, 3, "channels_first", False) for each in DIRECTIONS),
    }
    assert "train.py, conv.2: left out" in done.stderr
    assert "5 problems from 16 calls written to out.csv" in done.stderr
    assert not list(store.rglob("*.json"))
    assert len(assert_tunes(capsys, tmp_path / "out.csv", "--name", "conv.0")) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--record absent/out.csv", "cannot be written"),
        ("--record train.py", "would overwrite the script"),
        ("--record main.py", "takes the CSV file to write, then the script"),
        ("--record out.csv --effort quick", "takes no --effort"),
    ],
)
def test_recording_refuses_before_the_program_runs(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("raise SystemExit(9)")

    assert main(["run", *flags.split(), "train.py"]) == 2
    assert message in capsys.readouterr().err
