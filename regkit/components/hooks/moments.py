"""Summaries of tensors that are taken on the device, and can be merged once they are fetched."""

import math
from typing import Literal

import numpy
import torch
from torch import Tensor

Statistic = Literal[
    "min", "max", "mean", "std", "abs_min", "abs_max", "abs_mean", "abs_std", "l1", "l2", "nonzero"
]


@torch.no_grad()
def summarise(tensor: Tensor) -> Tensor:
    """Min, max, mean and std of the values, the same of their magnitudes, and the non-zeros."""
    values = tensor.detach().to_dense()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    values = values if values.dtype == torch.float64 else values.float()
    figures = []
    for each in (values, values.abs()):
        std, mean = torch.std_mean(each, correction=0)
        figures += [each.amin(), each.amax(), mean, std]
    wide = torch.float32 if values.is_mps else torch.float64  # float32 counts only to 2**24
    return torch.cat([torch.stack(figures).to(wide), values.count_nonzero().to(wide).reshape(1)])


def merge(parts: list[list[float]]) -> dict[str, float]:
    """The statistics of several tensors as one. Each part is a size, then its summary."""
    sizes, *columns = numpy.array(parts).T
    count = sizes.sum()
    merged: dict[str, float] = {}
    with numpy.errstate(all="ignore"):  # a tensor that is not finite is what one looks for
        for prefix, (lows, highs, means, stds) in (("", columns[:4]), ("abs_", columns[4:8])):
            mean = (sizes * means).sum() / count
            variance = (sizes * (stds**2 + (means - mean) ** 2)).sum() / count
            figures = {"min": lows.min(), "max": highs.max(), "mean": mean, "std": variance**0.5}
            merged |= {prefix + name: float(value) for name, value in figures.items()}
    return merged | {
        "l1": float(merged["abs_mean"] * count),
        "l2": math.hypot(merged["mean"], merged["std"]) * math.sqrt(count),
        "nonzero": float(columns[8].sum()),
    }
