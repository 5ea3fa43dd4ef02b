"""Explicit vectors for Numba, through its extension interface.

LLVM's own vectoriser gives up on maxima that keep NaNs, on tie counts and on 16-bit floats, which Numba lacks. No
fast-math flag is set anywhere: NaN and inf must spread, and a backward pass must recompute the forward's bits exactly
to find the maxima again.
"""

import functools
import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import models, register_model
from numpy.polynomial import chebyshev

Value = Any  # an llvmlite value

I16, I32, I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
STORED = {"float64": ir.DoubleType(), "float32": ir.FloatType(), "float16": I16, "bfloat16": I16}
BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
VECTOR_BYTES = 64  # LLVM splits these for narrower registers


def check_convertible(*dtypes: str) -> None:
    """Without F16C, LLVM converts float16 by calling a function that is not linked in, and the process aborts."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    if "float16" in dtypes and triple.startswith("x86") and "+f16c" not in features.split(","):
        raise RuntimeError("this processor has no instructions for float16")


_BEND = 3.0  # the x at which t is 0, in `_erf`


@functools.cache
def _scaled_erfc(degree: int) -> list[float]:
    """`exp(x²) * erfc(x)` as a polynomial in t, the highest power first."""
    from scipy.special import erfcx

    def exact(t: Any) -> Any:
        return erfcx(_BEND * (1 - t) / (1 + t))

    return chebyshev.cheb2poly(chebyshev.chebinterpolate(exact, degree))[::-1].tolist()


class VectorType(types.Type):
    def __init__(self, dtype: str) -> None:
        self.element = dtype
        super().__init__(f"Vector({dtype})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        dtype = numba_type.element
        super().__init__(manager, numba_type, ir.VectorType(STORED[dtype], VECTOR_BYTES // BYTES[dtype]))


class Vectors:
    """Emits operations on vectors of `dtype`, float32 or float64."""

    def __init__(self, builder: ir.IRBuilder, dtype: str) -> None:
        self.builder, self.dtype = builder, dtype
        self.lanes = VECTOR_BYTES // BYTES[dtype]
        self.type = self._of(STORED[dtype])

    def _of(self, element: ir.Type) -> ir.VectorType:
        return ir.VectorType(element, self.lanes)

    def _intrinsic(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)

    def constant(self, value: float, element: ir.Type | None = None) -> Value:
        return ir.Constant(self._of(element or self.type.element), [value] * self.lanes)

    def splat(self, scalar: Value) -> Value:
        first = self.builder.insert_element(ir.Constant(self._of(scalar.type), None), scalar, I32(0))
        return self.builder.shuffle_vector(first, first, self.constant(0, I32))

    def counting(self, first: Value, step: int) -> Value:
        """Floats that go up by `step` from lane to lane, from an integer."""
        steps = ir.Constant(self.type, [float(step * lane) for lane in range(self.lanes)])
        return self.builder.fadd(self.splat(self.builder.sitofp(first, self.type.element)), steps)

    def alternate(self, a: Value, b: Value, first: int) -> Value:
        """Every other lane of a, then of b."""
        return self.builder.shuffle_vector(a, b, ir.Constant(self._of(I32), list(range(first, 2 * self.lanes, 2))))

    def first_lanes(self, count: Value) -> Value:
        lanes = ir.Constant(self._of(I32), list(range(self.lanes)))
        return self.builder.icmp_signed("<", lanes, self.splat(self.builder.trunc(count, I32)))

    def apply(self, op: str, *inputs: Value) -> Value:
        b = self.builder
        if op in ("lt", "le", "eq"):
            return b.fcmp_ordered({"lt": "<", "le": "<=", "eq": "=="}[op], *inputs)
        if op in ("abs", "sqrt", "fmuladd"):
            return self._intrinsic(f"llvm.{op.replace('abs', 'fabs')}.{self._suffix(self.dtype)}", self.type, *inputs)
        if op == "exp":
            return self._exp(*inputs)
        if op == "erf":
            return self._erf(*inputs)
        if op == "sigmoid":
            return b.fdiv(self.constant(1.0), b.fadd(self.constant(1.0), self._exp(b.fneg(*inputs))))
        if op in ("max", "min"):  # a NaN on either side wins
            wins = b.fcmp_ordered(">" if op == "max" else "<", *inputs)
            return b.select(b.or_(wins, b.fcmp_unordered("uno", inputs[0], inputs[0])), *inputs)
        return {"add": b.fadd, "sub": b.fsub, "mul": b.fmul, "div": b.fdiv, "where": b.select}[op](*inputs)

    def _exp(self, x: Value) -> Value:
        """`2**n * exp(r)` with `|r| <= log(2) / 2`, by Taylor's series. Results that would be subnormal are 0."""
        b, c = self.builder, self.constant
        whole, fraction, bias, degree = (I64, 52, 1023, 13) if self.dtype == "float64" else (I32, 23, 127, 7)
        rounder = c(1.5 * 2**fraction)  # adding it leaves the nearest integer in the lowest bits
        rounded = self.apply("fmuladd", x, c(1 / math.log(2)), rounder)
        n, r = b.fsub(rounded, rounder), x
        for part in (0.693359375, -2.1219444005469058e-4):  # of log(2); times n, the first is exact
            r = self.apply("fmuladd", n, c(-part), r)
        series = c(1 / math.factorial(degree))
        for k in reversed(range(degree)):
            series = self.apply("fmuladd", series, r, c(1 / math.factorial(k)))
        bits = b.shl(b.add(b.bitcast(rounded, self._of(whole)), c(bias, whole)), c(fraction, whole))
        y = b.select(self.apply("lt", n, c(2.0 - bias)), c(0.0), b.fmul(series, b.bitcast(bits, self.type)))
        return b.select(self.apply("lt", c(float(bias)), n), c(math.inf), y)

    def _erf(self, x: Value) -> Value:
        """`1 - exp(-x²) * series(t)` for x ≥ 0, where t goes from 1 to -1 as x goes from 0 to infinity."""
        b, c = self.builder, self.constant
        t = b.fsub(b.fdiv(c(2.0 * _BEND), b.fadd(self.apply("abs", x), c(_BEND))), c(1.0))
        series, *others = map(c, _scaled_erfc(20 if self.dtype == "float64" else 10))
        for coefficient in others:
            series = self.apply("fmuladd", series, t, coefficient)
        y = b.fsub(c(1.0), b.fmul(series, self._exp(b.fneg(b.fmul(x, x)))))
        return b.select(self.apply("lt", x, c(0.0)), b.fneg(y), y)

    def _suffix(self, dtype: str) -> str:
        return f"v{self.lanes}{'i' if BYTES[dtype] == 2 else 'f'}{8 * BYTES[dtype]}"

    def _pointer(self, address: Value, index: Value, dtype: str, pointee: ir.Type) -> Value:
        b = self.builder
        return b.bitcast(b.gep(b.inttoptr(address, STORED[dtype].as_pointer()), [index]), pointee.as_pointer())

    def load(self, address: Value, index: Value, dtype: str, mask: Value | None = None) -> Value:
        stored = self._of(STORED[dtype])
        pointer = self._pointer(address, index, dtype, stored)
        if mask is None:
            return self._widen(self.builder.load(pointer, align=1), dtype)
        name = f"llvm.masked.load.{self._suffix(dtype)}.p0"
        return self._widen(self._intrinsic(name, stored, pointer, I32(1), mask, ir.Constant(stored, None)), dtype)

    def store(self, value: Value, address: Value, index: Value, dtype: str, mask: Value | None = None) -> None:
        value = self._narrow(value, dtype)
        pointer = self._pointer(address, index, dtype, value.type)
        if mask is None:
            self.builder.store(value, pointer, align=1)
        else:
            self._intrinsic(f"llvm.masked.store.{self._suffix(dtype)}.p0", ir.VoidType(), value, pointer, I32(1), mask)

    def stream(self, value: Value, address: Value, index: Value) -> None:
        """Store to an aligned address, past the cache: an ordinary store first reads the line that it overwrites."""
        store = self.builder.store(value, self._pointer(address, index, self.dtype, value.type), align=VECTOR_BYTES)
        store.set_metadata("nontemporal", self.builder.module.add_metadata([I32(1)]))

    def load_one(self, address: Value, index: Value, dtype: str) -> Value:
        """One element in every lane."""
        return self._widen(self.splat(self.builder.load(self._pointer(address, index, dtype, STORED[dtype]))), dtype)

    def prefetch(self, address: Value, index: Value, dtype: str) -> None:
        """Start to fetch a line into the first cache. It need not exist."""
        pointer = self._pointer(address, index, dtype, ir.IntType(8))
        self._intrinsic("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))

    def _widen(self, value: Value, dtype: str) -> Value:
        b = self.builder
        if dtype == "bfloat16":
            value = b.bitcast(b.shl(b.zext(value, self._of(I32)), self.constant(16, I32)), self._of(ir.FloatType()))
        elif dtype == "float16":
            value = b.bitcast(value, self._of(ir.HalfType()))
        if value.type == self.type:
            return value
        return b.fptrunc(value, self.type) if dtype == "float64" else b.fpext(value, self.type)

    def _narrow(self, value: Value, dtype: str) -> Value:
        b = self.builder
        if dtype == "float16":
            return b.bitcast(b.fptrunc(value, self._of(ir.HalfType())), self._of(I16))
        if dtype == "bfloat16":  # to nearest, ties to even
            bits, sixteen = b.bitcast(value, self._of(I32)), self.constant(16, I32)
            half = b.add(b.and_(b.lshr(bits, sixteen), self.constant(1, I32)), self.constant(0x7FFF, I32))
            bits = b.select(b.fcmp_unordered("uno", value, value), self.constant(0x7FC00000, I32), b.add(bits, half))
            return b.trunc(b.lshr(bits, sixteen), self._of(I16))
        return value
