"""Tensors: the static description of values, and Python's operators on them."""

from __future__ import annotations

import math
from typing import (
    TYPE_CHECKING,
    Any,
    Iterable,
    Iterator,
    Mapping,
    NewType,
    Sequence,
    TypeVar,
    Union,
)

import numpy as np
import torch

from .. import popxl
from ..location import caller_line
from ..unsupported import missing_names, not_emulated
from . import dtypes
from .context import gcg
from .errors import UndefinedValue, refusal
from .utils import to_numpy

if TYPE_CHECKING:
    from ._engine.op import Op
    from .graph import Graph
    from .ir import Ir
    from .remote_buffer import RemoteBuffer
    from .replica_grouping import ReplicaGrouping

ScalarType = Union[int, float, bool]
HostTensor = Union[np.ndarray, torch.Tensor, Iterable[Any]]
host_tensor_types = (np.ndarray, torch.Tensor, Iterable)
HostScalarTensor = Union[ScalarType, HostTensor]
TensorLike = Union["Tensor", HostScalarTensor]
_TensorT = TypeVar("_TensorT", bound="Tensor")


class TensorSpec(Mapping[str, Any]):
    """A shape and dtype. For a shard, `meta_shape` is the shape of the whole."""

    def __init__(
        self, shape: tuple[int, ...], dtype: dtypes.dtype, meta_shape: tuple[int, ...] = ()
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.meta_shape = meta_shape

    def to_dict(self) -> dict[str, Any]:
        return dict(zip(("shape", "dtype", "meta_shape"), self.to_tuple()))

    def to_tuple(self) -> tuple[tuple[int, ...], dtypes.dtype, tuple[int, ...]]:
        return self.shape, self.dtype, self.meta_shape

    def __iter__(self) -> Iterator[str]:
        return iter(self.to_dict())

    def __len__(self) -> int:
        return len(self.to_tuple())

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __hash__(self) -> int:
        return hash(self.to_tuple())

    def __repr__(self) -> str:
        return f"TensorSpec(shape={self.shape}, dtype={self.dtype}, meta_shape={self.meta_shape})"


def static_shape(shape: Iterable[Any]) -> tuple[int, ...]:
    sizes = tuple(shape)
    if not all(isinstance(size, (int, np.integer)) and size >= 0 for size in sizes):
        raise refusal(f"A shape is a sequence of whole numbers, not {sizes}.", TypeError)
    return tuple(int(size) for size in sizes)


def _operator(op_name: str, reflected: bool = False) -> Any:
    def method(self: Tensor, other: TensorLike) -> Tensor:
        operands = (self, self._ensure_tensor(other))
        return getattr(popxl.ops, op_name)(*(operands[::-1] if reflected else operands))

    return method


class Tensor:
    """A value in a graph."""

    _graph: Graph
    _id: str
    _spec: TensorSpec
    _slot: int  # Where a running graph keeps the value.
    _line: str
    _producer: Op | None = None
    # The tensors whose memory this one shares; empty if it has its own.
    _aliased: tuple[Tensor, ...] = ()
    # A tensor that no operation produces takes the place of its first consumer.
    _ipu: int | None = None
    _tile_set: str | None = None

    def __init__(self) -> None:
        raise refusal("Tensors come from operations, variables and constants.", RuntimeError)

    @classmethod
    def _create(cls: type[_TensorT], graph: Graph, spec: TensorSpec, name: str | None) -> _TensorT:
        if not isinstance(spec.dtype, dtypes.dtype):
            raise refusal(f"{spec.dtype!r} is not a popxl.dtype.", TypeError)
        spec.dtype.as_numpy()  # Refuses float8.
        tensor = object.__new__(cls)
        tensor._graph = graph
        tensor._id = graph._create_tensor_id(name)
        meta_shape = static_shape(spec.meta_shape or ())
        tensor._spec = TensorSpec(static_shape(spec.shape), spec.dtype, meta_shape)
        tensor._slot = len(graph._tensors)
        tensor._line = caller_line()
        graph._tensors[tensor._id] = tensor
        return tensor

    @property
    def _pb_tensor(self) -> Any:
        from ..popart._internal.graph import Tensor as Handle

        return Handle(self)

    @classmethod
    def _from_pb_tensor(cls, pb_tensor: Any) -> Tensor:
        return pb_tensor._target

    @property
    def _owners(self) -> tuple[Tensor, ...]:
        """The tensors that own this one's memory."""
        return self._aliased or (self,)

    @property
    def id(self) -> str:
        return self._id

    @property
    def name(self) -> str:
        return self._id[len(self.scope) + 1 :] if self.scope else self._id

    @property
    def scope(self) -> str:
        return self._graph.name

    @property
    def ir(self) -> Ir:
        return self._graph.ir

    @property
    def dtype(self) -> dtypes.dtype:
        return self._spec.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._spec.shape

    @property
    def meta_shape(self) -> tuple[int, ...]:
        return self._spec.meta_shape

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(*self._spec.to_tuple())

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nelms(self) -> int:
        return math.prod(self.shape)

    def strides(self, shape: Sequence[int] | None = None) -> tuple[int, ...]:
        sizes = self.shape if shape is None else shape
        item = self.dtype.as_numpy().itemsize
        return tuple(item * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))

    @property
    def ipu(self) -> int:
        if self._ipu is None:
            raise refusal(f"{self} is on no IPU until something uses it.", UndefinedValue)
        return self._ipu

    @property
    def tile_set(self) -> str:
        if self._tile_set is None:
            raise refusal(f"{self} is on no tiles until something uses it.", UndefinedValue)
        return self._tile_set

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def T_(self) -> Tensor:
        return self.transpose_()

    def transpose(self, permutation: Iterable[int] | None = None) -> Tensor:
        return popxl.ops.transpose(self, permutation)

    def transpose_(self, permutation: Iterable[int] | None = None) -> Tensor:
        return popxl.ops.transpose_(self, permutation)

    def reshape(self, shape: Sequence[int]) -> Tensor:
        return popxl.ops.reshape(self, shape)

    def reshape_(self, shape: Sequence[int]) -> Tensor:
        return popxl.ops.reshape_(self, shape)

    def flatten(self) -> Tensor:
        return popxl.ops.flatten(self)

    def flatten_(self) -> Tensor:
        return popxl.ops.flatten_(self)

    def detach(self) -> Tensor:
        return popxl.ops.detach(self)

    def detach_(self) -> Tensor:
        return popxl.ops.detach_(self)

    def diag(self) -> Tensor:
        if self.rank != 2:
            raise refusal(f"diag needs a matrix, not {self}.", ValueError)
        return popxl.ops.subsample(self.flatten(), [self.shape[1] + 1])

    def copy_to_ipu(self, destination: int, source: int | None = None) -> Tensor:
        return popxl.ops.ipu_copy(self, destination, source)

    def _ensure_tensor(self, value: TensorLike, dtype: dtypes.dtype | None = None) -> Tensor:
        if isinstance(value, Tensor):
            return value
        tensor = constant(value, dtype or self.dtype)
        if tensor.nelms == 0:
            raise refusal("The operand has no elements.", ValueError)
        return tensor

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __mod__, __rmod__ = _operator("fmod"), _operator("fmod", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)
    __and__, __rand__ = _operator("logical_and"), _operator("logical_and", reflected=True)
    __or__, __ror__ = _operator("logical_or"), _operator("logical_or", reflected=True)

    def __iadd__(self, other: TensorLike) -> Tensor:  # type: ignore[misc]
        popxl.ops.add_(self, self._ensure_tensor(other))
        return self

    def __pow__(self, other: TensorLike) -> Tensor:
        return popxl.ops.pow(self, other)

    def __rpow__(self, other: HostScalarTensor) -> Tensor:
        return popxl.ops.pow(constant(other), self)

    def __neg__(self) -> Tensor:
        return popxl.ops.negate(self)

    def __invert__(self) -> Tensor:
        return popxl.ops.logical_not(self)

    def __getitem__(self, key: Any) -> Tensor:
        return popxl.ops.indexing.subscript(self, key)

    def __len__(self) -> int:
        if not self.shape:
            raise refusal(f"{self} is a scalar, so it has no length.", ValueError)
        return self.shape[0]

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.id} {self.dtype} {self.shape}]"

    def __getattr__(self, name: str) -> Any:
        raise not_emulated(f"Tensor.{name}")

    __iter__ = None
    __contains__ = None
    # Makes `array + tensor` reach __radd__.
    __array_ufunc__ = None


class _HostBacked(Tensor):
    _data: np.ndarray

    def copy_to_ipu(self, dst: int, src: int) -> Tensor:  # type: ignore[override]
        return popxl.ops.ipu_copy(self, dst, src)


class Constant(_HostBacked):
    """A value compiled into the program."""


class Variable(_HostBacked):
    """A value that lasts from run to run, with a copy on the host."""

    _replica_grouping: ReplicaGrouping
    _retrieval_mode: str
    _remote: tuple[RemoteBuffer, int] | None = None
    _shards = 1

    @property
    def _memmap_arr(self) -> np.memmap | None:
        return self._data if isinstance(self._data, np.memmap) else None

    @property
    def replica_grouping(self) -> ReplicaGrouping:
        return self._replica_grouping

    @property
    def retrieval_mode(self) -> str:
        return self._retrieval_mode

    @property
    def shape_on_replica(self) -> tuple[int, ...]:
        return self.shape

    @property
    def shape_on_host(self) -> tuple[int, ...]:
        groups = self._replica_grouping.num_groups
        return self.shape if groups == 1 else (groups, *self.shape)


TensorByRef = NewType("TensorByRef", Tensor)


def constant(
    data: HostScalarTensor,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Constant:
    """Add a constant to the current graph."""
    array = to_numpy(data, dtype, downcast, True, log2_scale, nan_on_overflow)
    tensor = Constant._create(gcg(), TensorSpec(array.shape, dtypes.dtype.as_dtype(array)), name)
    tensor._data = array
    return tensor


def graph_input(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    by_ref: bool = False,
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """Add an input to the current graph. With `by_ref`, changes to it reach the caller."""
    graph = gcg()
    tensor = Tensor._create(graph, TensorSpec(tuple(shape), dtype, tuple(meta_shape or ())), name)
    graph._inputs.append(tensor)
    if by_ref:
        graph._by_ref_inputs.add(tensor)
    return tensor


def graph_output(t: Tensor) -> None:
    """Add an output to the current graph."""
    check_in_graph(gcg(), t)
    gcg()._outputs.append(t)


def check_in_graph(graph: Graph, *tensors: Any) -> None:
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise refusal(f"Expected a popxl.Tensor, not {type(tensor).__name__}.", TypeError)
        if tensor._graph is not graph:
            owner, user = (g.name or "the main graph" for g in (tensor._graph, graph))
            if tensor.ir is not graph.ir:
                owner = "another Ir"
            raise refusal(f"{tensor} belongs to {owner}, so {user} cannot use it.", ValueError)


__getattr__ = missing_names("popxl.tensor")
