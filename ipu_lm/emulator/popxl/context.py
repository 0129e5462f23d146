"""The settings that `with` blocks give to the operations created inside them."""

from __future__ import annotations

from contextlib import contextmanager
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Callable, Iterator

from ..unsupported import missing_names, not_emulated
from .errors import refusal

if TYPE_CHECKING:
    from ._engine.op import Op
    from .graph import Graph
    from .ir import Ir


class ExecutionContext(IntEnum):
    """When an operation of the main graph runs: at an upload, in a run, or at a fetch."""

    WeightsFromHostFragment, Normal, WeightsToHostFragment = range(3)


class Context:
    """The settings in force. The methods with an underscore are those that custom code calls."""

    def __init__(self) -> None:
        self.graphs: list[Graph] = []
        self.ipu = 0
        self.tile_set = "compute"
        self.name_scopes: tuple[str, ...] = ()
        self.in_sequence: bool | None = None
        self.execution_context = ExecutionContext.Normal
        # For each graph, the last op made in sequence (or None), then the unordered ops since.
        self.recent_ops: dict[Graph, list[Op | None]] = {}

    def sequence(self, op: Op) -> list[Op]:
        """Note a new op, and return the ops that `in_sequence` puts before it."""
        if self.in_sequence is None or op.context is not ExecutionContext.Normal:
            return []
        recent = self.recent_ops.setdefault(op.graph, [None])
        if self.in_sequence:
            before, recent[:] = recent[:], [op]
        else:
            before = recent[:1]
            recent.append(op)
        return [
            earlier for earlier in before if earlier and earlier is not op and not earlier.erased
        ]

    @property
    def graph(self) -> Graph:
        return get_current_graph()

    @property
    def ipu_id(self) -> int:
        return self.ipu

    @property
    def io_tile_set(self) -> bool:
        return self.tile_set == "io"

    def _get_op_settings(self, name: str) -> Context:
        return self

    def _op_created(self, op: Any) -> None:
        """Accept news of a custom operation, which entered the sequence when it was made."""

    def _add_in_sequence_topocons(self, op: Any) -> None:
        op._target.after += self.sequence(op._target)

    def __getattr__(self, name: str) -> Any:
        raise not_emulated(f"Context.{name}")


current = Context()


def get_current_context() -> Context:
    return current


@contextmanager
def _setting(name: str, value: Any) -> Iterator[None]:
    previous = getattr(current, name)
    setattr(current, name, value)
    try:
        yield
    finally:
        setattr(current, name, previous)


def get_current_graph() -> Graph:
    if not current.graphs:
        raise refusal("No graph is selected: work inside `with ir.main_graph:`.", RuntimeError)
    return current.graphs[-1]


def get_main_graph() -> Graph:
    return get_current_graph().main_graph


def get_ir() -> Ir:
    return get_current_graph().ir


gcg = get_current_graph
gmg = get_main_graph
gir = get_ir


@contextmanager
def ipu(ipu: int) -> Iterator[int]:
    """Place operations on this IPU of each replica."""
    with _setting("ipu", ipu):
        yield ipu


@contextmanager
def io_tiles() -> Iterator[None]:
    """Place operations on the I/O tiles."""
    with _setting("tile_set", "io"):
        yield


@contextmanager
def name_scope(name: str) -> Iterator[list[str]]:
    """Prefix the names of new tensors."""
    with _setting("name_scopes", (*current.name_scopes, name)):
        yield list(current.name_scopes)


@contextmanager
def in_sequence(mode: bool | str = True) -> Iterator[bool | None]:
    """Run operations in the order of their creation.

    With False they are unordered among themselves, but keep their place in an enclosing
    sequence. With "pass" they are free of it.
    """
    if mode != "pass" and not isinstance(mode, bool):
        raise refusal(f"in_sequence takes True, False or 'pass', not {mode!r}.", TypeError)
    enabled = None if mode == "pass" else bool(mode)
    if enabled is None:
        current.recent_ops.clear()
    try:
        with _setting("in_sequence", enabled):
            yield enabled
    finally:
        if current.in_sequence is None:
            current.recent_ops.clear()


@contextmanager
def _execution_context(execution_context: ExecutionContext) -> Iterator[ExecutionContext]:
    with _setting("execution_context", execution_context):
        yield execution_context


@contextmanager
def debug_context_frame_offset(i: int) -> Iterator[None]:
    """Accept a hint for Poplar's debug information, which the emulator doesn't produce."""
    yield


def op_debug_context(name: str | Callable[..., Any]) -> Callable[..., Any]:
    """Accept the decorator that labels an operation for Poplar's debug information."""
    return name if callable(name) else lambda function: function


__getattr__ = missing_names("popxl.context")
