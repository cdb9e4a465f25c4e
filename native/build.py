"""Builds every C module in this directory, and below it, into the extension broker.native._c."""

import re
from pathlib import Path

from cffi import FFI

# setuptools wants paths relative to the project's root, which is where it runs this file.
NATIVE = Path("native")
HEADERS = sorted(NATIVE.rglob("*.h"))
PYTHON_SECTION = re.compile(r"/\* python: begin \*/(.*?)/\* python: end \*/", re.DOTALL)
LOCAL_INCLUDE = re.compile(r'#include "(.+)"')
# cffi lets go of the GIL around every call, which costs more than most of our calls do. A process on the
# message path has no other thread, but for syslog and the compression of its log, which can wait.
KEEP_THE_GIL = """
#undef Py_BEGIN_ALLOW_THREADS
#undef Py_END_ALLOW_THREADS
#define Py_BEGIN_ALLOW_THREADS {
#define Py_END_ALLOW_THREADS }
"""


def _included(header: Path, name: str) -> Path:
    """As the compiler finds it: beside the header, or else from the top."""
    beside = header.parent / name
    return (beside if beside.exists() else NATIVE / name).resolve()


def _declarations(header: Path, seen: set[Path]) -> str:
    """What a header marks for Python, after that of the headers it includes."""
    if header in seen:
        return ""
    seen.add(header)
    text = header.read_text()
    included = [_declarations(_included(header, name), seen) for name in LOCAL_INCLUDE.findall(text)]
    return "".join(included + PYTHON_SECTION.findall(text))


_seen: set[Path] = set()
builder = FFI()
builder.cdef("".join(_declarations(header.resolve(), _seen) for header in HEADERS))
builder.set_source(
    "broker.native._c",
    KEEP_THE_GIL + "".join(f'#include "{header.relative_to(NATIVE)}"\n' for header in HEADERS),
    sources=[str(source) for source in sorted(NATIVE.rglob("*.c"))],
    depends=[str(header) for header in HEADERS],
    include_dirs=[str(NATIVE)],
    define_macros=[("_GNU_SOURCE", "1")],
    extra_compile_args=["-std=c11", "-O2", "-fno-semantic-interposition", "-fstack-protector-strong"],
)
