"""Calls, loops, aliasing and ordering."""

import numpy as np
import pytest

from ipu_lm.emulator import popxl
from ipu_lm.emulator.popxl import ops


def by_reference(x: popxl.TensorByRef):
    x += 1


def by_value(x: popxl.Tensor):
    x += 1


def annotated_with_text(x: "popxl.TensorByRef"):
    x += 1


@pytest.mark.parametrize(
    ("function", "change"), [(by_reference, 1), (by_value, 0), (annotated_with_text, 0)]
)
def test_only_a_raw_tensor_by_ref_annotation_changes_the_caller(evaluate, function, change):
    def build(x):
        graph = popxl.gir().create_graph(function, x)
        assert ops.call(graph, x) == ()
        ops.repeat(graph, 3, x)
        return x

    assert evaluate(build, np.float32(0)) == 4 * change


def test_repeat_feeds_outputs_to_the_first_inputs(evaluate):
    def build(a, b, extra):
        graph = popxl.gir().create_graph(lambda x, y, z: (y, x + y + z), a, b, extra)
        return (*ops.repeat(graph, 3, a, b, extra), *ops.repeat(graph, 0, a, b, extra), a)

    assert evaluate(build, *np.int32([1, 2, 10])) == [25, 48, 1, 2, 1]


def test_only_plus_equals_is_in_place(evaluate):
    def build(x):
        alias = x
        alias += 1
        alias *= 10
        alias -= 1
        return x, alias

    assert evaluate(build, np.int32(1)) == [2, 19]


def test_views_share_memory_and_copies_do_not(evaluate):
    def build(x, y):
        copy, early_view = x.reshape((4,)), x.reshape_((4,))
        column = ops.slice_(x.T_, 1, 2)
        column += 10
        joined = ops.concat_([early_view, y])
        joined += 100
        return x, y, early_view, copy

    x, y, early_view, copy = evaluate(build, np.int32([[1, 2], [3, 4]]), np.int32([5]))
    assert x.reshape(-1).tolist() == early_view.tolist() == [101, 112, 103, 114]
    assert (y.tolist(), copy.tolist()) == ([105], [1, 2, 3, 4])


def test_unordered_uses_of_separate_parts_are_no_race(evaluate):
    def build(x):
        buffer = popxl.remote_buffer((1,), popxl.int32, 2)
        halves = [ops.add_(ops.slice_(x, i, i + 1), popxl.constant(i + 1)) for i in range(2)]
        for entry, half in enumerate(halves):
            ops.remote_store(buffer, entry, half)
        return halves

    assert evaluate(build, np.int32([0, 0]), ordered=False) == [1, 2]


def test_an_unordered_block_keeps_its_place_in_a_sequence(evaluate):
    def build(x):
        x += 1
        with popxl.in_sequence(False):
            doubled, tripled = x * 2, x * 3
        x += 1
        return doubled, tripled, x

    assert evaluate(build, np.int32(0)) == [2, 3, 2]


def test_replicas_may_take_different_branches(evaluate):
    def build(x):
        ir = popxl.gir()
        branches = ir.create_graph(ops.negate, x), ir.create_graph(lambda t: t * 10, x)
        return ops.conditional(ops.greater(x, popxl.constant(1)), *branches, [x], [x])[0]

    assert evaluate(build, np.int32([2, 1, 3, 0]), replicas=4).tolist() == [-2, 10, -3, 0]


def test_autodiff_appends_activations_even_to_earlier_calls():
    ir = popxl.Ir()
    with ir.main_graph:
        x = popxl.variable([1.0])
        graph = ir.create_graph(lambda a, b: ops.exp(a) * b, x, x)
        site = ops.call_with_info(graph, x, x)
        info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[::-1])
    result, activation = graph.outputs
    assert len(site.outputs) == 2
    assert info.outputs == graph.inputs[::-1]
    assert [(c.connection_type.name, c.fwd_tensor) for c in info.expected_inputs] == [
        ("FwdGrad", result),
        ("Fwd", graph.inputs[1]),
        ("Fwd", activation),
        ("Fwd", result),  # The SDK's gradient of a product asks for this too.
    ]


def test_lists_of_tensors_become_inputs_and_dicts_do_not():
    ir = popxl.Ir()
    spec = popxl.TensorSpec((2,), popxl.float32)
    graph = ir.create_graph(
        lambda pair, table, **named: None, [spec, spec], {"a": spec}, extra=spec
    )
    assert list(graph.inputs_by_name) == ["pair_0", "pair_1", "extra"]


def test_tensors_move_between_ipus_and_tile_sets(evaluate):
    def build(x):
        moved = ops.io_tile_copy(x)
        assert (x.tile_set, moved.tile_set) == ("compute", "io")
        there = ops.io_tile_copy(moved).copy_to_ipu(1)
        with popxl.ipu(1):
            return there + 1

    assert evaluate(build, np.int32(1), numIOTiles=32) == 2
