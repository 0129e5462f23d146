"""What the tests add to the stand-ins for the SDK's compiled parts, and read back from them."""

import importlib

import numpy as np
import torch
from torch.utils._pytree import tree_map

from ipu_lm.program.target import IpuOptions

# PopART's stand-in remarks on these, but its source has nothing against them. It would fold other
# operations on constants, whose values the executable cache then misses.
HARMLESS_NOTES = ("unused input", "all-constant op Greater")
# PopTorch's tracer deals with these itself, so its table of handlers lacks them.
TRACERS_OWN = {"_to_copy", "alias", "empty"}
# Where the tracer widens an index, just to infer the result's type (TypeInferenceHandler.cpp).
INDEX_POSITIONS = {"gather": 2, "scatter": 2, "scatter_add": 2, "index": 1, "nll_loss_forward": 1}


class _MatchesInit(type):
    def __instancecheck__(cls, operation):
        return operation.type == "Init"


class PopartStandIn:
    """The stand-in under PopXL. It builds the graphs, and a run leaves the variables alone."""

    added_by_an_update = 0

    def __init__(self, tables):
        self.execution, self.ipu_options = (
            {"layers_per_phase": 1},
            IpuOptions(io_tiles=32, half_partials=True),
        )
        self._ir = importlib.import_module("popart._internal.ir")
        self._ir.Options.convolutionOptions = {}
        # `io_tile_exchange` tells these from the transfers, which it checks were merged into one.
        self._ir.op.InitOp = _MatchesInit("InitOp", (), {})
        self._known_rules, self._ir.infer = self._ir.infer, self._infer
        # It would walk the stack for every operation.
        importlib.import_module("popxl.context").get_source_location = lambda offset: None

    def _infer(self, kind, inputs, args, kwargs):
        """Add rules from willow's op/ folder. Without one, a result is like the first input."""
        info, types = self._ir.TensorInfo, self._ir.DataType
        if kind in ("Conv", "Fmod"):
            assert inputs[0].t == inputs[1].t, f"{kind} of mixed types: {inputs}"
        if kind in ("Conv", "CumSum", "Nll"):
            assert inputs[0].t in self._ir.F, f"{kind} of {inputs[0]}"
        if kind == "Conv":
            return [info(inputs[0].t, convolved_shape(inputs[0].s, inputs[1].s, *args[2:6]))]
        if kind == "Fmod":
            return [info(inputs[0].t, np.broadcast_shapes(inputs[0].s, inputs[1].s))]
        if kind == "Nll":
            probabilities, labels = inputs
            assert labels.s == probabilities.s[:-1]
            assert labels.t in self._ir.I
            per_label = kwargs["reduction"] is self._ir.popart.ReductionType.NoReduction
            return [info(probabilities.t, labels.s if per_label else ())]
        if kind == "GroupNorm":
            data, weight, bias = inputs
            assert (data.t, data.s[1:2]) == (weight.t, weight.s) == (bias.t, bias.s)
            statistic = info(data.t, [data.s[0] * args[1]])
            return [data, statistic, statistic]
        if kind == "TopK":
            shape = list(inputs[0].s)
            shape[kwargs["axis"]] = kwargs["k"]
            return [info(inputs[0].t, shape), info(types.INT32, shape)]
        if kind == "ConcatInplace":
            args = (None, *args)  # It alone takes no operator id.
        if kind in ("ReshapeInplace", "SliceInplace", "TransposeInplace", "ConcatInplace"):
            kind = kind[: -len("Inplace")]  # A view has the shape of the copy.
        return self._known_rules(kind, inputs, args, kwargs)

    def forget_programs(self):
        self._ir.NOTES.clear()
        self._ir.RECORD.clear()

    def check_programs(self):
        assert any(operation.startswith("MatMul") for operation in self._ir.RECORD)
        faults = [note for note in self._ir.NOTES if not note.startswith(HARMLESS_NOTES)]
        assert not faults, faults


def convolved_shape(data, kernel, strides, padding, dilations, groups):
    """PopART's padding lists the start of every axis, and then every end."""
    assert data[1] == kernel[1] * groups
    assert len(strides) == len(dilations) == len(data) - 2
    padded = np.reshape(padding, (2, len(strides))).sum(0) + data[2:]
    reach = (np.array(kernel[2:]) - 1) * dilations + 1
    return [data[0], kernel[0], *((padded - reach) // strides + 1)]


class PoptorchStandIn:
    """The stand-in under PopTorch. An update adds 1 to every weight and moment."""

    added_by_an_update = 1

    def __init__(self, tables):
        self.execution = {"pipeline_stages": 2, "micro_batch_size": 1}
        self.ipu_options = IpuOptions()
        self._handled = set((tables / "poptorch-aten-ops.txt").read_text().split())
        self._core = importlib.import_module("poptorch.poptorch_core")

        class Tracer(self._core.Rec):
            """The stand-in's tracer, with the real one's 32-bit integers."""

            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                args, position = list(args), INDEX_POSITIONS.get(function.overloadpacket.__name__)
                if position:
                    args[position] = recast(args[position], torch.int32, torch.int64)
                result = super().__torch_dispatch__(function, types, args, kwargs)
                return recast(result, torch.int64, torch.int32)

        self._core.Rec = Tracer

    def forget_programs(self):
        self._core.OPS.clear()

    def check_programs(self):
        traced = {name for name, *_ in self._core.OPS if "::" not in name}
        assert traced & {"mm", "addmm"}
        unhandled = {name for name in traced - TRACERS_OWN if f"aten::{name}" not in self._handled}
        assert not unhandled, unhandled
        # PopTorch's Python adds this one itself.
        assert self._core.LAST["unknown"] == ["ipuof_configs"]


def recast(tensors, old, new):
    """Change the type of those tensors that are on the device, for which `meta` stands."""

    def convert(value):
        matches = torch.is_tensor(value) and value.is_meta and value.dtype == old
        return value.to(new) if matches else value

    return tree_map(convert, tensors)


STAND_INS = {"popxl": PopartStandIn, "poptorch": PoptorchStandIn}
