"""Models that recite a script, at thousands of tokens a second in a real engine.

They have SmolLM2's tokenizer and template. Their one block adds nothing, so each token follows from the last alone.
"""

import hashlib
import json
from functools import cache
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np

from support.headers import finish, read_values
from support.real_models import SMOL, cached, converted

END = "<|fertig|>"
ANSWER = ("The", " capital", " of", " France", " is", " Paris", ".")
FLAMINGO = ("ðŁ", "¦", "©")
TOKENS, TYPES, TEMPLATE = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type", "tokenizer.chat_template"
FIM = {f"tokenizer.ggml.fim_{part}_token_id": token for part, token in (("pre", 10), ("suf", 11), ("mid", 12))}
_WIDTH = 32


@cache
def _smol_keys():
    return {key: typed for key, typed in read_values(converted(SMOL, "q8_0")).items() if key.startswith("tokenizer.")}


def scripted(answer=ANSWER, template=None, renamed=None, user_defined=(), values=None, then=()):
    """Says `answer`, then an end-of-turn token that no engine knows, and starts again.

    After a flamingo emoji, which takes three tokens, it writes another.

    Pieces that the vocabulary lacks take the place of its last tokens. `values` sets keys, or with None drops them.
    `then` is a second script, which it continues if a prompt ends with its first piece.
    """
    recipe = (answer, template, renamed or {}, user_defined, values or {}, then)
    digest = hashlib.sha256(repr(recipe).encode() + Path(__file__).read_bytes()).hexdigest()
    return cached(f"scripted-{digest[:12]}", lambda target: _write(target, *recipe))


def _write(path, answer, template, renamed, user_defined, values, then):
    keys = {key: value for key, (_, value) in _smol_keys().items()}
    tokens = [({"<|im_end|>": END} | renamed).get(text, text) for text in keys[TOKENS]]
    pieces, then = ([piece.replace(" ", "Ġ").replace("\n", "Ċ") for piece in script] for script in (answer, then))
    new = [piece for piece in dict.fromkeys((*pieces, *then, *user_defined)) if piece not in tokens]
    tokens[len(tokens) - len(new) :] = new
    keys[TYPES] = [4 if text in user_defined else kind for text, kind in zip(tokens, keys[TYPES], strict=True)]
    keys[TEMPLATE] = (template or keys[TEMPLATE]).replace("<|im_end|>", END)
    keys |= {TOKENS: tokens, "tokenizer.ggml.eos_token_id": 0} | values

    writer = gguf.GGUFWriter(path, "llama")
    for key, value in keys.items():
        if value is not None:
            types = _smol_keys()[key][0] if key in _smol_keys() else [7 if isinstance(value, bool) else 4]
            writer.add_key_value(key, value, *map(gguf.GGUFValueType, types))
    sizes = {"block_count": 1, "context_length": 32768, "embedding_length": _WIDTH, "feed_forward_length": _WIDTH}
    for key, size in (sizes | {"attention.head_count": 1}).items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-6)
    for name, tensor in _weights(tokens, pieces, then).items():
        writer.add_tensor(f"{name}.weight", tensor.astype(np.float32))
    finish(writer)


def _weights(tokens, pieces, then):
    """Each token of the script has a dimension of its own, which votes for the next. All others share the first."""
    embedding, output = np.zeros((2, len(tokens), _WIDTH))
    embedding[:, 0] = 1
    output[tokens.index(pieces[0])] = 3  # The runner-up, should the next one be banned.
    scripts = [*pieces, END], [*then, END], [*FLAMINGO, FLAMINGO[0]]
    for state, (last, following) in enumerate((pair for script in scripts for pair in pairwise(script)), 1):
        embedding[tokens.index(last)] = np.eye(_WIDTH)[state]
        output[tokens.index(following), state] = 6
    idle = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    return {
        "token_embd": embedding,
        "output": output,
        **dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), np.ones(_WIDTH)),
        **{f"blk.0.{name}": np.zeros((_WIDTH, _WIDTH)) for name in idle},
    }


_CALLING = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<seen>' if messages | selectattr('role', 'eq', 'tool') | list else '' }}{% endif %}"
)


def calling(name, arguments):
    """Calls a tool, and says "Done." once it has a result."""
    call = ("<tool_call>", f'\n{{"name": "{name}", "arguments": {json.dumps(arguments)}}}\n', "</tool_call>")
    return scripted(
        call, _CALLING, user_defined=("<tool_call>", "</tool_call>", "<seen>"), then=("<seen>", "Done", ".")
    )
