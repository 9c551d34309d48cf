"""Cross-attention with an IP-Adapter, as a diffusers processor."""

from typing import Any

import torch


class ImageAttention(torch.nn.Module):
    """Attend to the prompt and to the image's tokens separately, and add the results.

    ``encoder_hidden_states`` ends with the image's tokens twice: as they are for the keys, and then multiplied by the
    adapter's strength for the values.
    """

    def __init__(self, cross_attention_dim: int, width: int, image_tokens: int) -> None:
        super().__init__()
        self.image_tokens = image_tokens
        self.to_k_ip = torch.nn.Linear(cross_attention_dim, width, bias=False)
        self.to_v_ip = torch.nn.Linear(cross_attention_dim, width, bias=False)

    def __call__(self, attn: Any, hidden_states: Any, encoder_hidden_states: Any, attention_mask: None = None) -> Any:
        query = attn.to_q(hidden_states)
        text = encoder_hidden_states[:, : -2 * self.image_tokens]
        image = encoder_hidden_states[:, -2 * self.image_tokens : -self.image_tokens]
        scaled_image = encoder_hidden_states[:, -self.image_tokens :]
        from_text = _attend(query, attn.to_k(text), attn.to_v(text), attn.heads)
        from_image = _attend(query, self.to_k_ip(image), self.to_v_ip(scaled_image), attn.heads)
        return attn.to_out[0](from_text + from_image)


def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, heads: int) -> torch.Tensor:
    by_head = [states.unflatten(-1, (heads, -1)).transpose(1, 2) for states in (query, key, value)]
    return torch.nn.functional.scaled_dot_product_attention(*by_head).transpose(1, 2).flatten(2)
