"""The base class of objects that build graphs."""

from __future__ import annotations

from typing import Any

from .errors import refusal


class Module:
    """Something that `Ir.create_graph` turns into a graph by calling `build`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.build(*args, **kwargs)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        raise refusal(f"{type(self).__name__} must define build().", NotImplementedError)
