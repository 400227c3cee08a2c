"""How much the proof of a source reads, and how small a LoRA it tells from the base, for SmolLM2."""

import tempfile
from pathlib import Path

import measure  # noqa: F401 - it puts the tests' helpers on the path.

from support.command import run_anew
from support.hub import Hub
from support.real_models import SMOL, lora_merge, quantized, snapshot
from support.weights import verdict

SHARES = (0.03, 0.01, 0.003, 0.001, 0.0003)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        with Hub(Path(scratch, "home")) as hub:
            hub.publish("org/model", snapshot(SMOL))
            for _ in range(2):  # The first run puts the tokenizer and the configs into the cache.
                hub.sent = 0
                run_anew("check", quantized(SMOL, "Q4_K_M"), "--source", "org/model", env=hub.env)
            print(f"The proof reads {hub.sent / 1000:.0f} kB of the source.")
        merges = {share: lora_merge(SMOL, Path(scratch, str(share)), share) for share in SHARES}
        for kind in "F16", "Q8_0", "Q4_K_M", "Q2_K":
            told = [share for share, merged in merges.items() if verdict(quantized(SMOL, kind), merged) == "relative"]
            print(f"{kind}: {verdict(quantized(SMOL, kind), SMOL)}; tells a merge of {told}")
