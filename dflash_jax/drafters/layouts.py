"""The dialects of a drafter's config.json. Each is read into z-lab's keys, flat, and two are written from them."""

from collections.abc import Mapping
from typing import Any, Literal

from dflash_jax import checks

type Family = Literal["dflash", "dflash2", "dspark"]
type Layout = Literal["z-lab", "speculators"]

FORMAT = 1
ARCHITECTURES: dict[Family, str] = {
    "dflash": "DFlashDraftModel",
    "dflash2": "DFlash2DraftModel",
    "dspark": "DSparkDraftModel",
}
# With speculators' defaults.
FAMILY_KEYS: dict[Family, dict[str, Any]] = {
    "dflash": {},
    "dflash2": {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16},
    "dspark": {
        "markov_rank": 256,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    },
}
_FLAGS = "is_causal", "causal", "use_swa", "sample_from_anchor", "enable_confidence_head", "confidence_head_with_markov"
_SCALES = "input_embedding_scale", "output_multiplier", "final_logit_softcapping"
_BLOCK_KEYS = "block_size", "mask_token_id", "sample_from_anchor", "draft_vocab_size", "target_hidden_size"
_NESTED_KEYS = {*_BLOCK_KEYS, *_SCALES, "target_layer_ids", "causal", "use_swa", "swa_window_size"}
_SPECFORGE_KEYS = {"projector_type", "confidence_head_alpha", "num_anchors"}


def read_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """Flat, with a "family". Several relatives share DFlash's tensors but read them differently, and are refused."""
    if (version := _object(config, "dflash_jax").get("format", FORMAT)) != FORMAT:
        raise ValueError(f"the drafter has format {version!r}, and this release reads {FORMAT}; upgrade dflash-jax")
    options = _from_speculators(config) if config.get("speculators_model_type") else _from_z_lab(config)
    for name in _FLAGS:
        checks.flag(name, options.get(name, False))
    if options.get("markov_head_type", "vanilla") != "vanilla":
        raise _unsupported(options, "markov_head_type")
    return options | ({"sliding_window": options["swa_window_size"]} if "swa_window_size" in options else {})


def write_config(options: Mapping[str, Any], layout: Layout, target_name: str | None = None) -> dict[str, Any]:
    """The reverse of `read_options`. `target_name` is the verifier that speculators' layout names."""
    if layout not in ("z-lab", "speculators"):
        raise ValueError(f"layout must be 'z-lab' or 'speculators', not {layout!r}")
    family, nested = options["family"], {*_NESTED_KEYS, *FAMILY_KEYS[options["family"]]}
    own = {name: value for name, value in options.items() if name in nested}
    body = {name: value for name, value in options.items() if name not in {*nested, "family"}}
    if layout == "speculators":
        return _to_speculators(family, own, body, target_name) | {"dflash_jax": {"format": FORMAT}}
    own |= {"projector_type": "dspark"} if family == "dspark" else {}
    top = {"architectures": [ARCHITECTURES[family]], "block_size": own.pop("block_size"), "dflash_config": own}
    return top | body | {"dflash_jax": {"format": FORMAT}}


def _from_z_lab(config: Mapping[str, Any]) -> dict[str, Any]:
    """DeepSeek's and SpecForge's too."""
    nested = _object(config, "dflash_config")
    options = _given(config) | nested
    names: list[tuple[Family, str]] = [*ARCHITECTURES.items(), ("dspark", "Qwen3DSparkModel")]
    if (family := next((each for each, name in names if options.get("architectures") == [name]), None)) is None:
        raise _unsupported(options, "architectures")
    known = {*_NESTED_KEYS, *FAMILY_KEYS[family], "is_causal", "num_target_layers"}
    for marker in ("projector_type", "markov_head_type"):
        if marker in options and family != "dspark":
            raise _unsupported(options, marker)
    if family == "dspark":
        if options.get("projector_type", "dspark") != "dspark":
            raise _unsupported(options, "projector_type")
        alpha = checks.number("confidence_head_alpha", options.get("confidence_head_alpha", 0), 0)
        options = {"sample_from_anchor": True, "enable_confidence_head": alpha > 0} | options
        known |= _SPECFORGE_KEYS
    if unknown := sorted(nested.keys() - known):
        raise ValueError(f"dflash_config has unknown options: {', '.join(unknown)}")
    return options | {"family": family}


def _from_speculators(config: Mapping[str, Any]) -> dict[str, Any]:
    family, top = config["speculators_model_type"], _given(config)
    if family not in list(FAMILY_KEYS):
        raise _unsupported(config, "speculators_model_type")
    defaults = {"block_size": 8, "draft_vocab_size": 32000, "sample_from_anchor": family == "dspark"}
    options = _object(config, "transformer_layer_config") | defaults | FAMILY_KEYS[family]
    options |= {name: top[name] for name in (*_BLOCK_KEYS, *FAMILY_KEYS[family]) if name in top}
    if not isinstance(ids := top.get("aux_hidden_state_layer_ids"), list):
        raise ValueError(f"aux_hidden_state_layer_ids must be a list of layers, not {ids!r}")
    options["target_layer_ids"] = [checks.integer("each of aux_hidden_state_layer_ids", each, 0) - 1 for each in ids]
    if checks.flag("sliding_window_non_causal", top.get("sliding_window_non_causal", family == "dflash2")):
        options["is_causal"] = False
    return options | {"family": family}


def _to_speculators(family: Family, own: dict[str, Any], body: dict[str, Any], verifier: str | None) -> dict[str, Any]:
    causal, kinds = body.pop("is_causal", None), set(body["layer_types"])
    lacking = [name for name in _SCALES if name in own] + ["is_causal"] * bool(causal and "full_attention" in kinds)
    if lacking:
        raise ValueError(f"speculators' layout cannot express this drafter's {', '.join(lacking)}; use z-lab's")
    if verifier is None:
        raise ValueError("speculators' layout names the target, so give target_name")
    shifted, taps = own.get("sample_from_anchor", False), own.pop("target_layer_ids")
    proposal = {"proposal_type": "greedy", "speculative_tokens": own["block_size"] - (not shifted)}
    return {
        "architectures": [ARCHITECTURES[family]],
        "speculators_model_type": family,
        "draft_vocab_size": body["vocab_size"],
        "sample_from_anchor": shifted,
        **own,
        "aux_hidden_state_layer_ids": [tap + 1 for tap in taps],
        # vLLM is reported to take false to mean that full layers are causal too.
        "sliding_window_non_causal": causal is False,
        "speculators_config": {
            "algorithm": family,
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"name_or_path": verifier, "architectures": []},
        },
        "transformer_layer_config": body,
    }


def _given(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if value is not None}


def _object(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(nested := config.get(name) or {}, dict):
        raise ValueError(f"{name} must be an object, not {nested!r}")
    return _given(nested)


def _unsupported(config: Mapping[str, Any], marker: str) -> ValueError:
    return ValueError(
        f"a drafter with {marker} {config.get(marker)!r} is not supported; DFlash, DFlash2 and vanilla DSpark are"
    )
