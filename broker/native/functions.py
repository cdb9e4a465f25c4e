"""The C library's names as a plain module. The interpreter caches lookups in those, and not in cffi's."""

from typing import TYPE_CHECKING, Any

from broker.native._c import lib

globals().update({name: getattr(lib, name) for name in dir(lib)})

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
