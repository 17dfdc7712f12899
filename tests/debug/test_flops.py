"""The estimates against torch's counter, on the meta device."""

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop
from torch.utils.flop_counter import FlopCounterMode

import regkit
from regkit import debug

PASSES = [{}, {"backward": True}, {"backward": True, "recompute": True}]


@pytest.fixture(autouse=True)
def _on_meta():
    with torch.device("meta"), sdpa_kernel(SDPBackend.MATH), set_checkpoint_early_stop(False):
        yield


class Block(nn.Module):
    def __init__(self, own=True, cross_width=None, swiglu=False, mlp_width=64):
        super().__init__()
        self.own = own and nn.MultiheadAttention(16, 2, batch_first=True)
        self.cross = cross_width and nn.MultiheadAttention(
            16, 2, kdim=cross_width, vdim=cross_width, batch_first=True
        )
        self.up, self.down = nn.Linear(16, mlp_width), nn.Linear(mlp_width, 16)
        self.gate = swiglu and nn.Linear(16, mlp_width)

    def forward(self, stream, context):
        if self.own:
            stream = stream + self.own(stream, stream, stream)[0]
        if self.cross:
            stream = stream + self.cross(stream, context, context)[0]
        return self.down(self.up(stream) * (self.gate(stream).sigmoid() if self.gate else 1))


def counted(blocks, head=None, backward=False, recompute=False):
    stream, context = (torch.zeros(3, *s, requires_grad=True) * 1 for s in ((5, 16), (7, 12)))
    with FlopCounterMode(display=False) as counter:
        for block in blocks:
            arguments = (block, stream, context)
            stream = (
                checkpoint(*arguments, use_reentrant=False) if recompute else block(stream, context)
            )
        stream = head(stream) if head else stream
        if backward:
            stream.sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("backward", [False, True])
def test_linear(backward):
    assert debug.linear_flops(15, 16, 9, backward=backward) == counted(
        [], nn.Linear(16, 9), backward
    )


@pytest.mark.parametrize("passes", PASSES)
@pytest.mark.parametrize("options", [{}, {"swiglu": True, "mlp_width": 40}, {"cross_width": 12}])
def test_transformer(options, passes):
    sizes = {"batch": 3, "tokens": 5, "width": 16, "layers": 2, "vocab_size": 11}
    sizes["cross_tokens"] = 7 if "cross_width" in options else 0
    real = counted([Block(**options), Block(**options)], nn.Linear(16, 11), **passes)
    assert debug.transformer_flops(**sizes, **options, **passes) == real


@pytest.mark.parametrize("passes", PASSES)
def test_perceiver(passes):
    sizes = {"batch": 3, "tokens": 7, "latents": 5, "width": 16, "input_width": 12, "layers": 1}
    real = counted([Block(own=False, cross_width=12, swiglu=True), Block(swiglu=True)], **passes)
    assert debug.perceiver_flops(**sizes, swiglu=True, **passes) == real


def test_gpt2_small():
    sizes = {"width": 768, "layers": 12, "vocab_size": 50257}
    estimate = debug.transformer_flops(batch=8, tokens=1024, backward=True, **sizes)
    model = regkit.Model.load("gpt", context=1024, heads=12, **sizes)
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(8, 1024, dtype=torch.long)).sum().backward()
    assert estimate == counter.get_total_flops()
    assert f"{estimate / 1e12:.2f}" == "7.00"


@pytest.mark.parametrize(
    "bad", [{"tokens": 0}, {"layers": 1.5}, {"cross_width": 3}, {"recompute": True}]
)
def test_senseless_shapes_are_refused(bad):
    with pytest.raises(ValueError, match=f"(?i){next(iter(bad))[:6]}"):
        debug.transformer_flops(**{"batch": 1, "tokens": 2, "width": 4} | bad)
