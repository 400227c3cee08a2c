"""What the tensors of a layer are called, in a GGUF and in the safetensors of common architectures."""

import re

NORM, QUERY, HEAD = "norm", "query", "head"
_LAYER = re.compile(r"(?:^|\.)(?:blk|layers?|h|blocks?)\.([0-9]{1,6})\.(.*)")
_NOT_OF_THE_LANGUAGE_MODEL = re.compile(r"vision|visual|audio|speech|projector|(?:^|\.)(?:mtp|vit|vpm)\.")
_HEAD = re.compile(r"(?:cls\.output|classifier(?:\.out_proj)?)\.weight")
# The matrices are those that a LoRA usually changes.
_ROLES = {
    NORM: re.compile(r"(?:norm|(?:^|[._])ln)[^.]*\.(?:weight|gamma)$", re.IGNORECASE),
    QUERY: re.compile(r"(?:^|\.)(?:attn_q|q_proj|query|q_lin|wq)\.weight$"),
    "value": re.compile(r"(?:^|\.)(?:attn_v|v_proj|value|v_lin|wv|attn_qkv|qkv_proj|Wqkv)\.weight$"),
    "output": re.compile(r"(?:attn_output|o_proj|out_proj|out_lin|attention\.(?:output\.)?dense|attn\.Wo|wo)\.weight$"),
    "down": re.compile(r"(?:ffn_down|(?:mlp|feed_forward)\.(?:down_proj|fc2|w2|Wo)|^output\.dense|lin2)\.weight$"),
}


def place_of(name: str) -> tuple[int, str] | None:
    """The layer and the role of a tensor, if it has one of these roles. A classifier's layer is -1."""
    if _HEAD.fullmatch(name):
        return -1, HEAD
    if len(name) > 256 or _NOT_OF_THE_LANGUAGE_MODEL.search(name) or not (layer := _LAYER.search(name)):
        return None
    return next(((int(layer[1]), role) for role, pattern in _ROLES.items() if pattern.search(layer[2])), None)
