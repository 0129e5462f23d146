"""Runs programs written for the Poplar SDK with the emulator in its place."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.metadata
import importlib.util
import os
import runpy
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, Iterator, Sequence

from . import popdist

SDK_PACKAGES = ("popxl", "poptorch", "popdist", "popart")
# Graphcore's packages import these. A real one is preferred, if it is installed and could work.
STAND_INS = ("cppimport", "mpi4py")


class _PoptorchDistribution(importlib.metadata.Distribution):
    """What a program finds when it asks which version of PopTorch is installed."""

    def read_text(self, filename: str) -> str | None:
        version = importlib.import_module("poptorch").__version__
        return f"Name: poptorch\nVersion: {version}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _SdkImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers `import popxl.ops` with the module `ipu_lm.emulator.popxl.ops` itself."""

    def __init__(self, packages: Sequence[str]) -> None:
        self._packages = packages

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname.partition(".")[0] not in self._packages:
            return None
        emulated = f"{__package__}.{fullname}"
        try:
            importlib.import_module(emulated)
        except ModuleNotFoundError as error:
            if error.name != emulated:
                raise
            raise ModuleNotFoundError(f"{fullname} is not emulated.", name=fullname) from None
        return importlib.util.spec_from_loader(fullname, self)

    def find_distributions(self, context: Any) -> Iterator[importlib.metadata.Distribution]:
        if context.name == "poptorch":
            yield _PoptorchDistribution()

    def exec_module(self, module: ModuleType) -> None:
        # The import system hands out whatever is in sys.modules once this returns.
        # Submodules are entered now: importing one later would bind it on its parent,
        # and so replace a function of the same name, such as popxl.ops.call.
        emulated = f"{__package__}.{module.__name__}"
        for name, loaded in list(sys.modules.items()):
            if name == emulated or name.startswith(f"{emulated}."):
                sys.modules[module.__name__ + name[len(emulated) :]] = loaded


class _AddonsImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers the import of a C++ operation of popxl-addons with its stand-in, if there is one."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not fullname.startswith("popxl_addons.ops.") or not self._contents(fullname):
            return None
        return importlib.util.spec_from_loader(fullname, self)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._contents(module.__name__))

    def _contents(self, fullname: str) -> dict[str, Any]:
        from .addons_ops import BINDINGS  # It imports torch.

        return BINDINGS.get(fullname.rpartition(".")[2], {})


def install() -> None:
    """Make `popxl`, `poptorch`, `popdist` and `popart` import the emulator from now on."""
    for name in SDK_PACKAGES:
        if name in sys.modules and sys.modules[name].__name__ == name:
            raise RuntimeError(f"The real {name} is already imported, so it cannot be emulated.")
    if not is_installed():
        absent = [name for name in STAND_INS if not _is_usable(name)]
        sys.meta_path[:0] = [_SdkImporter((*SDK_PACKAGES, *absent)), _AddonsImporter()]


def _is_usable(package: str) -> bool:
    if package == "mpi4py" and popdist.getNumInstances() > 1:
        return False  # No mpirun started the instances, so the real one would not join them.
    return PathFinder.find_spec(package) is not None


def is_installed() -> bool:
    return any(isinstance(finder, _SdkImporter) for finder in sys.meta_path)


def run_script(path: str | os.PathLike[str], argv: Sequence[str] = ()) -> int:
    """Do what `python path *argv` does, on the emulator, and return the exit status."""
    script = os.fspath(path)
    folder = os.path.dirname(os.path.abspath(script))
    return _run_main(lambda: runpy.run_path(script, run_name="__main__"), [script, *argv], folder)


def run_module(name: str, argv: Sequence[str] = ()) -> int:
    """Do what `python -m name *argv` does, on the emulator, and return the exit status."""
    return _run_main(
        lambda: runpy.run_module(name, run_name="__main__", alter_sys=True),
        [name, *argv],
        os.getcwd(),
    )


def _run_main(main: Callable[[], object], argv: list[str], import_folder: str) -> int:
    install()
    saved_argv, saved_path = sys.argv, sys.path[:]
    sys.argv = argv
    sys.path.insert(0, import_folder)
    try:
        main()
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    finally:
        sys.argv, sys.path[:] = saved_argv, saved_path
    return 0
