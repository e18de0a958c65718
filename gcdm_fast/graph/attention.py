"""Torch's multi-head attention is one call. Spelled out, its linear layers become nodes."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

_UNUSUAL = ("bias_k", "add_zero_attn", "key_padding_mask", "attn_mask", "use_separate_proj_weight")


def self_attention(args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """From the arguments of `multi_head_attention_forward`, or None if they ask for more."""
    signature = inspect.signature(functional.multi_head_attention_forward)
    given = signature.bind(*args, **kwargs).arguments
    tokens = given["query"]
    is_usual = all(given.get(name) is None or given[name] is False for name in _UNUSUAL)
    if not (is_usual and tokens is given["key"] is given["value"] and tokens.ndim == 3):
        return None
    if given.get("need_weights", True) or given.get("training", True):
        return None
    both = functional.linear(tokens.transpose(0, 1), given["in_proj_weight"], given["in_proj_bias"])
    heads = both.unflatten(-1, (3, given["num_heads"], -1)).permute(2, 0, 3, 1, 4).unbind(0)
    mixed = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
    return functional.linear(mixed, given["out_proj_weight"], given["out_proj_bias"]).transpose(
        0, 1
    )
