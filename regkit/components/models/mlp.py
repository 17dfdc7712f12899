"""A multi-layer perceptron."""

import itertools
from collections.abc import Sequence

from pydantic import PositiveInt
from torch import Tensor, nn

from regkit.components.models.layers import ACTIVATIONS, Activation, Dropout


class MLP(nn.Module):
    """Flattens each sample to `inputs` features, and applies `layers`, then `head`."""

    def __init__(
        self,
        inputs: PositiveInt,
        outputs: PositiveInt,
        hidden: Sequence[PositiveInt] = (128,),
        activation: Activation = "relu",
        dropout: Dropout = 0.0,
    ) -> None:
        super().__init__()
        widths = [inputs, *hidden]
        self.layers = nn.Sequential()
        for before, after in itertools.pairwise(widths):
            # Dropout is there at any rate, so that the weights' names do not depend on it.
            self.layers += nn.Sequential(
                nn.Linear(before, after), ACTIVATIONS[activation](), nn.Dropout(dropout)
            )
        self.head = nn.Linear(widths[-1], outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        flat = inputs if inputs.ndim == 2 else inputs.unsqueeze(-1).flatten(1)
        outputs: Tensor = self.head(self.layers(flat.to(self.head.weight.dtype)))
        return outputs
