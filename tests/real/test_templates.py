"""Real chat templates. The expected ends are model-labelled."""

import re

import pytest

import endmark
from support.headers import CONTROL, USER_DEFINED, Model
from support.real_models import llama_cpp_sources

EOS = "<|some-eos|>"
# By a part of the file's name; the first that fits. Any other template ends on <|im_end|>.
ENDS = {
    "gpt-oss|llm-jp": ["<|return|>", "<|call|>"],
    "GLM-4": ["<|user|>", "<|observation|>"],
    "functionary-medium-v3.1": ["<|eot_id|>", "<|eom_id|>"],
    "meta-llama|function": ["<|eot_id|>"],
    "deepseek|Spark": ["<｜end▁of▁sentence｜>"],
    "gemma-2|translategemma": ["<end_of_turn>"],
    "gemma-4.*interleaved": ["<turn|>"],
    "gemma-4": ["<turn|>", "<|tool_response>"],
    "granite": ["<|end_of_text|>"],
    "Phi-3|Apriel": ["<|end|>"],
    "[Mm]i(ni)?stral|rwkv": [],
    "Cohere": ["<|END_OF_TURN_TOKEN|>"],
    "Apertus": ["<|assistant_end|>", "<|tools_suffix|>"],
    "Seed-OSS": ["<seed:eos>"],
    "GigaChat": ["<|message_sep|>"],
    "K2-Horizon": ["<|ifm|im_end|>"],
    "Kimi-K3": ["<|end_of_msg|>"],
    "MiniMax-M1": ["<end_of_sentence>"],
    "MiniMax-M[23]": ["[e~["],
    "Nemotron-Nano-v2": ["<SPECIAL_12>"],
    "Reka": ["<sep>"],
    "ling-3": ["<|role_end|>"],
    "muse": ["<|eot|>"],
    "Laguna": ["</assistant>"],
    "Hy3": ["<｜hy_eos:opensource｜>"],
    "Inkling": ["<|content_model_end_sampling|>"],
    "Solar-Open": ["<|calls|>"],
}
SPELLED = re.compile(r"<[^<>\s{}'+~]{1,40}>|\[/?[A-Z_]{3,}\]|\[gMASK\]|\[e~\[|\]~b\]")


def check_template(path, tmp_path, tag_type):
    template = path.read_text(encoding="utf-8")
    ends = next((ends for part, ends in ENDS.items() if re.search(part, path.name)), ["<|im_end|>"])
    # Solar Open's vocabulary has <|flush|>, which its template never writes.
    spelled = dict.fromkeys(
        [EOS, "<|some-bos|>", *["<|flush|>"] * ("Solar" in path.name), *ends, *SPELLED.findall(template)]
    )
    is_tag = re.compile(r"</?[a-z_]+>").fullmatch
    tokens = [(text, tag_type if is_tag(text) and text not in ends else CONTROL) for text in spelled]
    model = Model(*tokens, bos="<|some-bos|>", eos=EOS, template=template)
    file = model.write(tmp_path / "model.gguf")
    description = endmark.show(file)
    assert {description.tokens[token] for token in description.contract.stop} == {EOS, *ends}, path.name
    assert endmark.fix(file).after.ok, path.name


@pytest.mark.parametrize("tag_type", [CONTROL, USER_DEFINED])
def test_the_corpus(corpus, tmp_path, tag_type):
    paths = sorted((corpus / "templates").glob("*.jinja"))
    assert len(paths) >= 45
    for path in paths:
        check_template(path, tmp_path, tag_type)


def test_llama_cpps_own_collection(tmp_path):
    paths = sorted((llama_cpp_sources() / "models" / "templates").glob("*.jinja"))
    chat = [path for path in paths if not path.stem.endswith("-tts")]
    assert len(chat) >= 75
    for path in chat:
        check_template(path, tmp_path, USER_DEFINED)
