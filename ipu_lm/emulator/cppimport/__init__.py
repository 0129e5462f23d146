"""A stand-in for cppimport, which would compile custom operations against the SDK's headers.

Everything can be imported, and whatever would compile raises.
"""

from __future__ import annotations

from typing import Any, NoReturn

from ..unsupported import missing_names, not_emulated

settings: dict[str, Any] = {"file_exts": [".cpp", ".c"]}


def _compile(*args: Any, **kwargs: Any) -> NoReturn:
    raise not_emulated("Compiling C++ with cppimport")


imp = imp_from_filepath = build = build_filepath = build_all = _compile

__getattr__ = missing_names("cppimport")
