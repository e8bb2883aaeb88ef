"""Workload files as people save them, and as accidents damage them."""

import contextlib
import csv
import io
import re

import pytest
from formats_support import read
from hypothesis import given, settings
from hypothesis import strategies as st

from convtune import InvalidProblem, InvalidWorkload, Problem
from convtune.formats import spellings, table
from convtune.formats.csv_file import write_csv
from convtune.formats.layer import ConvLayer
from convtune.formats.request import Request
from convtune.formats.selection import Selection
from convtune.formats.workloads import parse_workload, read_workload

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

HEADER = "name,input,weight,stride,padding,groups,dtype,layout\n"
ROWS = (
    "café,2x8x9x9,16x8x3x3,2x2,1x1,1,float16,channels_last\n"
    "b,1x8x1024,8x1x4,1,3:0,8,float32,channels_first\n"
)
CLEAN = HEADER + ROWS
NUMBERS = "name,n,c,h,w,k,r,s,stride,padding\nstem,1,3,224,225,64,7,7,2,SAME\n"


def parse(content):
    data = content if isinstance(content, bytes) else content.encode()
    return parse_workload(data, "w.csv", Request(remark=lambda text: None))


def full_width(text):
    return "".join(chr(ord(c) + 0xFEE0) for c in text)


def test_the_clean_file():
    first, second = (layer.problem("cpu") for layer in parse(CLEAN))

    assert str(first) == (
        "forward 2x8x9x9 * 16x8x3x3, stride 2x2, padding 1x1, float16, channels_last"
    )
    assert str(second) == "forward 1x8x1024 * 8x1x4, padding 3:0, groups 8, float32, channels_first"


SAVED = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "markdown": (HEADER + "---,---\n" + ROWS).replace(",", " | "),
    "fenced": f"```csv\n{CLEAN}```\n",
    "spaces": CLEAN.replace(",", " ,\N{NO-BREAK SPACE}"),
    "spaced quotes": CLEAN.replace("2x2", ' "2, 2" '),
    "upper case": HEADER.upper() + ROWS.replace("x", "X").replace("float", "Float"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32", "cp1252")},
    **{name: CLEAN.encode(name) for name in ("utf-16-le", "utf-16-be")},
    "big-endian": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "title": 'Layers of "net, v2\n\nsep=,\n' + CLEAN,
    "comments": CLEAN.replace("\n", "\n# slow, see below\n"),
    "extra columns": "".join(f"0,{line},notes,\n" for line in CLEAN.splitlines()),
    "joined files": HEADER + ROWS.replace("\nb", "\n" + HEADER + "b"),
    "other titles": CLEAN.replace("input", "Input Shape").replace("stride", "strides"),
    "quoted commas": CLEAN.replace("2x2", '"2,2"').replace("2x8x9x9", '"torch.Size([2, 8, 9, 9])"'),
    "bare tuples": CLEAN.replace("2x2", "(2, 2)").replace("3:0", "((3, 0),)"),
    "scalars": CLEAN.replace("2x2", "2").replace("1x1,1", "1.0,1.0"),
    "other words": CLEAN.replace("float16", "half").replace("channels_last", "NHWC"),
    "a title that names columns": "Input and weight shapes\n# input; weight; pad_h\n" + CLEAN,
    "header as a comment": "# " + CLEAN,
    "full width": CLEAN.replace("float16", full_width("fp16")).replace("2x2", full_width("(2,2)")),
    "a period after a word": CLEAN.replace("channels_last", "NHWC."),
    "decimal comma": CLEAN.replace(",", ";").replace("2x2", "2,0").replace(";8;", ";8,00;"),
    "uneven padding as a time": CLEAN.replace("3:0", "03:00"),
    "a note of two lines": CLEAN.replace("layout", "layout,note").replace(
        "_last", '_last,"slow, at 3,\n4 times"'
    ),
}


@pytest.mark.parametrize("variant", SAVED)
def test_saved_another_way(variant):
    assert parse(SAVED[variant]) == parse(CLEAN)


WESTERN = ["größe", "œuvre™", "½¼¾§¶", "°±²", "naïve_€", "ÅÄÖ"]
NAMES = [
    *((name, "cp1252") for name in WESTERN),
    *((name, "utf-8") for name in [*WESTERN, "畳み込み1", "слой", "층", "→★", "🙂"]),
]


@pytest.mark.parametrize(("name", "encoding"), NAMES)
@pytest.mark.parametrize("above", ["", "# coding: latin-1\n"])
@pytest.mark.parametrize("rows", [0, 500])
def test_a_lone_name_is_not_taken_for_another_encoding(name, encoding, above, rows):
    text = above + "name,input,weight\n" + "a,1x2x8,2x2x3\n" * rows + f"{name},1x2x8,2x2x3\n"

    assert parse(text.encode(encoding))[-1].name == name


def test_columns_that_are_not_read_are_named_once():
    text = ",input,weight,format,k,\n0,2x8x9x9,16x8x3x3,NHWC,16,\n"

    (first, second), remarks = read(text * 2)

    assert (first.layout, second.layout) == (None, None)
    assert remarks == ["w.txt: these columns are not read: 'format', 'k'"]
    assert read(CLEAN)[1] == []


def test_same_puts_the_odd_element_at_the_end():
    (layer,) = parse(NUMBERS)

    assert layer.padding == ((2, 3), (3, 3))
    assert layer.problem("cpu").output == (1, 64, 112, 113)


def test_groups_and_transposition_in_the_second_form():
    layers = parse("n,c,h,w,k,r,s,groups,transposed\n1,8,5,5,6,3,1,2,no\n1,8,5,5,6,3,1,2,yes\n")

    assert [(la.name, la.weight) for la in layers] == [("w.0", (6, 4, 3, 1)), ("w.1", (8, 3, 3, 1))]


@pytest.mark.parametrize(
    "text", ["1024", "1024.0", "1024,0", "1,024", "1.024", "1,024.00", "1.0240e+03"]
)
def test_numbers_as_spreadsheets_format_them(text):
    assert spellings.whole_number(text) == 1024


REFUSED = [
    ("", "w.csv: the file is empty"),
    (HEADER, "no rows under the header"),
    (ROWS, "a header with the columns input and weight, or n, c, h, w, k, r, s is needed"),
    (NUMBERS.replace(",k,", ",out,"), "the one on line 1 lacks k"),
    (b"\xd0\xcf\x11\xe0" + bytes(range(256)), "not a text file"),
    (CLEAN.replace("b,", "b\0,"), "w.csv, line 3: a NUL byte"),
    (ROWS.replace("x", "X") + CLEAN, "line 1: this row stands above"),
    ("a,1.0,3.0,9.0,9.0,4.0,3.0,3.0\n" + NUMBERS, "line 1: this row stands"),
    (CLEAN.replace("café", '"café').replace("b,", 'b",'), "line 2: a quote here closes on line 3"),
    ("input;weight;stride;padding\n1x1x9x9;1x1x3x3;2,0;1,0", "line 2: padding '1,0' .* 1 or 1x0"),
    (ROWS + CLEAN, "line 1: this row stands above the header"),
    (CLEAN.replace("dtype", "stride"), "line 1: the header has the column stride twice"),
    (CLEAN.replace("stride", "stide"), "line 1: the column 'stide' is not read, but looks like"),
    (CLEAN.replace("padding", "pad_h"), "looks like padding"),
    (NUMBERS.replace("stride", "U"), "the column 'U' is not read, but looks like stride"),
    (NUMBERS.replace("stride", "g"), "looks like groups"),
    (NUMBERS.replace("stride", "dh"), "looks like dilation"),
    (NUMBERS.replace("padding", "ph"), "looks like padding"),
    (NUMBERS.replace("name", "d"), "3-D layers need input and weight"),
    (CLEAN.replace("2x2", "2,2"), "line 2: the header has 8 cells and this row has 9"),
    (CLEAN + "\nc,1x8x9,8x8x3\n", "line 5: .* so stride is missing"),
    (CLEAN.replace("café", '"café'), "line 2: a quote is misplaced or never closed"),
    (CLEAN.replace("2x2", "2.5"), "line 2: stride must be whole numbers .* got '2.5'"),
    (CLEAN.replace("3:0", "-1"), "line 3: padding must be"),
    (CLEAN.replace("float32", "int4"), "line 3: dtype must be one of float16, .* got 'int4'"),
    (CLEAN.replace("8x1x4", ""), "line 3: weight has no value"),
    (CLEAN.replace("8x1x4", "8x2x4"), "line 3: the input's channels must equal"),
    (NUMBERS.replace("224", "1.000"), "line 2: h must be written .* as 1 or 1000"),
    (NUMBERS.replace("224", "1.25E+03"), "line 2: h must be written in full"),
    (NUMBERS.replace("224", "2.245E+02"), "line 2: h must be a whole number"),
    (NUMBERS.replace("stem", "Total"), "line 2: 'Total' looks like a summary"),
    (NUMBERS.replace("224", "9" * 18), "line 2: a tensor can have at most"),
    (NUMBERS.replace("224", "9" * 5000), "line 2: h must be a whole number"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_refusals_name_the_line_and_cause(content, message):
    with pytest.raises(InvalidWorkload, match=message):
        parse(content)


def test_a_pair_that_ends_in_zero_is_a_pair():
    (layer,) = parse("input;weight;stride;padding\n1x1x9x9;1x1x3x1;2,1;1,0")

    assert (layer.stride, layer.padding) == ((2, 1), ((1, 1), (0, 0)))


def test_the_limit_on_rows_counts_no_empty_ones(monkeypatch):
    monkeypatch.setattr(table, "_MOST_ROWS", 4)

    assert len(parse(CLEAN + ROWS + ",,,\n" * 9)) == 4
    with pytest.raises(InvalidWorkload, match=r"w\.csv: a table can have at most 4 rows"):
        parse(CLEAN + ROWS + "not read,0x0")


def test_a_name_is_found_however_its_accent_is_stored():
    layers = parse(CLEAN.replace("é", "e\N{COMBINING ACUTE ACCENT}"))

    assert Selection(name=("café",)).layers(layers) == layers[:1]


@pytest.mark.parametrize(
    "name", ["Total", "sum", "'sum", "(1", 'a" ,b', "# 1", "nan", "-", "a\u200db"]
)
def test_names_that_look_like_something_else_read_back(name):
    layer = ConvLayer.of(name, (1, 1, 3), (1, 1, 3), family=name, bias=True)
    write_csv([layer], file := io.StringIO())

    assert parse(file.getvalue()) == [layer]


@seeded
@given(st.text("=+-@\uff1d \t\r\n\x1b\x00\ud800;,'\"a", max_size=6))
def test_no_name_becomes_a_formula_or_a_terminals_command(name):
    write_csv([ConvLayer.of(name, (1, 1, 3), (1, 1, 3))], file := io.StringIO())
    _, row = file.getvalue().splitlines()

    assert row.isprintable()
    assert len(parse(file.getvalue())) == 1
    for separator in ",;":
        cells = next(csv.reader([row], delimiter=separator))
        assert not any(re.match(r"\s*[=+\-@\uff1d]", cell) for cell in cells)


@settings(seeded, max_examples=400)
@given(st.tuples(*[st.integers(1, 4)] * 8), st.sampled_from([0, 1, ((0, 2),), "same", "valid"]))
def test_a_layer_is_valid_exactly_if_its_problem_is(numbers, padding):
    channels, size, filters, width, taps, stride, dilation, groups = numbers
    shapes = (2, width * groups + channels // 4, size), (filters, width, taps)
    window = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    try:
        problem = Problem(*shapes, **window, device="cpu")
    except InvalidProblem as error:
        with pytest.raises(InvalidProblem, match=re.escape(str(error))):
            ConvLayer.of("a", *shapes, **window)
    else:
        assert ConvLayer.of("a", *shapes, **window).problem("cpu") == problem


def test_paths_that_cannot_be_read(tmp_path):
    with pytest.raises(InvalidWorkload, match=r"no such file .* inception, .* resnet50"):
        read_workload("resnet5O")
    with pytest.raises(InvalidWorkload, match="cannot be read"):
        read_workload(tmp_path)


@st.composite
def layers(draw):
    rank, groups, transposed = draw(st.tuples(st.integers(1, 3), st.integers(1, 3), st.booleans()))

    def per_axis(values):
        return draw(st.tuples(*[values] * rank))

    def maybe(*values):
        return draw(st.sampled_from([None, *values]))

    inputs, outputs = draw(st.tuples(st.integers(1, 9), st.integers(1, 9)))
    channels = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
    stride = per_axis(st.integers(1, 3))
    return ConvLayer.of(
        " ".join(draw(st.text("ab1é漢 ,;\"'=-#@[(|", max_size=8)).split()) or "blank",
        (draw(st.integers(1, 2000)), inputs * groups, *per_axis(st.integers(7, 2000))),
        (*channels, *per_axis(st.integers(1, 4))),
        stride=stride,
        padding=per_axis(st.tuples(st.integers(0, 3), st.integers(0, 3))),
        dilation=per_axis(st.integers(1, 2)),
        groups=groups,
        transposed=transposed,
        output_padding=[draw(st.integers(0, step - 1)) * transposed for step in stride],
        count=draw(st.integers(1, 2000)),
        family=maybe("mine", "=1+1"),
        dtype=maybe("float16", "float64"),
        layout=maybe("channels_first", "channels_last"),
        direction=maybe("forward", "backward_filter"),
        bias=maybe(True, False),
    )


@seeded
@given(st.lists(layers(), min_size=1, max_size=3))
def test_written_layers_read_back(written):
    write_csv(written, file := io.StringIO())

    assert parse(file.getvalue()) == written
    assert not any(line.startswith(tuple("=+-@")) for line in file.getvalue().splitlines())


@settings(seeded, max_examples=500)
@given(
    st.sampled_from([CLEAN.encode(), NUMBERS.encode(), CLEAN.encode("utf-16")]),
    st.lists(
        st.tuples(
            st.integers(0, 200),
            st.integers(0, 8),
            st.binary(max_size=3) | st.text('0,x:("\n.-²', max_size=3).map(str.encode),
        ),
        min_size=1,
        max_size=3,
    ),
)
def test_damaged_files_are_read_or_refused(data, edits):
    for start, length, insertion in edits:
        data = data[:start] + insertion + data[start + length :]

    with contextlib.suppress(InvalidWorkload):
        assert all(layer.problem("cpu").operations > 0 for layer in parse(data))


@settings(seeded, max_examples=500)
@given(st.lists(st.tuples(st.integers(0, 400), st.sampled_from("\"',;( -:|")), max_size=3))
def test_stray_punctuation_never_loses_a_row(edits):
    rows = ROWS * 3
    for position, mark in edits:
        rows = rows[:position] + mark + rows[position:]

    with contextlib.suppress(InvalidWorkload):
        assert len(parse(HEADER + rows)) == 6
