"""The C kernels against the modules that they stand in for, computed in float64."""

import copy
import logging
import math
import os
import platform
import shutil

import pytest
import torch
from torch import nn

from graphs.attention import PackedAttention
from graphs.encoder import EncoderConfig, EncoderLayer
from ipu_lm.backends.torch.kernels import CPU_KERNELS, best_cpu_kernels, library, substitute_kernels

pytestmark = pytest.mark.skipif(
    platform.system() != "Linux" or not shutil.which("gcc") or "CC" in os.environ,
    reason="needs GCC as the system's compiler",
)

# Around the sizes of a vector, a tile and a chunk.
LENGTHS = [1, 2, 7, 8, 9, 15, 16, 17, 31, 32, 33, 64, 97]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def rebuilt(tmp_path, monkeypatch):
    """The next use builds the library again, in an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    library.load.cache_clear()
    yield tmp_path / "ipu-lm/kernels"
    library.load.cache_clear()


def native(module):
    kernel = copy.deepcopy(module)
    substitute_kernels(kernel, best_cpu_kernels())
    assert type(kernel).__name__.startswith("Native")
    return kernel


def segments(lengths):
    return torch.arange(1, len(lengths) + 1).repeat_interleave(torch.tensor(lengths)).unsqueeze(0)


def random_layer(width=24, heads=2, dropout=0.0, attention_dropout=0.0, **options):
    rates = {"dropout": dropout, "attention_dropout": attention_dropout}
    layer = EncoderLayer(EncoderConfig(1, width, 1, heads, 3 * width + 1, **rates, **options))
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=1 if parameter.ndim == 1 else 2 / math.sqrt(width))
    return layer


def results(module, inputs, segment_ids):
    """The output and every gradient, with the same masks each time."""
    torch.manual_seed(1)
    inputs = inputs.clone().requires_grad_()
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.grad = torch.ones_like(parameter)
    output = module(inputs, segment_ids)
    output.backward(torch.arange(output.numel()).sin().view_as(output).to(output.dtype))
    return [output.detach(), inputs.grad, *(parameter.grad for parameter in trained)]


def assert_same(kernel, definition, inputs, segment_ids):
    expected = results(copy.deepcopy(definition).double(), inputs.double(), segment_ids)
    for ours, exact in zip(results(kernel, inputs, segment_ids), expected):
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=2e-5 * exact.abs().max())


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
    kernel = copy.deepcopy(layer)
    substitute_kernels(kernel, best_cpu_kernels())
    assert_same(kernel, layer, torch.randn(1, 12, 24), segments([5, 7]))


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
    ones, zeros = torch.ones(rows, width), torch.zeros(rows, width)
    outputs = torch.empty(rows, width), torch.empty(rows)
    tensors = ones, zeros[0], zeros, torch.ones(width), zeros[0], *outputs
    library.call(
        "add_norm_forward", *tensors, rows, width, 0.0, dropout, library.draw_seed(dropout)
    )
    return (outputs[0] > 0) / (1 - dropout)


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
    for tensor in torch.zeros(2, 2).bfloat16(), torch.zeros(2, 2).t():
        with pytest.raises(TypeError, match="cannot take"):
            library.call("gelu_forward", tensor, torch.zeros(2), torch.zeros(2, 2), 2, 2, 0, 0)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_over_its_range(approximate):
    exact = torch.linspace(-30, 30, 60001).double().requires_grad_()
    expected = nn.functional.gelu(exact, approximate=approximate)
    expected.sum().backward()
    values, result = exact.detach().float(), torch.empty(60001)
    tanh_form = approximate == "tanh"
    library.call("gelu_forward", values, torch.zeros(60001), result, 1, 60001, tanh_form, True)
    torch.testing.assert_close(result, expected.float(), rtol=5e-7, atol=5e-7)
    torch.testing.assert_close(values, exact.grad.float(), rtol=0, atol=1e-6)
    assert result[result != 0].abs().min() > 1e-20, "a denormal could follow"


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_an_overflow_reaches_its_own_example_and_the_gradients(bad):
    hidden = torch.randn(1, 70, 24)
    hidden[0, 3, 5] = bad
    kernel = native(random_layer(dropout=0.1, attention_dropout=0.1))
    output, _, *gradients = results(kernel, hidden, segments([45, 25]))
    assert output[0, :45].isnan().all() and output[0, 45:].isfinite().all()
    assert all(gradient.isnan().any() for gradient in gradients if gradient.ndim == 2)


def test_the_number_of_threads_changes_no_bit():
    kernel = native(PackedAttention(3, 20, dropout=0.1))
    inputs, before = (torch.randn(1, sum(LENGTHS), 180), segments(LENGTHS)), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = results(kernel, *inputs)
        torch.set_num_threads(3)
        torch.testing.assert_close(results(kernel, *inputs), expected, rtol=0, atol=0)
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86's extensions")
@pytest.mark.parametrize("flag", ["-mno-avx512f", "-mno-avx"])
def test_cpus_with_narrower_vectors(flag, rebuilt, monkeypatch):
    monkeypatch.setenv("CC", f"cc {flag}")
    layer = random_layer(width=52)
    assert_same(native(layer), layer, torch.randn(1, sum(LENGTHS), 52), segments(LENGTHS))


def test_it_is_compiled_once(rebuilt):
    assert library.load()
    (built,) = rebuilt.iterdir()
    before = built.stat().st_ino, built.stat().st_mtime_ns
    library.load.cache_clear()
    assert library.load()
    assert [(path.stat().st_ino, path.stat().st_mtime_ns) for path in rebuilt.iterdir()] == [before]


def test_a_damaged_library_is_built_again(rebuilt):
    assert library.load()
    (built,) = rebuilt.iterdir()
    whole = built.read_bytes()
    built.unlink()  # This process has it mapped.
    built.write_bytes(whole[: len(whole) // 2])
    library.load.cache_clear()
    assert library.load()
    assert len(whole) in [path.stat().st_size for path in rebuilt.iterdir()]


def test_it_works_with_nowhere_to_keep_it(rebuilt):
    rebuilt.parent.write_text("a file, where the cache's folder would go")
    layer = random_layer()
    assert_same(native(layer), layer, torch.randn(1, 9, 24), segments([4, 5]))


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "cc -no-such-flag", '"cc'])
def test_without_a_compiler_torch_stands_in_and_says_so(compiler, rebuilt, monkeypatch, caplog):
    monkeypatch.setenv("CC", compiler)
    with caplog.at_level(logging.INFO):
        assert best_cpu_kernels() == best_cpu_kernels() == CPU_KERNELS
    assert caplog.text.count("need a C compiler") == 1
