"""Multi-head attention whose queries are the live proposals; keys and values are all proposals."""

from torch import Tensor, nn

from dpp.models.layers.ops import Linear, linear


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, head_count: int, bias: Tensor | None = None
) -> Tensor:
    """[B, Q, D] from projected queries [B, Q, D], and keys and values [B, N, D]."""
    query, key, value = (
        part.reshape(part.shape[0], part.shape[1], head_count, int(part.shape[2]) // head_count).transpose(
            1, 2
        )
        for part in (query, key, value)
    )
    return nn.functional.scaled_dot_product_attention(query, key, value, bias).transpose(1, 2).flatten(2)


class SelfAttention(nn.Module):
    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.width, self.head_count = width, head_count
        self.qkv = Linear(width, 3 * width)
        self.out = Linear(width, width)

    def forward(self, queries: Tensor, key_value_states: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, offset, width = self.qkv.weight, self.qkv.bias, self.width
        query = linear(queries, weight[:width], offset[:width])
        key_values = linear(key_value_states, weight[width:], offset[width:])
        return self.out(
            compute_attention(query, key_values[..., :width], key_values[..., width:], self.head_count, bias)
        )


def compute_attention_macs(width: int, keys: int | Tensor) -> tuple[int | Tensor, int | Tensor]:
    """Multiply-adds for one query, and for projecting all the keys and values."""
    return 2 * width * (width + keys), 2 * width * width * keys
