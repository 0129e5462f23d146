"""The typed, freezable table of values behind `Options` and each of its groups."""

from __future__ import annotations

from typing import Any

from .errors import located, not_emulated, require


class Freezable:
    _frozen = False

    def checkIsFrozen(self, option: str | None = None) -> None:
        if self._frozen:
            raise AttributeError(
                located(
                    "These Options are frozen, because a model or a DataLoader has been given "
                    "them. Change a clone() instead."
                )
            )


class Settings(Freezable):
    """Values read as attributes. A value keeps the type that it was first given."""

    def __init__(self, **default_values: Any) -> None:
        self._values = default_values

    def set(self, **kwargs: Any) -> None:
        self.checkIsFrozen()
        for name, value in kwargs.items():
            require(self.exists(name), f"Invalid option {name}: choose from {list(self._values)}.")
            wanted = type(self._values[name])
            require(
                isinstance(value, wanted),
                f"Option {name} takes a value of type {wanted.__name__}, not {value!r}.",
            )
            self._values[name] = value

    def createOrSet(self, **kwargs: Any) -> None:
        self.checkIsFrozen()
        self._values = {**self._values, **{k: v for k, v in kwargs.items() if not self.exists(k)}}
        self.set(**kwargs)

    def exists(self, option: str) -> bool:
        return option in self._values

    def deleteIfExists(self, option: str) -> None:
        self._values.pop(option, None)

    def toDict(self) -> dict[str, Any]:
        return dict(self._values)

    def __getattr__(self, name: str) -> Any:
        values = vars(self).get("_values", {})
        if name not in values:
            raise not_emulated(f"{type(self).__name__}.{name}")
        return values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            self.set(**{name: value})

    def __call__(self, option: str) -> Any:
        return getattr(self, option)

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value!r}" for name, value in self._values.items())
        return f"{type(self).__name__}({values})"
