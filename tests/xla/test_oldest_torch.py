"""What needs torch 2.9, which in CI only this environment has."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from regkit.components.profilers.counting import counting_flops


def test_grouped_query_attention_has_the_flops_of_its_query_heads():
    def flops(key_heads):
        query, key = (torch.ones(2, heads, 8, 16, requires_grad=True) for heads in (4, key_heads))
        with counting_flops() as counter:
            scaled_dot_product_attention(query, key, key, enable_gqa=True).sum().backward()
        return counter.flops

    products = 2 + 5  # the backward pass computes the scores again
    assert flops(2) == flops(4) == products * 2 * (2 * 4 * 8 * 8 * 16)
