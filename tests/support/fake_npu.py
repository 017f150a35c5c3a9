"""`torch_npu`'s ops on the CPU, with the formulas and the limits of the vendor's documentation."""

import torch
from torch.nn import functional

_HALVES = (torch.float16, torch.bfloat16)
calls = []


def npu_rms_norm(x, gamma, epsilon=1e-6):
    assert (gamma.dtype, gamma.shape) == (x.dtype, x.shape[-1:])
    assert 2 <= x.ndim <= 8
    assert x.numel()
    calls.append("norm")
    inverse = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * inverse * gamma).to(x.dtype), inverse


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    assert (x1.dtype, x1.shape) == (x2.dtype, x2.shape)
    calls.append("add and norm")
    return *npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


def npu_swiglu(x, dim=-1):
    assert x.is_contiguous()
    assert x.numel()
    calls.append("activation")
    a, b = x.chunk(2, dim)
    return a * a.sigmoid() * b


def npu_fused_infer_attention_score(
    query, key, value, *, atten_mask=None, num_heads, scale, input_layout, num_key_value_heads
):
    assert input_layout == "BSND"
    assert all(x.is_contiguous() and x.dtype in _HALVES for x in (query, key, value))
    assert (query.shape[2], key.shape[2]) == (num_heads, num_key_value_heads)
    assert query.shape[3] % 16 == 0
    assert atten_mask is None or atten_mask.shape == (query.shape[1], key.shape[1])
    calls.append("attention")
    heads = (x.transpose(1, 2).float() for x in (query, key, value))
    visible = None if atten_mask is None else ~atten_mask  # a set entry takes no part
    out = functional.scaled_dot_product_attention(*heads, visible, scale=scale, enable_gqa=True)
    return out.transpose(1, 2).to(query.dtype), torch.zeros(1)
