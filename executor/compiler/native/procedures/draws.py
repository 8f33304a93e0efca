"""Random draws, bit for bit those of the kernels in ops/random.py.

The bits are Philox4x64-10's (Salmon and others, 2011), in the order that NumPy's `Philox` hands them out. NumPy's own
C functions turn them into a distribution, through a `bitgen_t` whose functions are generated here.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tapewire.executor.compiler.native.llvm.ir import IrFunction, Module, Value
from tapewire.executor.compiler.native.procedures.procedure import Procedure
from tapewire.wire.dtypes import FLOAT64, INT32, INT64

_MULTIPLIERS = (0xD2E7470EE14C6C93, 0xCA5A826395121157)
_KEY_STEPS = (0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B)
_ROUNDS = 10
# The state's words: the op's key, how many words it has handed out, a half word kept for later, and the last block.
_SEED, _POSITION, _DRAW, _USED, _HAS_HALF, _HALF, _BLOCK = range(7)
_BLOCK_WORDS = 4


class _State:
    def __init__(self, code: IrFunction, pointer: str) -> None:
        self._code, self._pointer = code, pointer

    def __getitem__(self, word: Value | int) -> Value:
        return self._code.load(self._code.at(self._pointer, word, INT64), INT64)

    def __setitem__(self, word: int, value: Value) -> None:
        self._code.store(self._code.at(self._pointer, word, INT64), value)


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _wide_product(x: Value, factor: int) -> tuple[Value, Value]:
    """The high and the low word."""
    code = x.code
    product = code.assign(f"mul i128 {code.assign(f'zext {x} to i128')}, {factor}")
    words = (code.assign(f"lshr i128 {product}, 64"), product)
    high, low = (code.value(f"trunc i128 {word} to i64", INT64) for word in words)
    return high, low


def _next_word(code: IrFunction) -> Value:
    state = _State(code, "%p0")
    used = state[_USED]

    def refill() -> None:
        zero, key = code.constant(0), (state[_SEED], state[_POSITION])
        block = ((used >> 2) + 1, zero, zero, state[_DRAW])
        for turn in range(_ROUNDS):
            first, second = (word + _signed(turn * step) for word, step in zip(key, _KEY_STEPS, strict=True))
            (high0, low0), (high2, low2) = map(_wide_product, block[::2], _MULTIPLIERS)
            block = (high2 ^ block[1] ^ first, low2, high0 ^ block[3] ^ second, low0)
        for i, word in enumerate(block):
            state[_BLOCK + i] = word

    place = used & (_BLOCK_WORDS - 1)
    code.either(place.eq(0), refill, None)
    state[_USED] = used + 1
    return state[place + _BLOCK]


def _word(code: IrFunction) -> Value:
    return Value(code, code.call("i64", _defined(code.module, "i64", _next_word), "ptr %p0"), INT64)


def _next_half_word(code: IrFunction) -> Value:
    state = _State(code, "%p0")
    had_half = state[_HAS_HALF]
    state[_HAS_HALF] = had_half ^ 1
    code.leave_if(had_half.ne(0), state[_HALF].converted("trunc", INT32))
    word = _word(code)
    state[_HALF] = word >> 32
    return word.converted("trunc", INT32)


def _next_fraction(code: IrFunction) -> Value:
    return _word(code).binary("lshr", 11).converted("sitofp", FLOAT64) * 2.0**-53


def _defined(module: Module, returns: str, body: Callable[[IrFunction], Value]) -> str:
    def define(name: str) -> None:
        code = IrFunction(module, name, returns, ["ptr"])
        code.emit(f"ret {body(code)}")

    return module.once(body, define)


@dataclass(frozen=True)
class Draws(Procedure):
    """Fills its output from a key, with one of NumPy's functions of (bitgen_t *, count, output)."""

    filler: str
    count: int

    @property
    def cost(self) -> float:
        return 20 + 6 * self.count

    def emit(self, module: Module, name: str) -> None:
        code = IrFunction(module, name, "void", ["ptr", "ptr", "i64"], "noinline")
        key, output, _ = code.parameters
        memory, generator = code.stack(f"[{_BLOCK + _BLOCK_WORDS} x i64]"), code.stack("[5 x ptr]")
        code.copy(memory, key, 8 * _USED)
        state = _State(code, memory)
        state[_USED] = state[_HAS_HALF] = state[_HALF] = code.constant(0)
        sources = [("i64", _next_word), ("i32", _next_half_word), ("double", _next_fraction), ("i64", _next_word)]
        for i, field in enumerate([memory, *(f"@{_defined(module, *source)}" for source in sources)]):
            code.emit(f"store ptr {field}, ptr {code.at(generator, i, INT64)}")
        code.call_target("void", self.filler, f"ptr {generator}", code.constant(self.count), f"ptr {output}")
        code.emit("ret void")
