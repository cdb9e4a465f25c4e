"""Builds the load generator's traffic loop into the extension perf._c."""

from pathlib import Path

from cffi import FFI

# setuptools wants paths relative to the project's root, which is where it runs this file.
NATIVE = Path("perf/native")
_header = (NATIVE / "engine.h").read_text()

builder = FFI()
builder.cdef(_header.partition("/* python: begin */")[2].partition("/* python: end */")[0])
builder.cdef("""
    extern "Python" int64_t tls_receive(void *, uint8_t *, size_t);
    extern "Python" int64_t tls_send(void *, const uint8_t *, size_t);
""")
builder.set_source(
    "perf._c",
    '#include "engine.h"',
    sources=[str(source) for source in sorted(NATIVE.glob("*.c"))],
    depends=[str(header) for header in sorted(NATIVE.glob("*.h"))],
    include_dirs=[str(NATIVE)],
    define_macros=[("_GNU_SOURCE", "1")],
    extra_compile_args=["-std=c11", "-O2", "-fno-semantic-interposition", "-fstack-protector-strong"],
)
