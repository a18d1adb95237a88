"""Reading a pickle as plain data.

A pickle is a program that imports and calls whatever it names. This module walks the program and writes each
import down as a `Name` and each call as a `Call`, so nothing is ever imported or run. Its callers turn the
few calls that they know into tensors and arrays, and the rest, such as hyper-parameters, stay inert.
"""

import dataclasses
import pickletools
import sys
import warnings
from typing import IO, Any

MAX_INSTRUCTIONS = 2_000_000
"""A tensor takes about 30, and the full model with its optimiser has about 3,000 tensors."""

_DICTIONARIES = {"collections.OrderedDict", "collections.defaultdict"}

_DATA_FUNCTIONS = {
    *(f"builtins.{name}" for name in ("set", "frozenset", "list", "tuple", "dict", "bytes", "bytearray")),
    *(f"builtins.{name}" for name in ("complex", "range", "xrange", "slice", "getattr")),
    *(f"datetime.{name}" for name in ("date", "time", "datetime", "timedelta", "timezone")),
    *(f"pathlib.{name}Path" for name in ("", "Posix", "Windows", "PurePosix", "PureWindows")),
    *(f"pathlib._local.{name}Path" for name in ("Posix", "Windows", "PurePosix", "PureWindows")),
    *("collections.Counter", "collections.deque", "decimal.Decimal", "fractions.Fraction"),
    *("types.SimpleNamespace", "functools.partial", "_operator.getitem", "random.Random", "array.array"),
    *("_codecs.encode", "copyreg._reconstructor", "re._compile", "logging.getLogger"),
    *("numpy.dtype", "numpy._core.numeric._frombuffer"),
    *("numpy._core.multiarray._reconstruct", "numpy._core.multiarray.scalar", "numpy.ma.core._mareconstruct"),
    *("numpy.random.bit_generator.__pyx_unpickle_SeedSequence", "pandas._libs.internals._unpickle_block"),
    *("pandas.core.indexes.base._new_Index", "pandas.core.indexes.datetimes._new_DatetimeIndex"),
    "pandas._libs.arrays.__pyx_unpickle_NDArrayBacked",
    *("torch.device", "torch.serialization._get_layout", "torch._tensor._rebuild_from_type_v2"),
}
_DATA_FUNCTION_FAMILIES = ("torch._utils._rebuild_", "numpy.random._pickle.", "pandas._libs.tslibs.")

_OLDER_MODULES = {
    "__builtin__": "builtins",
    "commands": "subprocess",
    "copy_reg": "copyreg",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
}

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


class UnreadableError(Exception):
    """What is wrong with a file, worded to follow its name."""


@dataclasses.dataclass(frozen=True)
class Name:
    """A function or class that the pickle asks to import."""

    dotted: str


@dataclasses.dataclass(eq=False, repr=False)
class Call:
    """An object that the pickle asks to make, with the state and dictionary items it would then be given."""

    callee: str
    arguments: Any
    state: Any = None
    items: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False, repr=False)
class Reference:
    """Something kept outside the pickle, which is how PyTorch points at a tensor's bytes."""

    identifier: Any


def read_pickle(stream: IO[bytes], references: list[Reference] | None = None) -> Any:
    """The next pickle in `stream`, as scalars, lists, tuples, dictionaries and the three records above.

    `stream` must be in memory or mapped, so that a false length reads short and reserves nothing. Each
    `Reference` is also added to `references`.
    """
    machine = _Machine([] if references is None else references)
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of odd escapes in text.
            for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
                if count > MAX_INSTRUCTIONS:
                    raise UnreadableError(f"holds more than {MAX_INSTRUCTIONS:,} pickle instructions")
                machine.step(opcode.name, argument)
        return machine.stack.pop()
    except (ValueError, IndexError, KeyError, TypeError, OverflowError):
        raise UnreadableError("is cut short or damaged: its pickle does not parse") from None


def as_dictionary(value: Any) -> dict[str, Any] | None:
    """The items of a dictionary or of a subclass of one, and None for anything else."""
    if isinstance(value, Call) and (value.items or value.callee in _DICTIONARIES):
        return value.items
    return value if isinstance(value, dict) else None


def printable(text: str) -> str:
    """Text from a file, made fit for a one-line message."""
    return repr(text[:200])[1:-1]


def _makes_data(callee: str) -> bool:
    """Whether a call is one by which ordinary data is saved. Any other marks a file that carries code.

    Enumerations and dictionary subclasses are saved as calls of their class, which may be the user's own.
    """
    if callee in _DATA_FUNCTIONS or callee in _DICTIONARIES or callee.startswith(_DATA_FUNCTION_FAMILIES):
        return True
    package, name = callee.partition(".")[0], callee.rpartition(".")[2]
    return package not in sys.stdlib_module_names and name.lstrip("_")[:1].isupper()


class _Machine:
    """The pickle stack machine, without the power to import or call."""

    def __init__(self, references: list[Reference]) -> None:
        self.references = references
        self.stack: list[Any] = []
        self.below_marks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        if opcode in _LITERALS:
            stack.append(argument)
            return
        match opcode:
            case "PUT" | "BINPUT" | "LONG_BINPUT" if argument <= MAX_INSTRUCTIONS:
                self.memo[argument] = stack[-1]
            case "MEMOIZE":
                self.memo[len(self.memo)] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case "MARK":
                self.below_marks.append(stack)
                self.stack = []
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case "POP" | "POP_MARK":
                self._pop(1) if opcode == "POP" and stack else self._pop_to_mark()
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self._pop(1) if opcode == "APPEND" else self._pop_to_mark()
                if isinstance(self.stack[-1], list):
                    self.stack[-1].extend(values)
            case "SETITEM" | "SETITEMS":
                values = self._pop(2) if opcode == "SETITEM" else self._pop_to_mark()
                _set_items(self.stack[-1], values)
            case "BUILD":
                state = stack.pop()
                if not isinstance(stack[-1], Call):
                    raise TypeError
                stack[-1].state = state
            case _:
                value = self._make(opcode, argument)
                self.stack.append(value)

    def _make(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "LIST" | "FROZENSET":
                return self._pop_to_mark()
            case "TUPLE":
                return tuple(self._pop_to_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(opcode[-1])))
            case "EMPTY_DICT":
                return {}
            case "DICT":
                return _set_items({}, self._pop_to_mark())
            case "GLOBAL":
                return _name(*argument.split(" "))
            case "STACK_GLOBAL":
                return _name(*self._pop(2))
            case "BINPERSID":
                self.references.append(Reference(self.stack.pop()))
                return self.references[-1]
            case "NEWOBJ" | "NEWOBJ_EX":  # An instance that is only allocated and given its attributes.
                cls, arguments, *_ = self._pop(2 if opcode == "NEWOBJ" else 3)
                return Call(cls.dotted if isinstance(cls, Name) else "a nested class", arguments)
            case "REDUCE":
                return _call(*self._pop(2))
            case "INST":
                return _call(_name(*argument.split(" ")), tuple(self._pop_to_mark()))
            case "OBJ":
                callee, *arguments = self._pop_to_mark()
                return _call(callee, tuple(arguments))
        return _CONSTANTS[opcode]

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        values, self.stack = self.stack, self.below_marks.pop()
        return values


def _name(module: Any, name: Any) -> Name:
    if not (isinstance(module, str) and isinstance(name, str) and len(module) + len(name) < 1000):
        raise TypeError
    return Name(f"{_OLDER_MODULES.get(module, module)}.{name}")


def _call(callee: Any, arguments: Any) -> Call:
    name = callee.dotted if isinstance(callee, Name) else _attribute_name(callee)
    if not _makes_data(name):
        raise UnreadableError(f"carries code: loading it would call {printable(name)}. Nothing was run")
    return Call(name, arguments)


def _attribute_name(value: Any) -> str:
    """PyTorch's pickle protocol spells a nested class `getattr(Outer, "Inner")`."""
    match value:
        case Call(callee="builtins.getattr", arguments=(Name(dotted=outer), str(inner))):
            return _name(outer, inner).dotted
    return "a function that it computes"


def _set_items(target: Any, flat: list[Any]) -> Any:
    items = target.items if isinstance(target, Call) else target
    if not isinstance(items, dict):
        raise TypeError
    for key, value in zip(flat[::2], flat[1::2], strict=True):
        # Only text is ever looked up, and hashing a crafted tuple can overflow the stack or never end.
        items[key if isinstance(key, str) else f"#{len(items)}"] = value
    return target
