"""Cross-attention with an IP-Adapter, as a diffusers processor."""

from typing import Any

import torch


class ImageAttention(torch.nn.Module):
    """The prompt ends with the image's tokens twice: for keys, and multiplied by the strength for values."""

    def __init__(self, context: int, width: int, tokens: int) -> None:
        super().__init__()
        self.tokens = tokens
        self.to_k_ip = torch.nn.Linear(context, width, bias=False)
        self.to_v_ip = torch.nn.Linear(context, width, bias=False)

    def __call__(self, attn: Any, hidden_states: Any, encoder_hidden_states: Any, attention_mask: None = None) -> Any:
        def attend(keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
            heads = (each.unflatten(-1, (attn.heads, -1)).transpose(1, 2) for each in (query, keys, values))
            return torch.nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)

        query = attn.to_q(hidden_states)
        text = encoder_hidden_states[:, : -2 * self.tokens]
        image = encoder_hidden_states[:, -2 * self.tokens : -self.tokens]
        scaled = encoder_hidden_states[:, -self.tokens :]
        both = attend(attn.to_k(text), attn.to_v(text)) + attend(self.to_k_ip(image), self.to_v_ip(scaled))
        return attn.to_out[0](both)
