"""What kernels need of C that Numba lacks: addresses as pointers, the stack, and calls through an address."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .simd import I32, I64, VECTOR_BYTES

STACK_BYTES = 1 << 16


def _pointer(typing_context: Any, address: Any, like: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return types.CPointer(like)(address, like), generate


def _stack(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        area = cgutils.alloca_once(builder, I64, size=STACK_BYTES // 8)
        area.align = VECTOR_BYTES
        return builder.ptrtoint(area, I64)

    return types.int64(), generate


def _call(typing_context: Any, address: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(I32, [I64] * len(arguments))
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), cgutils.unpack_tuple(builder, values[1]))

    return types.int32(types.int64, types.UniTuple(types.int64, len(arguments))), generate


def _address(typing_context: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda context, builder, signature, values: builder.ptrtoint(values[0], I64)


pointer: Any = intrinsic(_pointer)  # (address, a value of the type pointed to)
address: Any = intrinsic(_address)  # (pointer)
stack: Any = intrinsic(_stack)  # the address of STACK_BYTES
call: Any = intrinsic(_call)  # (address, a tuple of integers or addresses)
