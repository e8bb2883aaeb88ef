"""From HLO text to a GeneralConvolution."""

from typing import Any

from convtune.errors import InvalidProblem
from convtune.rewriter.convolution import GeneralConvolution, Shape
from convtune.rewriter.hlo.instructions import Instruction, Operand, instructions
from convtune.rewriter.hlo.names import KINDS, common_dtype
from convtune.rewriter.hlo.tokens import InvalidHlo, integer, integers, scopes, tokenize
from convtune.rewriter.hlo.window import read_window


def parse(text: str) -> GeneralConvolution:
    """The one convolution in an instruction, a few lines or a whole module.

    Its operands' shapes stand before their names, or in earlier definitions. Raises InvalidHlo,
    which names the line.
    """
    if not isinstance(text, str):
        raise TypeError(f"HLO text must be a str, got {type(text).__name__}")
    instruction = _only_convolution(text)
    try:
        return _convolution(instruction)
    except InvalidHlo:
        raise
    except InvalidProblem as error:
        raise instruction.opcode.error(str(error)) from None


def _only_convolution(text: str) -> Instruction:
    found = [
        instruction
        for scope in scopes(tokenize(text))
        if any(token.text == "convolution" for token in scope)
        for instruction in instructions(scope)
        if instruction.opcode.text == "convolution"
    ]
    if len(found) == 1:
        return found[0]
    if not found and "stablehlo.convolution" in text:
        raise InvalidHlo('the text must be HLO, but is StableHLO: use lowered.as_text("hlo")')
    lines = ", ".join(map(str, sorted(each.opcode.line for each in found)))
    got = f"{len(found)}, on lines {lines}" if found else "none"
    raise InvalidHlo(f"the text must hold one HLO instruction convolution(lhs, rhs), but has {got}")


def _convolution(instruction: Instruction) -> GeneralConvolution:
    if (count := len(instruction.operands)) != 2:
        raise InvalidProblem(f"a convolution takes 2 operands, got {count}")
    lhs, rhs = (operand.array_type() for operand in instruction.operands)
    declared = instruction.array_type()
    if (labels := instruction.attribute("dim_labels")) is None:
        raise InvalidProblem("a convolution needs dim_labels, such as dim_labels=b01f_01io->b01f")
    window = instruction.attribute("window")
    options: dict[str, Any] = {**read_window(window)} if window else {}
    size = options.pop("size", ())
    for name in ("feature_group_count", "batch_group_count"):
        if value := instruction.attribute(name):
            options[name] = integer(value.text, name, value)
    dtype = common_dtype([each.dtype for each in (lhs, rhs, declared) if each])
    conv = GeneralConvolution(lhs.shape, rhs.shape, labels.text, dtype=dtype, **options)

    if size != (taps := tuple(axis.taps for axis in conv.axes)):
        raise InvalidProblem(
            f"the window's size must equal rhs's spatial sizes: rhs={rhs.shape} has {taps} "
            f"under dim_labels={labels.text}, but the size is {size or 'missing'}"
        )
    if declared and declared.shape != conv.out_shape:
        raise InvalidProblem(
            f"the result's shape must follow from the operands, the window and dim_labels: "
            f"they give {conv.out_shape}, but it is declared as {declared.shape}"
        )
    return _with_kind(_with_origin(conv, instruction.operands[1]), instruction)


def _with_kind(conv: GeneralConvolution, instruction: Instruction) -> GeneralConvolution:
    if (kind := instruction.attribute("convolution_kind")) is None or kind.text == "unset":
        return conv
    if kind.text not in KINDS:
        raise kind.error(f"convolution_kind must be one of {', '.join(KINDS)}, got {kind.text!r}")
    # When XLA assigns dgrad it removes the filter's reverse, which the kind then implies.
    reversal = [flag != (kind.text == "dgrad") for flag in conv.reversal]
    return conv.replace(kind=KINDS[kind.text], reversal=reversal)


def _with_origin(conv: GeneralConvolution, rhs: Operand) -> GeneralConvolution:
    """XLA looks for a constant, a reverse, or a reshape from 1-D to 2-D, perhaps of a reverse."""
    spatial = conv.dimensions.rhs[2:]
    flipped, from_1d = _reversed_axes(rhs), False
    if rhs.opcode == "reshape" and conv.rank == 2 and (source := _source(rhs)):
        added = [axis for axis in spatial if _adds_axis(source, conv.rhs_shape, axis)]
        if from_1d := bool(added):
            flipped = {axis + (axis >= added[0]) for axis in _reversed_axes(source)}
    return conv.replace(
        rhs_reversed=[axis in flipped and flipped <= set(spatial) for axis in spatial],
        rhs_constant=rhs.opcode == "constant",
        rhs_from_1d=from_1d,
    )


def _source(operand: Operand) -> Operand | None:
    """What a one-operand instruction works on, where the text says anything about it."""
    sources = operand.definition.operands if operand.definition else []
    is_known = len(sources) == 1 and (sources[0].definition or len(sources[0].written) > 1)
    return sources[0] if is_known else None


def _adds_axis(source: Operand, shape: Shape, axis: int) -> bool:
    before = source.array_type().shape
    return (*before[:axis], 1, *before[axis:]) == shape


def _reversed_axes(operand: Operand) -> set[int]:
    if operand.definition is None or operand.opcode != "reverse":
        return set()
    dimensions = operand.definition.attribute("dimensions")
    if dimensions is None or dimensions.text != "{":
        raise operand.definition.opcode.error("a reverse needs its axes, such as dimensions={0,1}")
    axes, rank = integers(dimensions, "an axis to reverse"), len(operand.array_type().shape)
    if len(set(axes)) != len(axes) or not all(0 <= axis < rank for axis in axes):
        raise dimensions.error(f"a reverse needs distinct axes below {rank}, got {axes}")
    return set(axes)
