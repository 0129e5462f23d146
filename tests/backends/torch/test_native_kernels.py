"""The C kernels against the functions that they stand in for, computed in float64."""

import logging
import math
import platform
import shutil

import pytest
import torch
from torch import nn
from torch.nn import functional

import graphs
from graphs.attention import PackedAttention
from graphs.encoder import EncoderConfig, EncoderLayer
from ipu_lm.backends.torch.kernels import (
    PORTABLE_KERNELS,
    best_cpu_kernels,
    library,
    losses,
    product,
)
from ipu_lm.core.cpu import Cpu
from tests.backends.torch import arm
from tests.backends.torch.kernel_support import (
    NEEDS_COMPILER,
    Calling,
    WithKernels,
    assert_same,
    backward_names,
    results,
)

pytestmark = NEEDS_COMPILER
native = WithKernels

# Around the sizes of a vector, a tile and a chunk.
LENGTHS = [1, 2, 7, 8, 9, 15, 16, 17, 31, 32, 33, 64, 97]


@pytest.fixture
def rebuilt(tmp_path, monkeypatch):
    """The next use builds the library again, in an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    library.load.cache_clear()
    yield tmp_path / "ipu-lm/kernels"
    library.load.cache_clear()


def segments(lengths):
    return torch.arange(1, len(lengths) + 1).repeat_interleave(torch.tensor(lengths)).unsqueeze(0)


def random_layer(width=24, heads=2, dropout=0.0, attention_dropout=0.0, **options):
    rates = {"dropout": dropout, "attention_dropout": attention_dropout}
    layer = EncoderLayer(EncoderConfig(1, width, 1, heads, 3 * width + 1, **rates, **options))
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=1 if parameter.ndim == 1 else 2 / math.sqrt(width))
    return layer


@pytest.fixture
def own_product(monkeypatch):
    """Whichever route this CPU would take."""
    monkeypatch.setattr(product, "uses_own_kernel", lambda dtype: True)


def assert_right_product(rows, depth, columns, dtype):
    """Small whole numbers make every sum exact, so that no tolerance hides a missing term."""
    left, right, other = (
        torch.randint(-3, 4, shape).to(dtype)
        for shape in ((rows, depth), (depth, columns), (rows, columns))
    )
    exact = left.double() @ right.double() + other[0]
    for first in left, left.t().contiguous().t():
        for second in right, right.t().contiguous().t():
            assert torch.equal(product.product(first, second, other[0]), exact.to(dtype))
    more = other[:, :3], right[:1].expand(len(other[0, :3]), -1)
    extended = exact + more[0].double() @ more[1].double()
    assert torch.equal(product.product(left, right, other[0], more), extended.to(dtype))
    for total in torch.ones(depth, columns), torch.ones(columns, depth).t():
        product.add_product(total, left, other)
        assert torch.equal(total.double(), 1 + left.double().t() @ other.double())


# Around a vector, a tile, and a block in each direction.
SHAPES = [
    (1, 1, 1),
    (7, 2, 15),
    (17, 33, 49),
    (9, 1101, 50),
    (130, 31, 401),
    (2100, 33, 34),
    (200, 8, 500),
    (400, 1700, 8),
]


@pytest.mark.parametrize("dtype", library.FLOAT_TYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_product(shape, dtype, own_product):
    assert_right_product(*shape, dtype)


def test_a_product_of_views_reads_only_their_elements(own_product):
    around = torch.full((40, 90), math.nan).bfloat16()
    left = around[3:20, 5:38].copy_(torch.randint(-3, 4, (17, 33)))
    for right in left.t(), left[:1].expand(5, -1).t(), around[3:20:2, 5:38].t():
        assert torch.equal(product.product(left, right), (left.float() @ right.float()).bfloat16())


def test_torchs_route_pads_bfloat16_tokens_and_gives_the_same(monkeypatch):
    monkeypatch.setattr(product, "uses_own_kernel", lambda dtype: False)
    for dtype in library.FLOAT_TYPES:
        assert_right_product(17, 9, 5, dtype)


ROUTES = [
    ("AuthenticAMD", "avx2", True, True),
    ("GenuineIntel", "avx2", False, True),
    ("GenuineIntel", "avx2 avx512_bf16 amx_bf16", False, False),
    ("", "asimd", False, True),
]


@pytest.mark.parametrize("vendor, features, in_float32, in_bfloat16", ROUTES)
def test_the_cpu_alone_decides_the_route(vendor, features, in_float32, in_bfloat16, monkeypatch):
    monkeypatch.setattr(product, "this_cpu", lambda: Cpu("", vendor, frozenset(features.split())))
    found = map(product.uses_own_kernel.__wrapped__, library.FLOAT_TYPES)
    assert tuple(found) == (in_float32, in_bfloat16)


def masks_of(length):
    """For two rows, where the second has padding on its left."""
    ids = torch.cat([segments([3, 40, length - 43]), segments([9, length - 9]) - 1])
    ahead = torch.arange(length) - torch.arange(length).unsqueeze(1)
    together = ids[:, None, :, None] == ids[:, None, None, :]
    added = torch.zeros(together.shape).masked_fill(~together, torch.finfo(torch.float32).min)
    return {
        "padding": (ids > 0)[:, None, None],
        "packed": together & (ahead <= 0),
        "window": ahead.abs() <= 5,
        "added": added,
        "holes": (ahead % 2 == 0)[None],
        "by head": ahead <= torch.arange(4).view(4, 1, 1),
        "a bias": -ahead.abs().float(),
    }


@pytest.mark.parametrize("kind", ["none", "causal", *masks_of(70)])
def test_torchs_attention_with_each_kind_of_mask(kind):
    mask = masks_of(70).get(kind)

    def attend(*inputs):
        own = mask.to(inputs[0].dtype) if mask is not None and mask.is_floating_point() else mask
        return functional.scaled_dot_product_attention(*inputs, own, is_causal=kind == "causal")

    inputs = torch.randn(3, 2, 70, 4, 10).transpose(2, 3).unbind()
    assert_same(native(Calling(attend)), Calling(attend), *inputs)
    names = backward_names(native(Calling(attend))(*(t.requires_grad_() for t in inputs)))
    assert ("_AttentionBackward" in names) == (kind not in ("holes", "by head", "a bias"))


@pytest.mark.parametrize("causal", [False, True])
def test_attention_across_sequences_of_other_lengths_and_sizes(causal):
    attention = Calling(functional.scaled_dot_product_attention, is_causal=causal)
    for queries, keys in (5, 40), (40, 5):
        shapes = (2, 3, queries, 6), (2, 3, keys, 6), (2, 3, keys, 20)
        assert_same(native(attention), attention, *map(torch.randn, shapes))


@pytest.mark.parametrize(
    "value_size, mask", [(4, None), (2, None), (4, torch.ones(1, 6, 6).bool())]
)
def test_attentions_result_lies_in_memory_as_torchs_does(value_size, mask):
    query = torch.randn(2, 6, 3, 4).transpose(1, 2)
    inputs = query, query, query[..., :value_size], mask, torch.tensor(0.0)
    attention = Calling(functional.scaled_dot_product_attention)
    assert native(attention)(*inputs).stride() == attention(*inputs).stride()


def test_a_query_that_sees_no_key_gives_zero():
    mask, inputs = torch.ones(6, 6).bool().tril(-2), torch.randn(3, 1, 2, 6, 4)
    attention = Calling(functional.scaled_dot_product_attention, attn_mask=mask)
    found = results(native(attention), *inputs)
    assert not found[0][:, :, :2].any() and all(each.isfinite().all() for each in found)
    torch.testing.assert_close(found[0][:, :, 2:], attention(*inputs)[:, :, 2:])


def test_causal_attention_with_grouped_heads():
    attention, length = Calling(graphs.packed_attention, causal=True), sum(LENGTHS)
    inputs = torch.randn(1, 6, length, 20), *torch.randn(2, 1, 2, length, 20), segments(LENGTHS)
    assert_same(native(attention), attention, *inputs)


def test_attention_keeps_nothing_but_its_inputs():
    inputs, saved = torch.randn(3, 1, 2, 300, 4, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), print):
        native(Calling(graphs.packed_attention, dropout=nn.Dropout()))(*inputs, segments([300]))
    assert sum(saved) == inputs.numel()


def test_a_layer_in_bfloat16_uses_every_kernel():
    layer, ids = random_layer(width=40).bfloat16(), segments([40, 1, 30])
    hidden = torch.randn(1, 71, 40).bfloat16()
    assert_same(native(layer), layer, hidden, ids, tolerance=0.04)
    kernels = {f"_{name}Backward" for name in ("Linear", "Attention", "Gelu", "AddNorm")}
    assert kernels <= backward_names(native(layer)(hidden, ids))


def test_a_second_derivative_has_the_first_ones_dropout():
    kernel = native(random_layer(dropout=0.3, attention_dropout=0.3))
    hidden = torch.randn(1, 50, 24, requires_grad=True)
    loss = kernel(hidden, segments([10, 40])).sin().sum()
    once, twice = (torch.autograd.grad(loss, hidden, None, True, flag) for flag in (False, True))
    torch.testing.assert_close(twice, once, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("head_size", [1, 3, 26, 32, 64, 80])
def test_attention(head_size):
    attention = PackedAttention(3, head_size, dropout=0.0)
    qkv = 2 * torch.randn(1, sum(LENGTHS), 9 * head_size)
    assert_same(native(attention), attention, qkv, segments(LENGTHS))


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu"])
def test_layer(activation):
    layer, ids = (
        random_layer(activation=activation, norm_epsilon=0.1),
        segments([40, 1, 30]).expand(2, -1),
    )
    hidden = torch.randn(71, 2, 24).transpose(0, 1)
    assert_same(native(layer), layer, hidden, ids)


class LowRankLinear(nn.Linear):
    def __init__(self, plain):
        super().__init__(plain.in_features, plain.out_features)
        self.down = nn.Parameter(torch.randn(plain.in_features, 2) / 4)
        self.up = nn.Parameter(torch.randn(2, plain.out_features) / 4)

    def forward(self, inputs):
        return super().forward(inputs) + inputs @ self.down @ self.up


CHANGES = {
    "an adapter": lambda layer: setattr(layer, "qkv", LowRankLinear(layer.qkv)),
    "no bias": lambda layer: setattr(layer.output, "bias", None),
    "another norm": lambda layer: setattr(layer, "output_norm", nn.Tanh()),
    "a hook": lambda layer: layer.intermediate.register_forward_hook(lambda _, __, out: 2 * out),
    "a pre-hook": lambda layer: layer.activation.register_forward_pre_hook(lambda _, x: -x[0]),
    "a backward hook": lambda layer: layer.output.register_full_backward_hook(
        lambda _, for_inputs, __: (-for_inputs[0],)
    ),
    "a patched forward": lambda layer: setattr(layer.dropout, "forward", torch.tanh),
    "a grandchild": lambda layer: setattr(layer.attention, "dropout", nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_with_a_changed_child_still_calls_it(change):
    layer = random_layer()
    CHANGES[change](layer)
    assert_same(native(layer), layer, torch.randn(1, 12, 24), segments([5, 7]))


def test_a_layer_with_hidden_tokens():
    layer, ids = random_layer(), torch.tensor([[1, -1, 1, 2, 2, -2]])
    assert_same(native(layer), layer, torch.randn(1, 6, 24), ids)


def test_a_layer_in_evaluation_has_no_dropout():
    layer = random_layer(dropout=0.5, attention_dropout=0.5).eval()
    inputs = torch.randn(1, 50, 24), segments([20, 30])
    with torch.no_grad():
        torch.testing.assert_close(native(layer)(*inputs), layer(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("trained", ["bias", "weight", "nothing"])
def test_a_partly_frozen_layer(trained):
    layer = random_layer()
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(name.endswith(trained))
    assert_same(native(layer), layer, torch.randn(1, 50, 24), segments([20, 30]))


class GivenMasks(nn.Module):
    def __init__(self, *masks):
        super().__init__()
        self.masks = list(masks)

    def forward(self, values):
        return values * self.masks.pop(0)


def attention_masks(dropout, heads, length):
    """With equal scores and the identity for values, the output is the masks, as seeded by 1."""
    qkv = torch.zeros(1, length, 3, heads, length)
    qkv[0, :, 2] = torch.eye(length).unsqueeze(1)
    kernel = native(PackedAttention(heads, length, dropout))
    torch.manual_seed(1)
    output = kernel(qkv.flatten(2), segments([length]))
    return output.view(length, heads, length).transpose(0, 1) * length


def residual_mask(dropout, rows, width):
    """Normalising leaves the ones that were kept above the zeros."""
    options = {
        "norm": nn.LayerNorm(width, 0.0, dtype=torch.float32),
        "dropout": nn.Dropout(dropout),
    }
    with best_cpu_kernels().running():
        output = graphs.add_norm(torch.ones(rows, width), torch.zeros(rows, width), **options)
    return (output > 0) / (1 - dropout)


def test_attention_with_dropout_is_the_definition_with_the_same_masks():
    attention = PackedAttention(2, 37, dropout=0.3)
    kernel = native(attention)
    attention.dropout = GivenMasks(attention_masks(0.3, 2, 37))
    assert_same(kernel, attention, torch.randn(1, 37, 6 * 37), segments([37]))


def test_a_layer_with_dropout_is_the_definition_with_the_same_masks():
    layer, hidden = random_layer(width=40, dropout=0.4), torch.randn(1, 70, 40)
    kernel = native(layer)
    torch.manual_seed(1)
    layer.dropout = GivenMasks(residual_mask(0.4, 70, 40), residual_mask(0.4, 70, 40))
    assert_same(kernel, layer, hidden, segments([70]))


@pytest.mark.parametrize("dropout", [0.1, 0.5])
def test_masks_drop_their_share_and_are_independent(dropout):
    residual = torch.stack([residual_mask(dropout, 256, 256) for _ in range(8)])
    for masks in residual, attention_masks(dropout, 8, 256):
        noise = (masks - 1) / math.sqrt(dropout / (1 - dropout))
        limit = 4.5 / math.sqrt(noise.numel())
        assert noise.mean().abs() < limit
        assert noise.var() == pytest.approx(1, abs=0.02)
        for axis in range(3):
            for distance in 1, 2, 3:
                assert (noise * noise.roll(distance, axis)).mean().abs() < limit
        for axis in 1, 2:  # No row or column is dropped more evenly than chance would.
            assert 256 * noise.mean(axis).var() == pytest.approx(1, abs=0.15)


def test_each_example_and_each_call_gets_its_own_masks():
    kernel, qkv = native(PackedAttention(2, 3, 0.5)), torch.randn(1, 20, 18).repeat(1, 2, 1)
    once, again = (kernel(qkv, segments([20, 20]))[0] for _ in range(2))
    assert not torch.allclose(*once.split(20))
    assert not torch.allclose(once, again)


def test_attention_broadcasts_segment_ids_as_its_definition_does():
    attention = PackedAttention(2, 3, dropout=0.0)
    assert_same(native(attention), attention, torch.randn(3, 5, 18), segments([2, 3]))


def test_a_tensor_that_c_would_misread_is_refused():
    for tensor in torch.zeros(4).half(), torch.zeros(4, device="meta"):
        with pytest.raises(TypeError, match="cannot take"):
            library.call("gelu", tensor, None, torch.zeros(4), 0, 1)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_over_its_range(approximate):
    exact = torch.linspace(-30, 30, 60001).double().requires_grad_()
    expected = nn.functional.gelu(exact, approximate=approximate)
    expected.sum().backward()
    values = exact.detach().float().requires_grad_()
    result = native(nn.GELU(approximate))(values)
    result.sum().backward()
    torch.testing.assert_close(result, expected.float(), rtol=5e-7, atol=5e-7)
    torch.testing.assert_close(values.grad, exact.grad.float(), rtol=0, atol=1e-6)
    assert result[result != 0].abs().min() > 1e-20, "a denormal could follow"


@pytest.mark.parametrize("width", [1, 17, 1024, 2500])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.bfloat16, 4e-3)])
def test_cross_entropy(width, dtype, tolerance):
    logits = (torch.randn(width, 5).t() * torch.tensor([[0], [1], [5], [30], [1]])).to(dtype)
    logits[4] += 1000
    logits[1, 1:-1:2] = -math.inf
    classes = torch.tensor([0, width - 1, width // 2, min(1023, width - 1), min(1024, width - 1)])
    definition = Calling(functional.cross_entropy, reduction="none")
    assert_same(Calling(losses.cross_entropy), definition, logits, classes, tolerance=tolerance)
    found = losses.cross_entropy(logits.requires_grad_(), classes)
    assert found.dtype == torch.float32 and "_CrossEntropyBackward" in backward_names(found)


def test_cross_entropy_hides_no_overflow_and_no_class_out_of_range():
    logits, classes = torch.tensor([[0, math.nan], [0, math.inf], [0, 0]]), torch.zeros(3).long()
    assert losses.cross_entropy(logits, classes).isfinite().tolist() == [False, False, True]
    for wrong in -1, 2:
        with pytest.raises(IndexError, match="out of bounds"):
            losses.cross_entropy(logits, classes + wrong)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_an_overflow_reaches_its_own_example_and_the_gradients(bad):
    hidden = torch.randn(1, 70, 24)
    hidden[0, 3, 5] = bad
    kernel = native(random_layer(dropout=0.1, attention_dropout=0.1))
    output, _, *gradients = results(kernel, hidden, segments([45, 25]))
    assert output[0, :45].isnan().all() and output[0, 45:].isfinite().all()
    assert all(gradient.isnan().any() for gradient in gradients if gradient.ndim == 2)


def test_the_number_of_threads_changes_no_bit(own_product):
    kernel = native(random_layer(60, 3, dropout=0.1, attention_dropout=0.1).bfloat16())
    hidden = torch.randn(1, sum(LENGTHS), 60).bfloat16()
    inputs, before = (hidden, segments(LENGTHS)), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = results(kernel, *inputs)
        torch.set_num_threads(3)
        torch.testing.assert_close(results(kernel, *inputs), expected, rtol=0, atol=0)
    finally:
        torch.set_num_threads(before)


def assert_all_kernels_are_right():
    layer = random_layer(width=52)
    assert_same(native(layer), layer, torch.randn(1, sum(LENGTHS), 52), segments(LENGTHS))
    test_torchs_attention_with_each_kind_of_mask("packed")
    test_a_layer_in_bfloat16_uses_every_kernel()
    test_cross_entropy(2500, torch.float32, 2e-6)
    for dtype in library.FLOAT_TYPES:
        assert_right_product(17, 601, 49, dtype)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86's extensions")
@pytest.mark.parametrize("flag", ["-mno-avx512f", "-mno-avx"])
def test_cpus_with_narrower_vectors(flag, rebuilt, own_product, monkeypatch):
    monkeypatch.setenv("CC", f"cc {flag}")
    assert_all_kernels_are_right()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang"), reason="needs Clang")
def test_a_clang_with_no_openmp(rebuilt, own_product, monkeypatch, tmp_path):
    script = tmp_path / "clang.sh"
    script.write_text('case " $* " in *" -fopenmp "*) exit 1;; esac; exec clang "$@"')
    monkeypatch.setenv("CC", f"sh {script}")
    assert_all_kernels_are_right()
    test_the_number_of_threads_changes_no_bit(own_product)


@pytest.mark.slow
@pytest.mark.skipif(not arm.is_available(), reason="needs qemu-user and gcc-aarch64-linux-gnu")
def test_on_an_emulated_arm_cpu(own_product, monkeypatch, tmp_path):
    emulated = arm.EmulatedLibrary(tmp_path)
    with monkeypatch.context() as patch, emulated:
        patch.setattr(library, "_call", emulated.call)
        assert_all_kernels_are_right()
    assert emulated.called >= {"product", "attention", "find_intervals", "gelu", "add_norm"}


@pytest.fixture
def unoptimised(monkeypatch):
    monkeypatch.setattr(library, "FLAGS", [*library.FLAGS, "-O0"])


@pytest.mark.slow
def test_it_is_compiled_once(rebuilt, unoptimised):
    assert library.load()
    (built,) = rebuilt.iterdir()
    before = built.stat().st_ino, built.stat().st_mtime_ns
    library.load.cache_clear()
    assert library.load()
    assert [(path.stat().st_ino, path.stat().st_mtime_ns) for path in rebuilt.iterdir()] == [before]


@pytest.mark.slow
def test_a_damaged_library_is_built_again(rebuilt, unoptimised):
    assert library.load()
    (built,) = rebuilt.iterdir()
    whole = built.read_bytes()
    built.unlink()  # This process has it mapped.
    built.write_bytes(whole[: len(whole) // 2])
    library.load.cache_clear()
    assert library.load()
    assert len(whole) in [path.stat().st_size for path in rebuilt.iterdir()]


@pytest.mark.slow
def test_it_works_with_nowhere_to_keep_it(rebuilt, unoptimised):
    rebuilt.parent.write_text("a file, where the cache's folder would go")
    layer = random_layer()
    assert_same(native(layer), layer, torch.randn(1, 9, 24), segments([4, 5]))


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "cc -no-such-flag", '"cc'])
def test_without_a_compiler_torch_stands_in_and_says_so(compiler, rebuilt, monkeypatch, caplog):
    monkeypatch.setenv("CC", compiler)
    with caplog.at_level(logging.INFO):
        assert best_cpu_kernels() == best_cpu_kernels() == PORTABLE_KERNELS
    assert caplog.text.count("need a C compiler") == 1
