"""Real chat templates. The expected ends are model-labelled, and play no part in making a vocabulary."""

import json
import re

import pytest

import endmark
from endmark.checks.resolve import resolve
from endmark.formats.template.render import render_chat
from endmark.locate.loader import load_one
from endmark.training.tokenizer import counting_tokenizer
from support.headers import CONTROL, USER_DEFINED
from support.real_models import llama_cpp_sources
from support.spelled_vocabulary import EOS, model_of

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


def ends_of(template, file, tag_type):
    description = endmark.show(model_of(template, tag_type).write(file))
    return {description.tokens[token] for token in description.contract.stop}


def check_templates(paths, file, tag_type):
    found, expected, unrepaired = {}, {}, []
    for path in paths:
        ends = next((ends for part, ends in ENDS.items() if re.search(part, path.name)), ["<|im_end|>"])
        expected[path.name] = {EOS, *ends}
        found[path.name] = ends_of(path.read_text(encoding="utf-8"), file, tag_type)
        if not endmark.fix(file).after.ok:
            unrepaired.append(path.name)
    assert (found, unrepaired) == (expected, [])


@pytest.mark.parametrize("tag_type", [CONTROL, USER_DEFINED])
def test_the_corpus(corpus, tmp_path, tag_type):
    paths = sorted((corpus / "templates").glob("*.jinja"))
    assert len(paths) >= 45
    check_templates(paths, tmp_path / "model.gguf", tag_type)


def test_llama_cpps_own_collection(tmp_path):
    paths = sorted((llama_cpp_sources() / "models" / "templates").glob("*.jinja"))
    chat = [path for path in paths if not path.stem.endswith("-tts")]
    assert len(chat) >= 75
    check_templates(chat, tmp_path / "model.gguf", USER_DEFINED)


def test_the_end_follows_the_template_and_not_a_known_name(corpus, tmp_path):
    paths = [path for path in sorted((corpus / "templates").glob("*.jinja")) if "Qwen" in path.name]
    templates = [text for path in paths if "<|im_end|>" in (text := path.read_text(encoding="utf-8"))]
    assert templates
    for template in templates:
        renamed = template.replace("<|im_end|>", "<|fertig|>")
        assert ends_of(renamed, tmp_path / "model.gguf", CONTROL) == {EOS, "<|fertig|>"}


def test_no_real_template_draws_a_false_alarm_about_its_prompt_or_its_training_rows(corpus, tmp_path):
    """Each renders a chat, which is then given as ids: whole, and with its stop tokens masked."""
    chat = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "<think>Hm.</think>Me."}] * 2
    paths = [*(corpus / "templates").glob("*.jinja"), *(llama_cpp_sources() / "models" / "templates").glob("*.jinja")]
    data, judged = tmp_path / "rows.jsonl", {}

    def rules(row):
        data.write_text(json.dumps(row))
        findings = endmark.check(file, data=data).findings
        return {each.rule for each in findings if each.rule.startswith(("training-", "template-prompt"))}

    for name, path in {path.name: path for path in paths if not path.stem.endswith("-tts")}.items():
        original = model_of(template := path.read_text(encoding="utf-8"), CONTROL).write(tmp_path / "original.gguf")
        file = endmark.fix(original, output=tmp_path / "model.gguf", force=True).output
        of_messages = rules({"messages": chat}) - {"training-role-dropped"}  # DeepSeek-R1's strips the reasoning.
        # Some demand tools or typed content, and some leave the last answer open, as in GLM.
        assert of_messages <= {"training-bad-row", "training-eos-missing"}, name
        if not of_messages:
            model = resolve(load_one(file, None, None, None).loaded)
            variables = {"bos_token": "<|some-bos|>", "eos_token": EOS, "messages": chat, "tools": None}
            ids = counting_tokenizer(model).encode(render_chat({"default": template}, variables)).ids
            masked = [-100 if token in model.needed.stop else token for token in ids]
            judged[name] = rules({"input_ids": ids}), rules({"input_ids": ids, "labels": masked})
    assert len(judged) >= 60
    assert {name: each for name, each in judged.items() if each != (set(), {"training-eos-masked"})} == {}
