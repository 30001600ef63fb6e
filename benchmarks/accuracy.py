"""The accuracy gate: Leyden's divergence from the float32 reference, against llama.cpp's from the same."""

import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from benchmarks.divergence import PASSAGE_TOKENS, divergence, logprobs, passages
from benchmarks.materials import SMOLLM, Materials
from leyden.engine.loading import find_model

PASSAGES = 8


def write_base(file: BinaryIO, texts: list[list[int]], reference: NDArray[np.float64]) -> None:
    """Appends a passage in the form of --kl-divergence-base: 16-bit steps over the top 16 nats of each row."""
    vocabulary = reference.shape[1]
    if not file.tell():
        file.write(b"_logits_" + struct.pack("<3i", PASSAGE_TOKENS, vocabulary, len(texts)))
        file.write(np.array(texts, "<i4").tobytes())
    for row in reference:
        least = row.max() - 16
        steps = np.rint(np.maximum(row - least, 0) * (65535 / 16)).astype("<u2")
        file.write(struct.pack("<2f", 16 / 65535, least) + steps.tobytes() + bytes(vocabulary % 2 * 2))


def peer_divergence(materials: Materials, gguf: Path, base: str, threads: int) -> list[float]:
    command = [materials.program("llama-perplexity"), "--model", gguf, "--threads", str(threads)]
    command += ["--ctx-size", str(PASSAGE_TOKENS), "--batch-size", str(PASSAGE_TOKENS)]
    result = subprocess.run([*command, "--kl-divergence-base", base, "--kl-divergence"], capture_output=True, text=True)
    found = [re.search(rf"{name} +KLD: +(\S+)", result.stdout + result.stderr) for name in ("Mean", "Median")]
    if not all(found):
        sys.exit(f"llama-perplexity gave no divergence:\n{result.stderr[-1000:]}")
    return [float(match[1]) for match in found]


def compare(materials: Materials, threads: int) -> bool:
    cases = [
        ("SmolLM2-135M", find_model(SMOLLM), "Q8_0", materials.converted(SMOLLM, "q8_0"), 1),
        ("slice, NVFP4", materials.checkpoint("slice"), "NVFP4", materials.slice_nvfp4_gguf(), 2),
    ]
    print("\n| KL in nats, mean / median | Leyden | with int8 KV | llama.cpp | Gate |\n|---|---|---|---|---|")
    passed = True
    for name, folder, form, gguf, factor in cases:
        texts, values, narrow = passages(folder, PASSAGES), [], []
        with tempfile.NamedTemporaryFile(dir=materials.folder) as base:
            tuned, with_int8 = logprobs(folder, None, texts), logprobs(folder, None, texts, "int8")
            for reference in logprobs(folder, "reference", texts):
                write_base(base, texts, reference)
                values.extend(divergence(reference, next(tuned)))
                narrow.extend(divergence(reference, next(with_int8)))
            base.flush()
            theirs = peer_divergence(materials, gguf, base.name, threads)
        ours = [np.mean(values), np.median(values)]
        holds = all(mine <= factor * peer for mine, peer in zip(ours, theirs, strict=True))
        passed &= holds
        print(
            f"| {name}, {len(values):,} tokens | {ours[0]:.2e} / {ours[1]:.2e} "
            f"| {np.mean(narrow):.2e} / {np.median(narrow):.2e} | {theirs[0]:.2e} / {theirs[1]:.2e} "
            f"({form}) | at most {factor}x: {'holds' if holds else 'BROKEN'} |"
        )
    return passed
