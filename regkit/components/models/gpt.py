"""A GPT-2 style transformer."""

from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from regkit import UserError
from regkit.components.init_schemes import GPT2
from regkit.components.models.layers import Dropout


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, bias: bool) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.qkv = nn.Linear(width, 3 * width, bias=bias)
        self.out_proj = nn.Linear(width, width, bias=bias)

    def forward(self, stream: Tensor) -> Tensor:
        by_head = self.qkv(stream).unflatten(-1, (3, self.heads, -1))
        query, key, value = by_head.permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=self.dropout if self.training else 0.0, is_causal=True
        )
        update: Tensor = self.out_proj(mixed.transpose(1, 2).flatten(2))
        return update


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, bias: bool) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width, bias=bias)
        self.attention = Attention(width, heads, dropout, bias)
        self.mlp_norm = nn.LayerNorm(width, bias=bias)
        self.up_proj = nn.Linear(width, 4 * width, bias=bias)
        self.down_proj = nn.Linear(4 * width, width, bias=bias)
        self.dropout = nn.Dropout(dropout)

    def forward(self, stream: Tensor) -> Tensor:
        stream = stream + self.dropout(self.attention(self.attention_norm(stream)))
        update: Tensor = self.down_proj(functional.gelu(self.up_proj(self.mlp_norm(stream))))
        return stream + self.dropout(update)  # type: ignore[no-any-return]


class GPT(nn.Module):
    """Maps up to `context` tokens to the logits of each next one. It starts from GPT-2's init."""

    def __init__(
        self,
        vocab_size: PositiveInt,
        context: PositiveInt = 64,
        layers: PositiveInt = 4,
        heads: PositiveInt = 4,
        width: PositiveInt = 128,
        dropout: Dropout = 0.0,
        bias: bool = False,
        tie_embeddings: bool = True,
    ) -> None:
        super().__init__()
        self.check_arguments(width, heads)
        self.context = context
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(context, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout, bias) for _ in range(layers)))
        self.norm = nn.LayerNorm(width, bias=bias)
        self.head = nn.Linear(width, vocab_size, bias=False)
        if tie_embeddings:
            self.head.weight = self.tokens.weight
        GPT2().apply(self)

    @staticmethod
    def check_arguments(width: int, heads: int) -> None:
        if width % heads:
            raise ValueError(f"width {width} has to be a multiple of heads, {heads}.")

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        if length > self.context:
            raise UserError(f"The batch has {length} tokens, and model.context is {self.context}.")
        stream = self.dropout(self.tokens(tokens) + self.positions.weight[:length])
        logits: Tensor = self.head(self.norm(self.blocks(stream)))
        return logits
