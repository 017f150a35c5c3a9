from torch import Tensor

from . import npu as npu

def npu_rms_norm(x: Tensor, gamma: Tensor, epsilon: float = ..., /) -> tuple[Tensor, Tensor]: ...
def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = ...
) -> tuple[Tensor, Tensor, Tensor]: ...
def npu_swiglu(x: Tensor, /, dim: int = ...) -> Tensor: ...
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    atten_mask: Tensor | None = ...,
    num_heads: int = ...,
    scale: float = ...,
    input_layout: str = ...,
    num_key_value_heads: int = ...,
) -> tuple[Tensor, Tensor]: ...
