"""What the denoisers share. It imports only torch, since an export carries a copy of it."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

NO_LABEL = -1


class Stage(nn.ModuleList):
    """Layers in sequence, which all take the condition."""

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        for layer in self:
            x = layer(x, condition)
        return x


def zeroed[Layer: nn.Module](layer: Layer) -> Layer:
    for weight in layer.parameters():
        nn.init.zeros_(weight)
    return layer


def dropout(x: Tensor, share: float) -> Tensor:
    if not x.is_cpu or torch.compiler.is_compiling():
        return F.dropout(x, share)
    # A CPU draws random numbers one at a time, so each draw of 64 bits serves four values.
    count, channels, height, width = x.shape
    bits = torch.empty(x.numel() // 4, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    is_kept = bits.view(count, height, width, channels).permute(0, 3, 1, 2) >= round(share * 65535) - 2**15
    return x * is_kept.to(x.dtype).div_(1 - share)


def self_attention(qkv: Tensor, heads: int) -> Tensor:
    """Attend among the positions of `qkv` (N, H, W, 3·C), whose channels run (q/k/v, head, channel)."""
    count, height, width, _ = qkv.shape
    query, key, value = qkv.view(count, height * width, 3, heads, -1).permute(2, 0, 3, 1, 4)
    if query.is_cpu and query.dtype == torch.bfloat16:  # where the fused kernel takes two to five times as long
        attended = (query * query.shape[-1] ** -0.5 @ key.mT).softmax(dim=-1) @ value
    else:
        attended = F.scaled_dot_product_attention(query, key, value)
    return attended.transpose(1, 2).reshape(count, height, width, -1)


def label_embedding(table: nn.Embedding, labels: Tensor) -> Tensor:
    """Look up each label's row. NO_LABEL has zeros."""
    return table(labels.clamp(min=0)) * (labels != NO_LABEL)[:, None]
