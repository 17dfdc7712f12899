"""FLOP estimates from shapes alone.

Like torch's counter, they take in only matrix products, at two FLOPs for a multiply and add, and
give a causal mask no discount. A backward pass costs two forward passes.
"""

import numbers


def _check(least: int, **sizes: int | None) -> None:
    for name, size in sizes.items():
        if size is not None and (not isinstance(size, numbers.Integral) or size < least):
            raise ValueError(f"{name} should be a whole number, {least} or more; got {size!r}.")


def _total(blocks: int, head: int, backward: bool, recompute: bool) -> int:
    if recompute and not backward:
        raise ValueError("Recomputation is part of the backward pass. Pass backward=True too.")
    return (blocks + head) * (3 if backward else 1) + (blocks if recompute else 0)


def _attention(queries: int, keys: int, width: int, key_width: int) -> int:
    projections = 2 * linear_flops(queries, width, width) + 2 * linear_flops(keys, key_width, width)
    return projections + 4 * queries * keys * width


def _mlp(tokens: int, width: int, mlp_width: int | None, swiglu: bool) -> int:
    return (3 if swiglu else 2) * linear_flops(tokens, width, mlp_width or 4 * width)


def linear_flops(rows: int, inputs: int, outputs: int, *, backward: bool = False) -> int:
    """Return the FLOPs of a linear layer over `rows` vectors. `backward` adds that pass."""
    _check(1, rows=rows, inputs=inputs, outputs=outputs)
    return _total(2 * int(rows) * int(inputs) * int(outputs), 0, backward, False)


def transformer_flops(
    *,
    batch: int,
    tokens: int,
    width: int,
    layers: int = 1,
    mlp_width: int | None = None,
    swiglu: bool = False,
    cross_tokens: int = 0,
    cross_width: int | None = None,
    vocab_size: int = 0,
    backward: bool = False,
    recompute: bool = False,
) -> int:
    """Return the FLOPs of `layers` blocks of self-attention and an MLP (default: 4 x `width`).

    With `cross_tokens`, each block also attends to that many vectors of `cross_width`.
    `vocab_size` adds the head. `recompute` runs the blocks, but not the head, forward again.
    """
    _check(1, batch=batch, tokens=tokens, width=width, mlp_width=mlp_width, cross_width=cross_width)
    _check(0, layers=layers, cross_tokens=cross_tokens, vocab_size=vocab_size)
    if cross_width and not cross_tokens:
        raise ValueError("cross_width is given, so cross_tokens is needed too.")
    block = _attention(tokens, tokens, width, width) + _mlp(tokens, width, mlp_width, swiglu)
    if cross_tokens:
        block += _attention(tokens, cross_tokens, width, cross_width or width)
    head = linear_flops(tokens, width, vocab_size) if vocab_size else 0
    return batch * _total(layers * block, head, backward, recompute)


def perceiver_flops(
    *,
    batch: int,
    tokens: int,
    latents: int,
    width: int,
    input_width: int | None = None,
    layers: int = 0,
    mlp_width: int | None = None,
    swiglu: bool = False,
    backward: bool = False,
    recompute: bool = False,
) -> int:
    """Return the FLOPs of `latents` vectors attending to `tokens` inputs, and then an MLP.

    `layers` transformer blocks over the latents follow it.
    """
    _check(1, batch=batch, tokens=tokens, latents=latents, input_width=input_width)
    blocks = transformer_flops(
        batch=1, tokens=latents, width=width, layers=layers, mlp_width=mlp_width, swiglu=swiglu
    )
    blocks += _attention(latents, tokens, width, input_width or width)
    blocks += _mlp(latents, width, mlp_width, swiglu)
    return batch * _total(blocks, 0, backward, recompute)
