"""Lets `leyden serve` take a command line that was written for `vllm serve`."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import typer
from typer.core import TyperCommand

log = logging.getLogger(__name__)
_PASSED_OVER = "leyden.passed_over"  # in the context's `meta`

# They choose vLLM's kernels, parsers and logs, or ask for what Leyden always does.
_WITH_A_VALUE = {
    "--reasoning-parser", "--reasoning-parser-plugin", "--tool-call-parser", "--tool-parser-plugin",
    "--attention-backend", "--linear-backend", "--moe-backend", "--mamba-backend", "--mamba-ssu-algorithm",
    "--mamba-cache-mode", "--mamba-cache-dtype", "--mamba-ssm-cache-dtype", "--mamba-cache-philox-rounds",
    "--mamba-block-size", "--block-size", "--dtype", "--quantization", "-q", "--load-format", "--swap-space",
    "--compilation-config", "-cc", "--attention-config", "--kernel-config", "--max-cudagraph-capture-size",
    "--structured-outputs-config", "--guided-decoding-backend", "--chat-template-content-format", "--tokenizer-mode",
    "--distributed-executor-backend", "--uvicorn-log-level", "--limit-mm-per-prompt",
}  # fmt: skip
_SWITCHES = {
    "--enable-auto-tool-choice", "--async-scheduling", "--enable-chunked-prefill", "--enforce-eager",
    "--enable-mamba-cache-stochastic-rounding", "--enable-prompt-tokens-details", "--enable-expert-parallel",
    "--enable-flashinfer-autotune", "--disable-custom-all-reduce", "--trust-remote-code", "--language-model-only",
    "--enable-log-requests", "--disable-log-requests", "--disable-log-stats", "--disable-uvicorn-access-log",
}  # fmt: skip
_SEVERAL_DEVICES = {
    "--tensor-parallel-size", "-tp", "--pipeline-parallel-size", "-pp", "--data-parallel-size", "-dp", "--nnodes",
}  # fmt: skip
_RENAMED = {"--enable-prefix-caching": "--prefix-cache", "--no-enable-prefix-caching": "--no-prefix-cache"}
_SPECULATIVE = "--speculative-config"


@dataclass
class Translation:
    arguments: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)


def translated(arguments: list[str]) -> Translation:
    """vLLM also takes underscores in a flag, and a key of a flag's JSON after a dot."""
    result = Translation()
    speculative: dict[str, Any] = {}
    words = iter(arguments)
    for word in words:
        if word == "--":
            result.arguments += [word, *words]
            break
        spelled, equals, attached = word.partition("=")
        flag, _, key = spelled.partition(".")
        flag = flag.replace("_", "-")
        if not word.startswith("-"):
            result.arguments.append(word)
            continue
        if flag in _SWITCHES or flag.replace("--no-", "--", 1) in _SWITCHES:
            result.passed_over.append(flag)
            continue
        if not (flag in _WITH_A_VALUE | _SEVERAL_DEVICES or flag == "--model" or (flag == _SPECULATIVE and key)):
            result.arguments.append(_RENAMED.get(flag, flag if not key else spelled) + equals + attached)
            continue

        value = attached if equals else next(words, "--")
        if value.startswith("--"):
            raise typer.BadParameter("it needs a value.", param_hint=flag)
        if flag == "--model":
            result.arguments.append(value)
        elif flag == _SPECULATIVE:
            speculative[key.replace("-", "_")] = _value_of(value)
        elif flag in _SEVERAL_DEVICES and value != "1":
            raise typer.BadParameter("Leyden runs on one device; `leyden up --replicas` uses more.", param_hint=flag)
        else:
            result.passed_over.append(flag)
    if speculative:
        result.arguments[:0] = [_SPECULATIVE, json.dumps(speculative)]
    return result


def _value_of(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text


class TakesVllmFlags(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        translation = translated(args)
        ctx.meta[_PASSED_OVER] = translation.passed_over
        return super().parse_args(ctx, translation.arguments)


def log_passed_over(context: typer.Context) -> None:
    if flags := context.meta.get(_PASSED_OVER):
        log.info("Passed over, since Leyden has its own kernels and parsers: %s", " ".join(dict.fromkeys(flags)))


def speculation_of(config: str) -> tuple[str, str | None]:
    """The values for --speculate and --drafter. Drafts never change an answer, so any drafter can stand in."""
    settings = _value_of(config)
    drafts = settings.get("num_speculative_tokens", "auto") if isinstance(settings, dict) else None
    if drafts != "auto" and type(drafts) is not int:
        example = '{"method": "mtp", "num_speculative_tokens": 3}'
        raise typer.BadParameter(f"it is not JSON such as {example}.", param_hint=_SPECULATIVE)
    method = str(settings.get("method") or ("draft_model" if "model" in settings else "mtp"))
    if method.endswith("mtp") or method in ("ngram", "suffix"):
        return str(drafts), None
    if method in ("dflash", "dspark") and isinstance(settings.get("model"), str):
        return str(drafts), settings["model"]
    log.warning("Leyden has no %s drafter, so it drafts with the model's MTP or by look-up", method[:40])
    return "auto", None


def rope_scaling_of(scaling: str | None, overrides: str | None) -> dict[str, Any] | None:
    """Of a config's settings, only those of rotary positions can be overridden."""
    if scaling is None and overrides is None:
        return None
    flag = "--hf-overrides" if scaling is None else "--rope-scaling"
    settings = _value_of(overrides or scaling or "")
    if scaling is None:
        settings = _only(settings, "text_config") or settings
        settings = _only(settings, "rope_parameters") or _only(settings, "rope_scaling")
    if not isinstance(settings, dict) or not settings.keys() & {"rope_type", "type"}:
        example = '{"rope_type": "yarn", "factor": 4}'
        example = f'{{"rope_parameters": {example}}}, with no other setting' if scaling is None else example
        raise typer.BadParameter(f"it is not JSON such as {example}.", param_hint=flag)
    return settings


def _only(settings: Any, key: str) -> Any:
    return settings[key] if isinstance(settings, dict) and settings.keys() == {key} else None


def kv_cache_dtype_of(given: str) -> str:
    """Leyden has one format of each width."""
    ours = {"auto": "auto", "float16": "float16", "int8": "int8", "bfloat16": "float16"}.get(given)
    ours = ours or ("int8" if given in ("fp8", "fp8_e4m3", "fp8_e5m2") else None)
    if ours is None:
        raise typer.BadParameter(f"{given!r} is not auto, float16 or int8.", param_hint="--kv-cache-dtype")
    if ours != given:
        log.info("--kv-cache-dtype %s is taken as %s, which is as wide", given, ours)
    return ours
