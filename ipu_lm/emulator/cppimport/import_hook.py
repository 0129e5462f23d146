"""Makes `import` explain why it cannot load a module that is written in C++."""

from __future__ import annotations

import importlib.abc
import os
import sys
from typing import Any

from ..unsupported import not_emulated
from .find import _check_first_line_contains_cppimport


class _SourceFinder(importlib.abc.MetaPathFinder):
    """The last of the finders, which meets only modules that nothing else could load."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> None:
        for folder in path or sys.path:
            source = os.path.join(folder, f"{fullname.rpartition('.')[2]}.cpp")
            if os.path.isfile(source) and _check_first_line_contains_cppimport(source):
                raise ImportError(str(not_emulated(f"The C++ in {source}")), name=fullname)


sys.meta_path.append(_SourceFinder())
