"""Writes mypy's stubs for the built C extensions, from what cffi read in the headers. `make build` runs it.

A struct, a pointer to it and an array of it are one class, so a pointer to the wrong struct is an error,
and so is a wrong field. Pointers to numbers and to void are all `Pointer`.
"""

import importlib
import keyword
from collections.abc import Iterator
from pathlib import Path
from typing import Any

NOTICE = "# Written by native/stubs.py from the C headers.\n"
PRELUDE = """\
from collections.abc import Callable, Sequence
from typing import Any, Final, Literal, Self, TypeAlias, TypeVar, overload

_T = TypeVar("_T")

class Data:
    def __len__(self) -> int: ...

class Pointer(Data):
    def __getitem__(self, at: int | slice) -> Any: ...
    def __setitem__(self, at: int | slice, value: Any) -> None: ...
    def __iter__(self) -> Any: ...
    def __add__(self, count: int) -> Self: ...

class Struct(Data):
    def __getitem__(self, at: int) -> Self: ...
    def __add__(self, count: int) -> Self: ...
"""
FFI = """\
    CData: TypeAlias = Any
    NULL: Any
    errno: int
    @staticmethod
    def gc(data: _T, destructor: Callable[[_T], object], size: int = 0) -> _T: ...
"""
UNTYPED = (
    *("addressof", "buffer", "callback", "cast", "def_extern", "from_buffer", "from_handle", "memmove"),
    *("new_handle", "offsetof", "release", "sizeof", "string", "typeof", "unpack"),
)
NUMBERS = {"_Bool": "bool", "float": "float", "double": "float", "char": "bytes"}
BYTES = ("char", "uint8_t", "unsigned char")


def _class_name(struct: Any) -> str:
    return "c_" + str(struct.cname).split()[-1]


def _result(ctype: Any) -> str:
    """What Python gets for a value of this type."""
    match ctype.kind:
        case "void":
            return "None"
        case "primitive" | "enum":
            return NUMBERS.get(ctype.cname, "int")
        case "struct" | "union":
            return _class_name(ctype)
        case "pointer" | "array":
            return _class_name(ctype.item) if ctype.item.kind in ("struct", "union") else "Pointer"
    return "Any"


def _argument(ctype: Any) -> str:
    """What Python may pass for it."""
    if (result := _result(ctype)) != "Pointer":
        return result
    if ctype.item.kind == "void":
        return "Data | bytes"
    return "Pointer | bytes" if ctype.item.cname in BYTES else f"Pointer | Sequence[{_result(ctype.item)}]"


def _structs(ffi: Any) -> list[Any]:
    typedefs, structs, unions = ffi.list_types()
    names = [*typedefs, *(f"struct {name}" for name in structs), *(f"union {name}" for name in unions)]
    return list(dict.fromkeys(one for one in map(ffi.typeof, names) if one.kind in ("struct", "union")))


def _lines(ffi: Any, lib: Any) -> Iterator[str]:
    structs = _structs(ffi)
    for struct in structs:
        yield f"class {_class_name(struct)}(Struct):\n    ..."
        # cffi loads a struct's fields on first use, and `fields` does not count as one.
        if dir(ffi.cast(f"{struct.cname} *", 0)):
            named = (one for one in struct.fields if not keyword.iskeyword(one[0]))
            yield from (f"    {name}: {_result(field.type)}" for name, field in named)
    yield "class ffi:\n" + FFI
    yield from (f"    {name}: Any" for name in UNTYPED)
    for struct in structs:
        spellings = ", ".join(repr(struct.cname + suffix) for suffix in (" *", "[]", "[1]"))
        yield "    @overload\n    @staticmethod"
        yield f"    def new(ctype: Literal[{spellings}], init: object = None) -> {_class_name(struct)}: ..."
    yield "    @overload\n    @staticmethod\n    def new(ctype: object, init: object = None) -> Any: ..."
    yield "class lib:"
    for name in dir(lib):
        if isinstance(value := getattr(lib, name), int):
            yield f"    {name}: Final[int]"
        elif (ctype := ffi.typeof(value)).kind == "function":
            arguments = [f"__{at}: {_argument(one)}" for at, one in enumerate(ctype.args, 1)]
            yield f"    @staticmethod\n    def {name}({', '.join(arguments)}) -> {_result(ctype.result)}: ..."


def write(extension: str, plain_module: str | None = None) -> None:
    """`plain_module` is one that has copied the names of the extension's `lib`."""
    module = importlib.import_module(extension)
    _path(extension).write_text(NOTICE + PRELUDE + "\n".join(_lines(module.ffi, module.lib)) + "\n")
    if plain_module:
        names = "".join(f"{name} = _lib.{name}\n" for name in dir(module.lib))
        _path(plain_module).write_text(f"{NOTICE}from {extension} import lib as _lib\n\n{names}")


def _path(module: str) -> Path:
    return Path(*module.split(".")).with_suffix(".pyi")


if __name__ == "__main__":
    write("broker.native._c", "broker.native.functions")
    write("perf._c")
