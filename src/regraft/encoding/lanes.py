"""A vector of floats as a numba type, so that a kernel reads as if it rounded one row while it rounds 32.

LLVM maps it to whatever registers the processor has. No operation mixes lanes, so no row's result depends on another.
Arithmetic and comparisons are Python's operators, and a number stands for itself in every lane.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from llvmlite import ir
from numba import extending, njit
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 32
_Function = TypeVar("_Function")
Lanes = Any
"""It exists only in compiled code."""
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
helper: Callable[[_Function], _Function] = njit(**_OPTIONS)
"""A function that only kernels call. It allocates nothing, so it need not count references to its arrays."""
intrinsic: Callable[..., Callable[..., Lanes]] = extending.intrinsic
_VECTOR, _INDEX = ir.VectorType(ir.FloatType(), LANES), ir.IntType(32)
_INTEGERS = ir.VectorType(_INDEX, LANES)


class _Vector(types.Type):
    def __init__(self, name: str, element: ir.Type) -> None:
        super().__init__(name)
        self.element = element


@register_model(_Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(kind.element, LANES))  # type: ignore[no-untyped-call]


_FLOATS, _MASK = _Vector("lanes", ir.FloatType()), _Vector("mask", ir.IntType(1))


def _lowering(emit: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    """`emit` takes a builder and vectors."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        def as_vector(value: ir.Value, kind: types.Type) -> ir.Value:
            if isinstance(kind, _Vector):
                return value
            first = builder.insert_element(_VECTOR(None), context.cast(builder, value, kind, types.float32), _INDEX(0))
            return builder.shuffle_vector(first, first, _INTEGERS(None))

        return emit(builder, *map(as_vector, arguments, signature.args))

    return lower


def _define_operator(function: Any, result: _Vector, emit: Callable[..., ir.Value]) -> None:
    type_callable(function)(lambda _: lambda left, right: result if _FLOATS in (left, right) else None)
    for operands in ((_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)):
        lower_builtin(function, *operands)(_lowering(emit))


def _arithmetic(instruction: str) -> Callable[..., ir.Value]:
    return lambda builder, left, right: getattr(builder, instruction)(left, right, flags=["contract"])


def _unary(name: str) -> Any:
    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        kind = ir.FunctionType(_VECTOR, [_VECTOR])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32"), [value])

    return intrinsic(lambda _, value: (_FLOATS(value), _lowering(emit)))


def _choosing(comparison: str) -> Any:
    def emit(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
        return builder.select(builder.fcmp_ordered(comparison, left, right), left, right)

    return intrinsic(lambda _, left, right: (_FLOATS(left, right), _lowering(emit)))


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _prefix in ("", "i"):
        _define_operator(getattr(operator, _prefix + _name), _FLOATS, _arithmetic(_instruction))
_define_operator(operator.lt, _MASK, lambda builder, left, right: builder.fcmp_ordered("<", left, right))
_define_operator(operator.gt, _MASK, lambda builder, left, right: builder.fcmp_ordered(">", left, right))

rint, absolute, sqrt = _unary("rint"), _unary("fabs"), _unary("sqrt")
minimum, maximum = _choosing("<"), _choosing(">")


@intrinsic
def full(_: Any, value: Any) -> Any:
    return _FLOATS(value), _lowering(lambda _, vector: vector)


@intrinsic
def where(_: Any, mask: Any, chosen: Any, other: Any) -> Any:
    return _FLOATS(mask, chosen, other), _lowering(ir.IRBuilder.select)


@intrinsic
def significant(_: Any, value: Any, bits: Any) -> Any:
    """Rounded to this many significant bits, fewer than 24. A tie goes to the even one."""

    def emit(builder: ir.IRBuilder, vector: ir.Value, kept: ir.Value) -> ir.Value:
        one, word = _INTEGERS([1] * LANES), builder.bitcast(vector, _INTEGERS)
        dropped = builder.sub(_INTEGERS([24] * LANES), builder.fptosi(kept, _INTEGERS))
        half = builder.add(
            builder.lshr(builder.sub(builder.shl(one, dropped), one), one),
            builder.and_(builder.lshr(word, dropped), one),
        )
        return builder.bitcast(builder.shl(builder.lshr(builder.add(word, half), dropped), dropped), _VECTOR)

    return _FLOATS(value, bits), _lowering(emit)


@intrinsic
def tagged(_: Any, value: Any, tag: Any) -> Any:
    """With its lowest byte given over to a number, so that the least of several values says which it was."""

    def emit(builder: ir.IRBuilder, vector: ir.Value, number: ir.Value) -> ir.Value:
        kept = builder.and_(builder.bitcast(vector, _INTEGERS), _INTEGERS([-256] * LANES))
        return builder.bitcast(builder.or_(kept, builder.fptosi(number, _INTEGERS)), _VECTOR)

    return _FLOATS(value, tag), _lowering(emit)


@intrinsic
def tag_of(_: Any, value: Any) -> Any:
    def emit(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
        return builder.sitofp(builder.and_(builder.bitcast(vector, _INTEGERS), _INTEGERS([255] * LANES)), _VECTOR)

    return _FLOATS(value), _lowering(emit)


@intrinsic(prefer_literal=True)
def stack(_: Any, count: Any) -> Any:
    """Room for a constant number of vectors, until the function returns."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        with builder.goto_entry_block():
            return builder.alloca(_VECTOR, count.literal_value)

    return types.CPointer(_FLOATS)(count), lower


def _address(context: Any, builder: ir.IRBuilder, kind: Any, array: ir.Value, indexes: list[ir.Value]) -> ir.Value:
    return cgutils.get_item_pointer(context, builder, kind, context.make_array(kind)(context, builder, array), indexes)


def _vector_at(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any, kind: ir.Type) -> ir.Value:
    indexes = [*arguments[1:3], context.get_constant(types.intp, 0)]
    return builder.bitcast(_address(context, builder, signature.args[0], arguments[0], indexes), kind.as_pointer())


@intrinsic
def load(_: Any, array: Any, outer: Any, inner: Any) -> Any:
    """array[outer, inner, :]"""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.load(_vector_at(context, builder, signature, arguments, _VECTOR), align=4, typ=_VECTOR)

    return _FLOATS(array, types.intp, types.intp), lower


@intrinsic
def store(_: Any, array: Any, outer: Any, inner: Any, value: Any) -> Any:
    """array[outer, inner, :] = value, in fp32 or int16."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        vector = arguments[3]
        if array.dtype == types.int16:
            vector = builder.trunc(builder.fptosi(vector, _INTEGERS), ir.VectorType(ir.IntType(16), LANES))
        builder.store(vector, _vector_at(context, builder, signature, arguments, vector.type), align=2)

    return types.void(array, types.intp, types.intp, value), lower


@intrinsic
def take(_: Any, table: Any, indexes: Any) -> Any:
    """table[indexes]"""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        places, taken = builder.fptosi(arguments[1], _INTEGERS), _VECTOR(None)
        for lane in map(_INDEX, range(LANES)):
            place = builder.sext(builder.extract_element(places, lane), cgutils.intp_t)
            value = builder.load(_address(context, builder, table, arguments[0], [place]))
            taken = builder.insert_element(taken, value, lane)
        return taken

    return _FLOATS(table, indexes), lower
