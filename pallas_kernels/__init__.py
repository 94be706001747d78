"""Array operations for speculative decoding, each with a Pallas Triton kernel and an XLA reference."""

from pallas_kernels.backend import Implementation
from pallas_kernels.convolve import convolve
from pallas_kernels.entries import PagedEntries
from pallas_kernels.experts import mix_experts
from pallas_kernels.indexer import choose_entries
from pallas_kernels.int8 import Int8
from pallas_kernels.latent_attention import Window, latent_attention
from pallas_kernels.linear import add_linear, linear, linear_parts
from pallas_kernels.merge import merge_attention
from pallas_kernels.norm import add_and_norm, rms_norm
from pallas_kernels.packed import Packed
from pallas_kernels.paged_attention import paged_attention
from pallas_kernels.qkv import project_qkv
from pallas_kernels.rotary import rotate_qkv
from pallas_kernels.sampling import draw_tokens, kept_scores
from pallas_kernels.sinkhorn import sinkhorn
from pallas_kernels.span_attention import span_attention
from pallas_kernels.weights import Weight
from pallas_kernels.write_pages import write_pages
from pallas_kernels.write_rows import write_rows

__all__ = [
    "Implementation",
    "Int8",
    "Packed",
    "PagedEntries",
    "Weight",
    "Window",
    "add_and_norm",
    "add_linear",
    "choose_entries",
    "convolve",
    "draw_tokens",
    "kept_scores",
    "latent_attention",
    "linear",
    "linear_parts",
    "merge_attention",
    "mix_experts",
    "paged_attention",
    "project_qkv",
    "rms_norm",
    "rotate_qkv",
    "sinkhorn",
    "span_attention",
    "write_pages",
    "write_rows",
]
