"""The private interfaces that popxl-addons uses, driven by small transforms of our own."""

import importlib
import sys

import numpy as np
import pytest

from ipu_lm import emulator
from ipu_lm.emulator import launch, popxl
from ipu_lm.emulator.addons_ops import BINDINGS
from ipu_lm.emulator.popart import popart_exception
from ipu_lm.emulator.popart._internal import ir as _ir
from ipu_lm.emulator.popxl import context, ops
from ipu_lm.emulator.popxl.transforms import GradGraphInfo, autodiff

PAIR = popxl.TensorSpec((2,), popxl.float32)


def pair(*values):
    return np.array(values, np.float32)


def test_operations_have_poparts_classes_and_reach_a_hook():
    graph, seen = popxl.Ir().create_empty_graph(), []
    with graph:
        x = popxl.graph_input((2, 2), popxl.float32)
        handle = graph.register_op_created_hook(seen.append)
        y = x @ x - x
        graph.remove_op_created_hook(handle)
        ops.sin(y)
    product, difference, sine = graph._pb_graph.getOps()
    assert seen == [product, difference]
    assert [type(op) for op in (product, difference)] == [_ir.op.MatMulOp, _ir.op.SubtractOp]
    assert [op.opType() for op in seen] == ["MatMul", "Sub"]
    assert y._pb_tensor.getProducer() == difference
    assert y._pb_tensor.consumers.getOps() == [sine]
    assert not hasattr(sine, "setAvailableMemoryProportion")
    with pytest.raises(NotImplementedError, match="SinOp is not emulated"):
        _ir.op.SinOp  # noqa: B018


def counter_in_streaming_memory():
    """A counter that is loaded with the weights, and stored when they are fetched."""
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        buffer = popxl.remote_buffer((2,), popxl.float32)
        variable = popxl.remote_variable(pair(1, 2), buffer)
        with context._execution_context(_ir.ExecutionContext.WeightsFromHostFragment):
            counter = ops.remote_load(buffer, 0)
        with context._execution_context(_ir.ExecutionContext.WeightsToHostFragment):
            ops.remote_store(buffer, 0, counter)
        view = counter.reshape_((1, 2))
        view += 10
        ops.add_(counter, counter * 1)
    return ir, variable


def after_runs(ir, variable, runs):
    with popxl.Session(ir, "ipu_hw") as session:
        for _ in range(runs):
            session.run()
    return session.get_tensor_data(variable).tolist()


def test_operations_can_run_with_the_upload_and_the_fetch():
    assert after_runs(*counter_in_streaming_memory(), runs=2) == [64, 68]


def test_a_graph_cloned_into_a_loop_does_what_several_runs_would():
    ir, variable = counter_in_streaming_memory()
    main, body = ir.main_graph, ir.create_empty_graph()
    inner, arguments, clones = {}, {}, {}
    for op in main._pb_graph.getOpSchedule():
        clone = op.cloneIntoGraph(body._pb_graph)
        for index, operand in op.getInputIndexMap().items():
            if operand not in inner:
                outer = popxl.Tensor._from_pb_tensor(operand)
                with body:
                    inner[operand] = popxl.graph_input(**outer.spec, by_ref=True)
                arguments[inner[operand]] = outer
            clone.connectInTensor(index, inner[operand].id)
        for index, result in op.getOutputIndexMap().items():
            clone.createAndConnectOutTensor(index, "result")
            inner[result] = clone.outTensor(index)
        clone.setup()
        clones[op] = [clone]
    with main:
        loop = ops.repeat_with_info(body, 2, inputs_dict=arguments)
    main._pb_graph.topoCons().transferToSubgraph(loop._op, clones, True)
    for op in clones:
        op.disconnectAllInputs()
        op.disconnectAllOutputs()
        main._pb_graph.eraseOp(op.id)
    assert after_runs(ir, variable, runs=1) == [64, 68]


def test_a_result_whose_operation_was_erased_is_refused(evaluate):
    def build(x):
        y = ops.sin(x)
        popxl.gcg()._pb_graph.eraseOp(y._pb_tensor.getProducer().id)
        return y

    with pytest.raises(popart_exception, match=r"nothing in .* makes it"):
        evaluate(build, pair(1, 2))


def test_a_finished_loop_can_gain_an_input_and_carry_another_result(evaluate):
    def build(x, total):
        graph = popxl.gir().create_graph(lambda x: x, x)
        site = ops.repeat_with_info(graph, 3, x)
        loop, wrapper = site._op, site.called_graph
        (call,) = wrapper._pb_graph.getOps()
        with graph, popxl.in_sequence():
            inner_total = popxl.graph_input(**PAIR)
            inner_total += graph.inputs[0]
            doubled = graph.inputs[0] * 2
        written = inner_total._pb_tensor.modifiedRegionsByOps(graph._pb_graph.getOps())
        index, passed = loop.getNumExplicitInputs(), wrapper._create_tensor_id("total")
        loop.addLoopInput(index, total.id, passed, False)
        loop.addModified(index, written)
        call.connectInTensor(1, passed)
        call.addModified(1, written)
        graph._pb_graph.markAsOutput(doubled.id)
        call.createAndConnectOutTensor(1, wrapper._create_tensor_id("doubled"))
        loop.addLoopOutput(0, loop.outId(0), call.outId(1), True)
        return site.outputs[0], total

    x, total = evaluate(build, pair(1, 3), pair(0, 100))
    assert (x.tolist(), total.tolist()) == ([8, 24], [1 + 2 + 4, 100 + 3 + 6 + 12])


def test_a_hand_made_gradient_graph_serves_autodiff(evaluate):
    def build(x):
        ir, kinds = popxl.gir(), _ir.ExpectedConnectionType
        square = ir.create_graph(lambda x: x * x, x)
        square._pb_graph.setCanBeRecursivelyAutodiffed(False)
        outer = ir.create_graph(lambda x: ops.call(square, x + 1), x)
        with pytest.raises(popart_exception, match="called_graphs_grad_info"):
            autodiff(outer)
        # The activation comes first, and the slope is wrong so that its use shows.
        backward = ir.create_graph(lambda x, grad: grad * x * 5, x, x)
        operand, result = square.inputs[0].id, square.outputs[0].id
        described = _ir.BwdGraphInfo(
            backward._pb_graph.id,
            [
                _ir.ExpectedConnection(operand, kinds.Fwd),
                _ir.ExpectedConnection(result, kinds.FwdGrad),
            ],
            [_ir.ExpectedConnection(operand, kinds.FwdGrad)],
        )
        known = {square: GradGraphInfo._from_pb(ir._pb_ir, square._pb_graph, described)}
        info = autodiff(outer, called_graphs_grad_info=known)
        activations = info.inputs_dict(ops.call_with_info(outer, x))
        return ops.call(info.graph, popxl.constant(pair(1, 10)), inputs_dict=activations)[0]

    assert evaluate(build, pair(1, 2)).tolist() == [10, 150]


def test_removing_outputs_by_their_old_indices_leaves_the_first():
    graph = popxl.Ir().create_graph(lambda *inputs: inputs, *[PAIR] * 4)
    for index in 1, 2, 3:
        graph._pb_graph.removeOutput(index)
    assert graph.outputs == graph.inputs[:1]


def custom(module, *arguments):
    """Add a C++ operation the way that its Python wrapper would."""
    (op_class,) = BINDINGS[f"{module}_binding"].values()
    tensors = [each for each in arguments if isinstance(each, popxl.Tensor)]
    ids, attributes = {n: t.id for n, t in enumerate(tensors)}, arguments[len(tensors) :]
    settings = context.get_current_context()._get_op_settings(module)
    op = op_class.createOpInGraph(popxl.gcg()._pb_graph, ids, {0: "out"}, *attributes, settings)
    return popxl.Tensor._from_pb_tensor(op.outTensor(0))


def test_the_stand_ins_for_cpp_operations_match_numpy(evaluate):
    def build(x):
        shard = custom("replicated_reduce_scatter_strided", x, "mean", 2, 2, True)
        assert shard.meta_shape == (2, 3)
        whole = custom("replicated_all_gather_strided", shard, 2, 2)
        total = custom("replicated_all_reduce_strided", x, "add", 1, 2, False, False)
        with pytest.raises(popart_exception, match="takes add or mean"):
            custom("replicated_all_reduce_strided", x, "max", 1, 2, False, False)
        return whole, total, custom("grad_reduce_square_add", x, popxl.constant(0.25))

    x = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    whole, total, squares = evaluate(build, x, replicas=4)
    np.testing.assert_array_equal(whole, ((x + x[[2, 3, 0, 1]]) / 2).reshape(4, 6))
    np.testing.assert_array_equal(total, x + x[[1, 0, 3, 2]])
    np.testing.assert_array_equal(squares, (x**2).sum((1, 2)) / 4)


@pytest.mark.parametrize(
    ("identical", "result", "gradient"),
    [
        ((False, False), [3, 3], [3, 3]),
        ((True, False), [1, 2], [3, 3]),
        ((False, True), [3, 3], [1, 2]),
    ],
)
def test_a_tensor_parallel_sum_skips_the_side_said_to_agree(evaluate, identical, result, gradient):
    def build(x):
        group = popxl.gir().replica_grouping()._pb_replica_grouping
        graph = popxl.gir().create_graph(
            lambda x: custom("replicated_all_reduce_TP", x, "add", group, *identical), x
        )
        backward, ir = autodiff(graph).graph, popxl.gir()._pb_ir
        ir.setPatterns(_ir.patterns.Patterns(level))
        for each in ir.getAllGraphs():
            ir.applyPreAliasPatterns(each)
        return *ops.call(graph, x), *ops.call(backward, x)

    level = _ir.patterns.PatternsLevel.Default
    assert [each.tolist() for each in evaluate(build, pair(1, 2), replicas=2)] == [result, gradient]
    level = _ir.patterns.PatternsLevel.Minimal
    if any(identical):
        with pytest.raises(popart_exception, match="only after apply_pre_alias_patterns"):
            evaluate(build, pair(1, 2), replicas=2)


def test_an_exchange_may_load_one_entry_of_a_buffer_while_it_stores_another(evaluate):
    def build(x, source, target):
        buffer = popxl.remote_buffer((2,), popxl.float32, entries=2)
        ops.remote_store(buffer, 0, x)
        doubled = ops.io_tile_copy(x * 2)
        with popxl.transforms.io_tile_exchange():
            loaded = ops.remote_load(buffer, source)
            ops.remote_store(buffer, target, doubled)
        return loaded

    assert evaluate(build, pair(1, 2), np.int32(0), np.int32(1), numIOTiles=32).tolist() == [1, 2]
    with pytest.raises(popart_exception, match="Two transfers of one exchange use entry 0"):
        evaluate(build, pair(1, 2), np.int32(0), np.int32(0), numIOTiles=32)


def test_adam_keeps_and_corrects_a_float16_first_moment_in_float16(evaluate):
    def build(gradient, square, weight):
        step, mean = ops.init((), popxl.float32), ops.init((2,), popxl.float16)
        ops.var_updates.accumulate_moving_average_(mean, gradient, 0.9)
        return ops.var_updates.adam_updater(mean, square, weight, step, 1.0, 0.9, 0.0, 0.0)

    gradient, tenth = pair(0.4967, -0.2342), np.float16(0.1)
    update = evaluate(build, gradient, pair(1, 1), pair(0, 0))
    np.testing.assert_array_equal(update, gradient.astype(np.float16) * tenth / tenth)


def test_the_fused_loss_flattens_its_labels_and_the_plain_one_does_not(evaluate):
    probs, labels = np.float32([[0.5, 0.5], [0.25, 0.75]]), np.int32([[0], [0]])
    loss, _ = evaluate(ops.nll_loss_with_softmax_grad, probs, labels)
    assert loss == pytest.approx(np.log(8) / 2)
    with pytest.raises(popart_exception, match="all but the last axis"):
        evaluate(ops.nll_loss, probs, labels)


def test_float8_can_be_named_but_not_held(evaluate):
    with pytest.raises(NotImplementedError, match="float8_143 is not emulated"):
        evaluate(lambda x: ops.init((2,), popxl.float8_143), pair(1, 2))


def test_cpp_modules_import_as_stand_ins_or_are_refused(tmp_path, monkeypatch):
    folder = tmp_path / "popxl_addons" / "ops"
    folder.mkdir(parents=True)
    for name in "grad_reduce_square_add_binding", "rotary_binding":
        (folder / f"{name}.cpp").write_text("// cppimport\n")
    monkeypatch.setattr(sys, "meta_path", sys.meta_path[:])
    monkeypatch.setattr(launch, "_is_usable", lambda package: False)
    monkeypatch.syspath_prepend(tmp_path)
    emulator.install()
    try:
        importlib.import_module("cppimport.import_hook")
        binding = importlib.import_module("popxl_addons.ops.grad_reduce_square_add_binding")
        assert callable(binding.GradReduceSquareAddOp.createOpInGraph)
        with pytest.raises(ImportError, match=r"rotary_binding\.cpp is not emulated"):
            importlib.import_module("popxl_addons.ops.rotary_binding")
    finally:
        for name in [
            name for name in sys.modules if name.startswith(("cppimport", "popxl_addons"))
        ]:
            del sys.modules[name]
