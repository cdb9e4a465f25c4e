"""The C library's names as a plain module. The interpreter caches lookups in those, and not in cffi's.

mypy reads their types from functions.pyi, which `make build` derives from the headers.
"""

from broker.native._c import lib

globals().update({name: getattr(lib, name) for name in dir(lib)})
