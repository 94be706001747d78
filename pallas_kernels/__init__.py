"""Array operations for speculative decoding, each with a Pallas Triton kernel and an XLA reference."""

from pallas_kernels.backend import Implementation
from pallas_kernels.linear import linear, rms_norm
from pallas_kernels.merge import merge_attention
from pallas_kernels.paged_attention import paged_attention
from pallas_kernels.rotary import rotate_qkv
from pallas_kernels.sampling import draw_tokens, kept_scores

__all__ = [
    "Implementation",
    "draw_tokens",
    "kept_scores",
    "linear",
    "merge_attention",
    "paged_attention",
    "rms_norm",
    "rotate_qkv",
]
