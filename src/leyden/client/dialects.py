"""How the runtimes differ in what they are sent, and what their users can do about a missing feature."""

from dataclasses import dataclass, field

from leyden.client.reply import Json

_TEMPLATE_OFF: Json = {"chat_template_kwargs": {"enable_thinking": False}}
_PENALTIES: Json = {"presence_penalty": 0, "frequency_penalty": 0}
_COUNT_EACH_CHUNK: Json = {"stream_options": {"continuous_usage_stats": True}}


@dataclass(frozen=True)
class Dialect:
    tried: bool = False  # against the real program, and not only its documented replies
    neutral: Json = field(default_factory=lambda: _PENALTIES)  # defaults differ, so every setting is sent
    no_thinking: Json = field(default_factory=lambda: _TEMPLATE_OFF)
    refuses_overflow: bool = False  # where others cut a prompt that is too long, and say nothing
    omits_zero_hits: bool = False  # it gives a cached count only when that is not 0
    grammar_field: tuple[str, ...] = ()  # its path in the body
    budget_field: tuple[str, ...] = ()  # of thinking tokens
    hints: dict[str, str] = field(default_factory=dict)  # by the guard's item


DIALECTS = {
    "leyden": Dialect(
        refuses_overflow=True,
        tried=True,
        neutral=_PENALTIES | _COUNT_EACH_CHUNK | {"top_k": 0, "min_p": 0, "repetition_penalty": 1},
        grammar_field=("structured_outputs", "grammar"),
        budget_field=("thinking_token_budget",),
        hints={"cache": "Leave out --no-prefix-cache, or raise --cache-size.", "context": "See --max-model-len."},
    ),
    "llama.cpp": Dialect(
        refuses_overflow=True,
        tried=True,
        neutral=_PENALTIES | {"top_k": 0, "min_p": 0, "repeat_penalty": 1},
        grammar_field=("grammar",),
        budget_field=("thinking_budget_tokens",),
        hints={
            "tools": "Start it with --jinja, on a template that knows tools.",
            "cache": "For a hybrid model, see --ctx-checkpoints and --checkpoint-min-step.",
            "context": "See --ctx-size, which --parallel slots may share.",
            "repeat-cached": "Send cache_prompt false where replies must repeat.",
            "repeat-loaded": "Use --parallel 1 where replies must repeat.",
        },
    ),
    "vllm": Dialect(
        refuses_overflow=True,
        tried=True,
        neutral=_PENALTIES | _COUNT_EACH_CHUNK | {"top_k": 0, "min_p": 0, "repetition_penalty": 1},
        omits_zero_hits=True,
        grammar_field=("structured_outputs", "grammar"),
        budget_field=("thinking_token_budget",),
        hints={
            "tools": "Start it with --enable-auto-tool-choice, --tool-call-parser and --reasoning-parser.",
            "cache": "Start it with --enable-prefix-caching and --enable-prompt-tokens-details. "
            "A hybrid model's blocks can hold thousands of tokens.",
            "context": "See --max-model-len.",
        },
    ),
    "sglang": Dialect(
        refuses_overflow=True,
        neutral=_PENALTIES | _COUNT_EACH_CHUNK | {"top_k": -1, "min_p": 0, "repetition_penalty": 1},
        omits_zero_hits=True,
        grammar_field=("ebnf",),
        budget_field=("custom_params", "thinking_budget"),
        hints={
            "tools": "Start it with --tool-call-parser and --reasoning-parser.",
            "cache": "Start it with --enable-cache-report, and without --disable-radix-cache.",
            "context": "See --context-length.",
        },
    ),
    "lmstudio": Dialect(hints={"context": "Load the model with a longer context."}),
    "ollama": Dialect(
        no_thinking={"reasoning_effort": "none"},
        hints={"context": "Set OLLAMA_CONTEXT_LENGTH; without it, Ollama sizes the context from free VRAM."},
    ),
    "unknown": Dialect(),
}
