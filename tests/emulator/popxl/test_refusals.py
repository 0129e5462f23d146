"""Each case breaks one rule of the SDK, and must be told so with its own line."""

import functools
import re

import numpy as np
import pytest

from ipu_lm.emulator import popxl
from ipu_lm.emulator.popxl import constant, ops
from ipu_lm.emulator.popxl.ops import collectives, var_updates


def graph_of(function, *arguments):
    return popxl.gir().create_graph(function, *arguments)


def differentiate(function, *arguments):
    popxl.transforms.autodiff(graph_of(function, *arguments))


def half(x):
    return ops.cast(x, popxl.float16)


def field(x):
    return x.reshape((1, 2, 3))


def buffer_for(x, entries=2):
    return popxl.remote_buffer(x.shape, x.dtype, entries)


def shard(x):
    return collectives.replica_sharded_slice(x)


def on_second_ipu(x):
    with popxl.ipu(1):
        return -x


def on_io_tiles(x):
    with popxl.io_tiles():
        return -x


def increment(x: popxl.TensorByRef):
    x += 1


def store_then_load(x, offset):
    buffer = buffer_for(x)
    ops.remote_store(buffer, offset, x)
    return ops.remote_load(buffer, 0)


def store_in_subgraph_then_load(x):
    buffer = buffer_for(x)
    ops.call(graph_of(lambda t: ops.remote_store(buffer, 0, t), x), x)
    return ops.remote_load(buffer, 0)


def load_twice(x):
    stream = popxl.h2d_stream((), popxl.int32)
    return ops.host_load(stream) - ops.host_load(stream)


def shared_time_step(x):
    step = popxl.variable(0.0)
    return [var_updates.adam_updater(x, x, None, step, 0, 0.9, 0.9) for _ in range(2)]


def collective_in_one_branch(x):
    branches = graph_of(collectives.replicated_all_reduce, x), graph_of(ops.negate, x)
    return ops.conditional(ops.greater(x[0, 0], constant(0.0)), *branches, [x], [x])


def given_twice(x):
    graph = graph_of(ops.negate, x)
    ops.call(graph, x, inputs_dict={graph.inputs[0]: x})


SEED = functools.partial(constant, [1, 2], popxl.uint32)

# A function of a float32 tensor of the shape (2, 3), and part of the message that it earns.
BROKEN_RULES = [
    # Types and shapes
    (lambda x: popxl.bfloat16, "not emulated"),
    (lambda x: ops.cast(x, popxl.int64), "use 32 bits"),
    (lambda x: -constant(np.ones(2), downcast=False), "use 32 bits"),
    (lambda x: x + half(x), "cannot mix dtypes"),
    (lambda x: x * half(x), "cannot mix dtypes"),
    (lambda x: x @ half(x).T, "cannot mix dtypes"),
    (lambda x: ops.where(constant(True), x, half(x)), "cannot mix dtypes"),
    (lambda x: x**2, "cannot mix dtypes"),
    (lambda x: half(x) ** 2.0, "cannot mix dtypes"),
    (lambda x: ops.add(x, 1.0), "Expected a popxl.Tensor"),
    (lambda x: x + x.T, "cannot broadcast"),
    (lambda x: ops.add_(x[0], x), "does not fit"),
    (lambda x: x[None], "Index with"),
    (lambda x: x[..., 0], "None or ..."),
    (lambda x: x[-1], "Cannot squeeze"),
    (lambda x: x.reshape(6), "one tuple or list"),
    (lambda x: x.reshape((0, 3)), "positive sizes"),
    (lambda x: x.reshape((4, -1)), "Cannot reshape"),
    (lambda x: ops.split(x, 2, axis=1), "Cannot split"),
    # Graphs
    (lambda x: graph_of(lambda t: t + x, x), "belongs to the main graph"),
    (lambda x: graph_of(lambda: popxl.variable(1)), "only in the main graph"),
    (on_second_ipu, "is on IPU 0"),
    (lambda x: x + ops.io_tile_copy(x), "different tile sets"),
    (on_io_tiles, "numIOTiles is 0"),
    (lambda x: graph_of(functools.partial(ops.negate), x), "a function or a Module"),
    (lambda x: graph_of(lambda items: None, [x, 1]), "mixes tensors"),
    (lambda x: graph_of(lambda t: {"out": t}, x), "returns None or Tensors"),
    (lambda x: ops.call(graph_of(ops.add, x, x), x), "Not enough inputs"),
    (lambda x: ops.call(graph_of(ops.negate, x), x, x), "takes 1 inputs"),
    (lambda x: ops.call(graph_of(ops.negate, x), x.T), "takes TensorSpec"),
    (lambda x: ops.call(graph_of(ops.negate, x[0]), shard(x)), "meta_shape=(2, 3)"),
    (given_twice, "given twice"),
    (lambda x: ops.repeat(graph_of(lambda t: (t, t), x), 2, x), "more outputs than inputs"),
    (lambda x: ops.repeat(graph_of(ops.transpose, x), 2, x), "cannot be fed"),
    (lambda x: ops.repeat(graph_of(ops.add, x, x), 2, x, x), "one tensor twice"),
    (lambda x: ops.add_(constant(1.0), x[0, 0]), "overwrite the constant"),
    (lambda x: ops.host_store(popxl.d2h_stream((6,), x.dtype), x), "does not match"),
    (lambda x: ops.host_store(popxl.d2h_stream(x.shape, popxl.half), x), "does not match"),
    # Ordering
    (lambda x: (-x, ops.relu_(x)), "nothing orders them"),
    (lambda x: (ops.relu_(x), -x), "nothing orders them"),
    (lambda x: (ops.relu_(x.T_), -ops.slice_(x, 0, 1)), "nothing orders them"),
    (lambda x: (*ops.call(graph_of(increment, x), x), -x), "nothing orders them"),
    (lambda x: store_then_load(x, 0), "nothing orders them"),
    (lambda x: store_then_load(x, popxl.variable(0)), "nothing orders them"),
    (store_in_subgraph_then_load, "nothing orders them"),
    (load_twice, "nothing orders them"),
    (shared_time_step, "nothing orders them"),
    # Autodiff
    (lambda x: differentiate(ops.gather, x, constant([0])), "No gradient reaches"),
    (lambda x: differentiate(ops.detach, x), "No gradient reaches"),
    (lambda x: differentiate(ops.argmax, x), "No gradient reaches"),
    (lambda x: differentiate(ops.cast, constant(1), popxl.float32), "No gradient reaches"),
    (lambda x: differentiate(ops.relu_, x), "writes in place"),
    (lambda x: differentiate(lambda t: ops.call(graph_of(ops.relu_, t), t), x), "writes in place"),
    (lambda x: differentiate(lambda t: ops.repeat(graph_of(ops.exp, t), 2, t), x), "for repeat"),
    (lambda x: differentiate(lambda t: t + ops.scaled_add(t, t), x), "for scaled_add"),
    (lambda x: differentiate(collectives.replicated_all_reduce, x), "for replicated_all_reduce"),
    (lambda x: differentiate(ops.ipu_copy, x, 1, 0), "for ipu_copy"),
    (lambda x: differentiate(ops.greater, x, x), "for greater"),
    (lambda x: differentiate(ops.logical_not, constant(True)), "for logical_not"),
    # Remote memory and replicas
    (lambda x: buffer_for(x, entries=0), "at least one entry"),
    (lambda x: ops.remote_store(buffer_for(x), 0, half(x)), "does not fit a buffer"),
    (lambda x: ops.remote_store(buffer_for(x), 0, x.T), "does not fit a buffer"),
    (lambda x: ops.remote_store(buffer_for(x), constant([0, 1]), x), "a single number"),
    (lambda x: ops.remote_store(buffer_for(x), 2, x), "has no entry 2"),
    (lambda x: store_then_load(x, 1), "Nothing has been stored"),
    (lambda x: -popxl.remote_variable(np.ones((2, 3)), buffer_for(x)), "through ops.remote_load"),
    (lambda x: popxl.remote_replica_sharded_variable(np.ones(9), buffer_for(x)), "do not fit"),
    (
        lambda x: popxl.variable(np.ones(3), replica_grouping=x.ir.replica_grouping(2)),
        "2 replica groups",
    ),
    (lambda x: shard(x) + shard(x.T), "meta shapes"),
    (lambda x: collectives.replicated_all_reduce(x, "mul"), "computes the mean"),
    (lambda x: collectives.replicated_all_gather(shard(x), x.ir.replica_grouping()), "is an int"),
    (collective_in_one_branch, "would hang"),
    # Operators and optimisers
    *[
        (lambda x, name=name: getattr(ops, name), "not emulated")
        for name in ("sigmoid", "erf", "log_softmax", "nll_loss_with_softmax", "roi_align")
    ],
    (lambda x: ops.conv(field(x), field(x)), "needs 1 numbers as its stride"),
    (lambda x: ops.conv(field(x), field(x), (), (-1, 1), ()), "negative padding"),
    (lambda x: ops.conv(field(x), field(x)[:, :1], (), (), ()), "does not fit the channels"),
    (lambda x: ops.conv(field(x), half(field(x)), (), (), ()), "cannot mix dtypes"),
    (lambda x: ops.conv(field(x), field(x), (), (), (2,)), "larger than the padded field"),
    (lambda x: ops.conv(field(x), field(x), (), (), (2,), 1, "same_upper"), "ignore dilation"),
    (lambda x: ops.conv_transpose(field(x)[:, :1], field(x), dilation=(2,)), "no dilation"),
    (
        lambda x: differentiate(lambda a: ops.conv_transpose(a[:, :1], a), field(x)),
        "no gradient for conv_transpose",
    ),
    (lambda x: ops.cumsum(constant([1, 2])), "needs floating-point"),
    (lambda x: ops.max_pool(field(x), (2, 2)), "rank of the field"),
    (lambda x: ops.max_pool(field(x), (2,), dilation=(2,)), "cannot compute them"),
    (lambda x: ops.max_pool(field(x), (2,), storage_order="column"), "storage order"),
    (lambda x: ops.average_pool(field(x), (1,), (3,), ceil_mode=True), "nothing but padding"),
    (lambda x: ops.layer_norm(x.reshape((1, 2, 3)), x[0], x[0]), "channels are axis 1"),
    (lambda x: ops.layer_norm(x[0], x[0], x[0]), "channels are axis 1"),
    (lambda x: ops.layer_norm(x, None, None), "Expected a popxl.Tensor"),
    (lambda x: ops.nll_loss(x, x[:, 0]), "integer indices"),
    (lambda x: ops.nll_loss(x, constant([0, 1, 1])), "all but the last axis"),
    (lambda x: ops.nll_loss(x, constant([0, -100])), "index -100 is outside"),
    (lambda x: ops.gather(x, constant([2])), "index 2 is outside"),
    (lambda x: ops.gather(x, constant([-1])), "index -1 is outside"),
    (lambda x: ops.dynamic_slice(x, constant([2]), [1], [2], True), "index 2 is outside"),
    (lambda x: constant(1) / constant(0), "division by zero"),
    (lambda x: ops.dropout(x, constant([1, 2]), 0.1), "A seed is a uint32"),
    (lambda x: ops.dropout(x, SEED(), 1.0), "below 1"),
    (lambda x: var_updates.adam_updater(x, x, weight_decay=0.1), "needs the weight"),
    (lambda x: var_updates.adam_updater(x, x, time_step=x[0, 0]), "needs beta1"),
    (lambda x: var_updates.adam_var_update(x, x, x[0, 0], x[0, 0], 0.1, 0.0), "other than 0"),
    (lambda x: ops.scaled_add(x, x[0]), "does not broadcast"),
    (lambda x: ops.scaled_add(x, x, a=x[0, 0]), "two numbers, two tensors"),
    (lambda x: ops.scaled_add_(x, x, a=0.5, b=x[0, 0]), "or a tensor b alone"),
    (lambda x: setattr(x.ir._pb_ir.getSessionOptions(), "numIoTiles", 32), "not emulated"),
    (lambda x: setattr(x.ir._pb_ir.getSessionOptions(), "numIOTiles", "32"), "takes int"),
]


@pytest.mark.parametrize(("build", "message"), BROKEN_RULES, ids=[m for _, m in BROKEN_RULES])
def test_breaking_a_rule_names_the_line(evaluate, build, message):
    data = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    with pytest.raises(Exception, match=re.escape(message)) as caught:
        evaluate(build, data, replicas=2, ordered=False)
    assert re.search(r"\(at .*test_refusals\.py:\d+\)$", str(caught.value))


def test_python_protocols_that_tensors_lack():
    with popxl.Ir().main_graph:
        x = constant([1.0])
        assert (x == constant([1.0])) is False
        for attempt in (list, lambda t: t < t, lambda t: t > 0):
            with pytest.raises(TypeError):
                attempt(x)


def test_host_data_narrows_unless_told_otherwise():
    with popxl.Ir().main_graph:
        assert constant(np.ones(1, np.int64)).dtype is popxl.int32
        assert constant(1.0).dtype is popxl.float32
        assert constant(1.0, popxl.float64).dtype is popxl.float64


def test_sharding_needs_replicas():
    with popxl.Ir().main_graph, pytest.raises(ValueError, match="more than one replica"):
        popxl.replica_sharded_variable(np.ones(4))
