"""Lets Triton's interpreter do each piece of index arithmetic once.

Most of a kernel's operations compute offsets and masks, which are the same in program after
program and in step after step. The interpreter takes tens of microseconds for each. Here every
small integer tensor gets a number that stands for its content, and the result of an operation on
numbered tensors is kept. Triton still computes each result the first time, and all loads, stores
and arithmetic on loaded floats run as usual.
"""

import itertools

_OPERATORS = "add sub mul truediv floordiv mod and or xor lshift rshift gt ge lt le eq ne".split()
# These read nothing but their arguments. Any other built-in may depend on memory or on the program.
_PURE_BUILTINS = {
    *(f"__{side}{name}__" for name in _OPERATORS for side in ("", "r")),
    *("__neg__", "__invert__", "__not__", "__getitem__", "logical_and", "logical_or"),
    *("add", "sub", "mul", "minimum", "maximum", "where", "to", "cast", "arange", "full"),
    *("broadcast_to", "expand_dims", "reshape", "permute", "trans", "umulhi"),
    *("reduce", "associative_scan", "static_assert"),
}
_LARGEST_NUMBERED_BYTES = 8 << 10
_CAPACITY_BYTES = 128 << 20
_BYTES_BESIDE_DATA = 1 << 10  # about what a result's key and objects take


class _UnnumberedError(Exception):
    """An argument has no number, so the operation's result cannot be kept."""


class _Results:
    def __init__(self, core, interpreter):
        self._core = core
        self._semantic = interpreter.interpreter_semantic
        self._plain_types = {int, bool, str, type(None), interpreter.InterpretedFunction}
        self._numbers = itertools.count()
        self._kept = {}
        self._kept_bytes = 0
        self._impure_calls = 0

    def numbered(self, value):
        """Returns an equal tensor that has a number, if the value is a small one of integers."""
        if type(value) is not self._core.tensor or "number" in value.__dict__:
            return value
        if value.handle is None:  # A store returns this.
            return value
        data = value.handle.data
        if data.dtype.kind == "f" or data.nbytes > _LARGEST_NUMBERED_BYTES:
            return value
        key = (value.type.name, value.handle.dtype.name, data.dtype.char, data.tobytes())
        known = self._kept.get(key)
        return self._keep(key, value) if known is None else known

    def once(self, function, **more):
        """Returns the function, with its results kept unless it called an impure built-in."""

        def call(*args, _semantic=None, **kwargs):
            try:
                key = (function, *map(self._key, args))
                if kwargs:
                    key += tuple((name, self._key(value)) for name, value in kwargs.items())
            except _UnnumberedError:
                return function(*args, **kwargs, **more)
            result = self._kept.get(key)
            if result is None:
                impure_calls = self._impure_calls
                result = function(*args, **kwargs, **more)
                if impure_calls == self._impure_calls:
                    self._keep(key, result)
            return result

        return call

    def builtin(self, name, function):
        """Returns one of triton.language's built-ins as a kernel calls it."""
        if name in _PURE_BUILTINS:
            return self.once(function, _semantic=self._semantic)

        def call(*args, _semantic=None, **kwargs):
            self._impure_calls += 1
            return self.numbered(function(*args, **kwargs, _semantic=self._semantic))

        return call

    def _key(self, value):
        kind = type(value)
        if kind is self._core.tensor:
            if "number" not in value.__dict__:
                raise _UnnumberedError
            return value.number
        if kind is self._core.constexpr:
            return kind, self._key(value.value)
        if kind in self._plain_types:
            return kind, value
        if kind is float:
            return value.hex()  # This tells 0.0 from -0.0.
        if kind is tuple or kind is list:
            return kind, *map(self._key, value)
        if kind is slice:
            return kind, value.start, value.stop, value.step
        if isinstance(value, self._core.dtype):
            return kind, value.name
        raise _UnnumberedError

    def _keep(self, key, result):
        if self._kept_bytes > _CAPACITY_BYTES:
            self._kept.clear()
            self._kept_bytes = 0
        for part in result if type(result) is tuple else [result]:
            if type(part) is self._core.tensor and "number" not in part.__dict__:
                part.number = next(self._numbers)
                self._kept_bytes += part.handle.data.nbytes
        self._kept_bytes += _BYTES_BESIDE_DATA
        self._kept[key] = result
        return result


def skip_repeated_arithmetic(core, interpreter):
    """Patches the interpreter, which must not have run a kernel yet."""
    results = _Results(core, interpreter)
    convert_argument = interpreter._implicit_cvt
    semantic = interpreter.interpreter_semantic

    def patch_builtin(owner, name, builtin, builder, scope):
        scope.set_attr(owner, name, results.builtin(name, builtin))

    interpreter._patch_attr = patch_builtin
    interpreter._implicit_cvt = lambda argument: results.numbered(convert_argument(argument))
    interpreter.InterpretedFunction.__call__ = results.once(
        interpreter.InterpretedFunction.__call__
    )
    semantic.scalar_constant = results.once(semantic.scalar_constant)
