"""Fields as other servers spell them, and those that can be passed over without a warning."""

from typing import TypeAlias

Spellings: TypeAlias = dict[str, tuple[str, ...]]  # for a field, its other names
_ANY = None

_REPLY_LIMITS = (
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "n_predict",
    "num_predict",
    "max_new_tokens",
)
SPELLINGS: Spellings = {
    "max_tokens": _REPLY_LIMITS,
    "max_output_tokens": _REPLY_LIMITS,
    "repetition_penalty": ("repeat_penalty",),
    "n": ("n_cmpl",),
    "stop": ("stop_sequences",),
    "min_tokens": ("min_new_tokens",),
    "thinking_token_budget": ("thinking_budget", "thinking_budget_tokens", "reasoning_budget"),
    "reasoning": ("think",),
}

# Each with the values for which that holds.
_INERT: dict[str, tuple[object, ...] | None] = {
    # Labels, and hints for a hosted service's caches and bills.
    **dict.fromkeys(("user", "metadata", "client_metadata", "safety_identifier", "service_tier", "store"), _ANY),
    **dict.fromkeys(("prompt_cache_key", "prompt_cache_retention", "cache_control", "stream_options"), _ANY),
    # llama.cpp's other samplers when they are off, and the settings that matter only when they are on.
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z"), (1,)),
    **dict.fromkeys(("top_a", "mirostat", "dynatemp_range", "xtc_probability", "dry_multiplier"), (0,)),
    **dict.fromkeys(("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold"), _ANY),
    **dict.fromkeys(("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"), _ANY),
    **dict.fromkeys(("n_probs", "min_keep", "n_keep"), (0,)),
    **dict.fromkeys(("repeat_last_n", "id_slot"), (-1,)),
    "top_n_sigma": (-1, 0),
    # What Leyden does anyway.
    **dict.fromkeys(("cache_prompt", "stream_reasoning", "spaces_between_special_tokens"), (True,)),
    "reasoning_format": ("auto", "deepseek"),
    "logprobs": (False,),
    "verbosity": ("medium",),
}


def is_inert(name: str, value: object) -> bool:
    values = _INERT.get(name, ())
    return values is _ANY or value in values
