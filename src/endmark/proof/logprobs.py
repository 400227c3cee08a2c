"""Compares an engine's next-token distributions with those of transformers, on the same token ids."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from endmark.advice import Advice, Command
from endmark.checks.catalogue import ABOUT_HYPERPARAMETERS
from endmark.checks.model import ResolvedModel
from endmark.errors import EngineFailed
from endmark.proof.next_tokens import Distributions, NextTokens
from endmark.proof.outcome import Outcome, Unobservable
from endmark.proof.reference import Reference, language_reference, require_transformers
from endmark.repair.diagnosis import Diagnosis

_NAME = "logprobs"
# The largest mean KL divergence that passes. With quantized weights, llama.cpp quantizes the activations too.
_TOLERANCE, _TOLERANCE_IF_QUANTIZED = 0.005, 0.025
# Quantization costs about as much late in a text as early, and no other RoPE setting makes it cost much less.
_MOST_GROWTH, _LEAST_SHARE = 2.5, 0.7
_OTHER_ROPE = {
    "a lower RoPE base": (0.8, 1.0),
    "a higher RoPE base": (1.2, 1.0),
    "more RoPE scaling": (1.0, 2.0),
    "less RoPE scaling": (1.0, 0.5),
}
_LEAST_REST = 1e-4


async def compare_logprobs(
    resolved: ResolvedModel, server: NextTokens, file: Path | None, context: int | None, is_quantized: bool | None
) -> Outcome:
    """`file` is the GGUF that the server runs, if it is here. `is_quantized` is None if that is unknown."""
    try:
        require_transformers()
        sampled = await server.early_and_late(context)
        reference = language_reference(resolved, file)
        early, late = (mean_divergence(reference, each) for each in sampled)
    except (Unobservable, EngineFailed) as error:
        return Outcome(_NAME, "skip", str(error))
    weights = "the GGUF's own weights" if reference.has_the_files_weights else "the source's weights"
    places = [f"{min(each.after)} to {max(each.after)}" for each in sampled]
    detail = (
        f"the KL divergence from transformers, with {weights}, is {early:.4f} at tokens {places[0]}, "
        f"and {late:.4f} at {places[1]}"
    )
    tolerance = _TOLERANCE if is_quantized is False else _TOLERANCE_IF_QUANTIZED
    if early <= tolerance and late <= tolerance:
        return Outcome(_NAME, "pass", detail)
    # With the file's own weights, `check` can name the cause at no cost.
    if not reference.has_the_files_weights and (closer := _closer_setting(reference, sampled[1], late)):
        return Outcome(_NAME, "fail", f"{detail}; the server seems to run with {closer}")
    if reference.has_the_files_weights or is_quantized is False or np.isnan(early + late):
        return Outcome(_NAME, "fail", f"{detail}; up to {tolerance} is normal")
    if late > _MOST_GROWTH * early + tolerance:
        return Outcome(_NAME, "fail", f"{detail}; it grows along the text, as with a wrong RoPE setting or window")
    exact = "" if file else "; to be sure, give the GGUF that the server runs as --model, with --source"
    return Outcome(_NAME, "skip", f"{detail}, which quantization can explain{exact}")


def with_cause(outcome: Outcome, diagnosis: Diagnosis) -> Outcome:
    """Names the hyperparameter that explains a failure. One that may differ on purpose fails nothing."""
    found = next((each for each in diagnosis.findings if each.rule in ABOUT_HYPERPARAMETERS), None)
    if outcome.status != "fail" or found is None:
        return outcome
    detail = Advice(f"{outcome.detail}; see {found.rule} in ", Command("check"))
    return Outcome(_NAME, "fail" if found.severity == "error" else "skip", detail)


def _closer_setting(reference: Reference, sampled: Distributions, divergence: float) -> str | None:
    from endmark.backends.reference_model import with_other_rope

    for name, change in _OTHER_ROPE.items():
        with with_other_rope(reference.model, *change):
            if (other := mean_divergence(reference, sampled)) < _LEAST_SHARE * divergence:
                return f"{name}, which leaves only {other:.4f}"
    return None


def mean_divergence(reference: Reference, sampled: Distributions) -> float:
    from endmark.backends.reference_model import logprobs_after

    right = logprobs_after(reference.model, sampled.ids[: max(sampled.after)], list(sampled.after))
    return float(np.mean([_divergence(top, row) for top, row in zip(sampled.after.values(), right, strict=True)]))


def _divergence(top: dict[int, float], right: NDArray[np.float32]) -> float:
    """Over the engine's likeliest tokens: with all others as one more, or among themselves if that is larger."""
    if not all(0 <= token < len(right) for token in top):
        raise Unobservable("the server gives ids that the model does not have")
    with np.errstate(all="ignore"):
        ours, theirs = (np.exp(np.array(each, float)) + 1e-30 for each in (list(top.values()), right[list(top)]))
        with_rest = [np.append(each, max(1 - each.sum(), _LEAST_REST)) for each in (ours, theirs)]
        among_themselves = [each / each.sum() for each in (ours, theirs)]
        return float(np.max([0, *(np.sum(p * np.log(p / q)) for p, q in (with_rest, among_themselves))]))
