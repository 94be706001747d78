"""Array operations for speculative decoding, each with a Pallas Triton kernel and an XLA reference."""

from pallas_kernels.backend import Implementation
from pallas_kernels.convolve import convolve
from pallas_kernels.int8 import Int8
from pallas_kernels.linear import linear, linear_parts
from pallas_kernels.merge import merge_attention
from pallas_kernels.norm import add_and_norm, rms_norm
from pallas_kernels.packed import Packed
from pallas_kernels.paged_attention import paged_attention
from pallas_kernels.qkv import project_qkv
from pallas_kernels.rotary import rotate_qkv
from pallas_kernels.sampling import draw_tokens, kept_scores
from pallas_kernels.span_attention import span_attention
from pallas_kernels.weights import Weight
from pallas_kernels.write_pages import write_pages

__all__ = [
    "Implementation",
    "Int8",
    "Packed",
    "Weight",
    "add_and_norm",
    "convolve",
    "draw_tokens",
    "kept_scores",
    "linear",
    "linear_parts",
    "merge_attention",
    "paged_attention",
    "project_qkv",
    "rms_norm",
    "rotate_qkv",
    "span_attention",
    "write_pages",
]
