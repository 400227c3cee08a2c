"""A model for a real chat template whose own vocabulary is not at hand."""

import re

from endmark.formats.template import probes
from endmark.formats.template.render import render_probes
from support.headers import CONTROL, Model

EOS = "<|some-eos|>"
SPELLED = re.compile(r"<[^<>\s{}'+~]{1,40}>|\[/?[A-Z_]{3,}\]|\[gMASK\]|\[e~\[|\]~b\]")
# Every vocabulary has these, as real ones have markers that their template never writes. Most end some model's turn.
DECOYS = ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<|end|>", "<|user|>", "<|observation|>"]
DECOYS += ["<|END_OF_TURN_TOKEN|>", "<|flush|>", "<|end_of_answer|>", "<|reserved_0|>", "</assistant>"]


def model_of(template, tag_type):
    """Its tokens are what the template spells or renders, and the decoys. Their shape alone decides their type."""
    rendered = "".join(render_probes({"default": template}).outputs.values())
    markers = {
        *DECOYS,
        *SPELLED.findall(template),
        *(text for text in SPELLED.findall(rendered) if text not in (probes.BOS, probes.EOS, probes.SEP)),
    }
    tokens = [(text, tag_type if re.fullmatch(r"</?[a-z_]+>", text) else CONTROL) for text in sorted(markers)]
    return Model(*tokens, "<|some-bos|>", EOS, bos="<|some-bos|>", eos=EOS, template=template)
