"""Writes docs/rules.md from the catalogue of rules. A test fails when the page is out of date."""

import textwrap
from pathlib import Path

from endmark.checks.catalogue import RULES

INTRODUCTION = """\
# Rules

A fault in a chosen engine is an `error`. A fault only in another engine is a `warning`, and so is an uncertain one,
which is never repaired automatically. The rest is a `note`. A limit that an engine has for every model is
reported only when that engine is chosen. Older builds of llama.cpp, mlx-lm and SGLang are checked only when
chosen, and so are vLLM and transformers for a GGUF embedder or reranker.

For a source folder, the rules run for the engines that read one, and on the header that the converter would
write. What conversion will lose is a warning.

`python docs/write_rules.py` writes this page.
"""


def page():
    wrapper = textwrap.TextWrapper(112, break_on_hyphens=False)
    entries = (f"\n### {name}\n\n{wrapper.fill(rule.title + ' ' + rule.explanation)}\n" for name, rule in RULES.items())
    return INTRODUCTION + "".join(entries)


if __name__ == "__main__":
    Path(__file__).with_name("rules.md").write_text(page(), encoding="utf-8")
