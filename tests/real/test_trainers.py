"""`check_training` on real TRL and transformers trainers: each mistake, and each healthy set-up."""

import random

import numpy as np
import pytest
import torch
from datasets import Dataset
from tokenizers import processors
from transformers import DataCollatorForLanguageModeling, DataCollatorForSeq2Seq, Trainer, TrainingArguments

import endmark
from support.bench import found
from support.headers import chatml
from support.real_models import SMOL, SMOL_BASE, llama_cpp_sources
from support.trainers import CHATS, ON_A_CPU, PAIRS, base_with_chatml, chat, lora, model_of, sft, tokenizer_of

CALL = {"type": "function", "function": {"name": "look_up", "arguments": {"word": "Paris"}}}
WITH_A_CALL = [
    {"role": "user", "content": "Where is Paris?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "In France."},
    {"role": "assistant", "content": "It is in France."},
]
LONG = [{"messages": chat(question, answer + " And so on." * 20)} for question, answer in PAIRS]
PROSE = [{"text": f"{answer} It lies on a river, and has many bridges."} for _, answer in PAIRS]
ALPACA = [{"text": f"### Instruction:\n{question}\n\n### Response:\n{answer}"} for question, answer in PAIRS]
COMPLETIONS = [{"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in CHATS]
LONG_PROMPTS = [row | {"prompt": [{"role": "user", "content": "Why? " * 60}]} for row in COMPLETIONS]
WITH_GENERATION_BLOCK = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}INSIDE{% endgeneration %}OUTSIDE\n"
    "{% else %}{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def findings(trainer):
    return found(endmark.check_training(trainer), "error", "warning")


def instruct(**settings):
    return tokenizer_of(SMOL, **{"pad_token": "<|endoftext|>"} | settings)


def qwen3():
    return instruct(chat_template=(llama_cpp_sources() / "models/templates/Qwen-Qwen3-0.6B.jinja").read_text())


def masking(inside, outside):
    return instruct(chat_template=WITH_GENERATION_BLOCK.replace("INSIDE", inside).replace("OUTSIDE", outside))


def adding_bos(**settings):
    tokenizer = instruct(bos_token="<|endoftext|>", pad_token="<repo_name>", **settings)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    return tokenizer


def rendered(tokenizer):
    return [{"text": tokenizer.apply_chat_template(row["messages"], tokenize=False)} for row in CHATS]


def rendered_and_then_tokenized():
    """TRL 1.21 gives a text that starts with BOS no second one, so the user's own code must make that mistake."""
    tokenizer = adding_bos(chat_template=chatml(lead="{{ bos_token }}"))
    rows = [{"input_ids": tokenizer.encode(row["text"])} for row in rendered(tokenizer)]
    return {"tokenizer": tokenizer, "rows": rows}


def plain(folder, tokenizer, rows, collator, model=None, **settings):
    arguments = TrainingArguments(str(folder), **ON_A_CPU | settings)
    return Trainer(model or model_of(SMOL), arguments, collator, rows, processing_class=tokenizer)


HEALTHY = {
    "messages": dict,
    "pad is EOS, masked by position": lambda: {"tokenizer": tokenizer_of(SMOL)},
    "completion-only loss": lambda: {"rows": COMPLETIONS},
    "assistant-only loss": lambda: {"tokenizer": masking("<|im_end|>", ""), "assistant_only_loss": True},
    "packing": lambda: {"packing": True, "max_length": 128},
    "wrapped packing": lambda: {"packing": True, "packing_strategy": "wrapped", "max_length": 32},
    "packing that splits": lambda: {"packing": True, "packing_strategy": "bfd_split", "max_length": 36},
    "padding-free": lambda: {"padding_free": True, "max_length": None, "pad_to_multiple_of": 64},
    "a stream": lambda: {"rows": Dataset.from_list(CHATS).to_iterable_dataset(), "max_steps": 1},
    "tool calls": lambda: {"tokenizer": qwen3(), "rows": [{"messages": WITH_A_CALL}] * 4},
    "reasoning": lambda: {"tokenizer": qwen3(), "rows": [{"messages": chat("Why?", "<think>Hm.</think>So.")}] * 4},
    "a rendered text": lambda: {"rows": rendered(instruct())},
    "a LoRA on a chat model": lambda: {"peft": lora()},
    "plain text for a base model": lambda: {"repo": SMOL_BASE, "rows": PROSE, "peft": lora()},
    "truncated plain text": lambda: {"repo": SMOL_BASE, "rows": PROSE, "max_length": 8},
    "Alpaca for a base model": lambda: {"repo": SMOL_BASE, "rows": ALPACA},
    "a full fine-tune of a base": lambda: {"repo": SMOL_BASE, "tokenizer": base_with_chatml()},
    "plain text for a base that ships a template": lambda: {
        "repo": SMOL_BASE,
        "rows": PROSE,
        "tokenizer": base_with_chatml(eos_token="<|endoftext|>"),
        "peft": lora(),
    },
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_set_up(tmp_path, name):
    assert findings(sft(tmp_path, **HEALTHY[name]())) == {}


MISTAKES = {
    "pad is EOS, masked by id": (
        "training-eos-masked",
        lambda: {
            "tokenizer": (tokenizer := tokenizer_of(SMOL)),
            "collator": DataCollatorForLanguageModeling(tokenizer, mlm=False),
            "per_device_train_batch_size": 1,
        },
    ),
    "the mask ends early": (
        "training-eos-masked",
        lambda: {"tokenizer": masking("", "<|im_end|>"), "assistant_only_loss": True},
    ),
    "max_length": ("training-eos-truncated", lambda: {"rows": LONG, "max_length": 60}),
    "max_length within the prompt": ("training-eos-truncated", lambda: {"max_length": 26}),
    "max_length within the system prompt": ("training-eos-truncated", lambda: {"max_length": 8}),
    "max_length drops every row": ("training-no-loss", lambda: {"rows": COMPLETIONS, "max_length": 20}),
    "max_length drops most rows": (
        "training-no-loss",
        lambda: {"rows": LONG_PROMPTS + COMPLETIONS[:2], "max_length": 64},
    ),
    "ShareGPT's roles": (
        "training-format",
        lambda: {"rows": [{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]}] * 4},
    ),
    "max_length with packing": ("training-eos-truncated", lambda: {"rows": LONG, "max_length": 60, "packing": True}),
    "a template without EOS": (
        "training-eos-missing",
        lambda: {"tokenizer": instruct(chat_template=chatml(end=""))},
    ),
    "Alpaca under ChatML": ("training-format", lambda: {"rows": ALPACA}),
    "two BOS": ("training-bos-doubled", rendered_and_then_tokenized),
    "no BOS": (
        "training-bos-missing",
        lambda: {
            "tokenizer": instruct(bos_token="<repo_name>", chat_template=chatml(lead="{{ bos_token }}")),
            "rows": rendered(instruct()),
        },
    ),
    "a template without tool calls": ("training-role-dropped", lambda: {"rows": [{"messages": WITH_A_CALL}] * 4}),
    "frozen embeddings": (
        "token-untrained",
        lambda: {"repo": SMOL_BASE, "tokenizer": base_with_chatml(), "peft": lora()},
    ),
    "only the input embeddings": (
        "token-untrained",
        lambda: {"repo": SMOL_BASE, "tokenizer": base_with_chatml(), "peft": lora(modules_to_save=["embed_tokens"])},
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake(tmp_path, name):
    rule, settings = MISTAKES[name]
    assert found(endmark.check_training(sft(tmp_path, **settings())), "error") == {rule: "error"}


@pytest.mark.parametrize(
    "setting",
    [
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"trainable_token_indices": [1, 2]},
        {"target_modules": ["q_proj", "lm_head"]},
        {"trainable_token_indices": [1]},
        {},
    ],
    ids=str,
)
def test_a_trainer_and_its_saved_adapter_agree_on_whether_the_end_is_trained(tmp_path, setting):
    from peft import get_peft_model

    tokenizer, model = base_with_chatml(), get_peft_model(model_of(SMOL_BASE), lora(**setting))
    rows = [{"input_ids": tokenizer.encode(row["text"])} for row in rendered(tokenizer)]
    trainer = plain(tmp_path, tokenizer, rows, DataCollatorForLanguageModeling(tokenizer, mlm=False), model)
    trainer.save_model(tmp_path / "adapter")
    expected = {"token-untrained": "error"} if setting in ({}, {"trainable_token_indices": [1]}) else {}
    assert (findings(trainer), found(endmark.check(tmp_path / "adapter"), "error")) == (expected, expected)


@pytest.mark.parametrize("tokens", [["<|end|>"], ["<|start|>", "<|end|>"]], ids=len)
def test_new_tokens_with_frozen_embeddings(tmp_path, tokens):
    tokenizer, model = (
        tokenizer_of(SMOL, chat_template=chatml("<|end|>", tokens[0] if tokens[1:] else "")),
        model_of(SMOL),
    )
    tokenizer.add_special_tokens({"eos_token": "<|end|>", "additional_special_tokens": tokens})
    assert findings(sft(tmp_path, tokenizer=tokenizer, model=model))["tokenizer-rows"] == "error"
    model = model_of(SMOL)
    model.resize_token_embeddings(len(tokenizer))
    trainer = sft(tmp_path, tokenizer=tokenizer, model=model, peft=lora())
    trainer.save_model(tmp_path / "adapter")
    assert findings(trainer) == found(endmark.check(tmp_path / "adapter"), "error") == {"token-untrained": "error"}


def test_the_finding_reads_as_a_compilers(tmp_path):
    trainer = sft(tmp_path, **MISTAKES["pad is EOS, masked by id"][1]())
    lines = str(endmark.check_training(trainer)).splitlines()
    assert lines[0].endswith("the model will not learn to stop: EOS is masked out of the loss in 8 of 8 rows")
    assert lines[1].startswith("  row 1: ") and lines[1].index("<|im_end|>", 30) == lines[2].index("^")
    assert lines[2].endswith("^^^^^^^^^^ label -100, because pad_token is also <|im_end|> (2)")


def test_a_few_rows_give_a_warning(tmp_path):
    report = endmark.check_training(sft(tmp_path, [*CHATS, LONG[0]], max_length=64))
    assert (report.ok, [each.evidence[:6] for each in report.findings]) == (True, ["row 9:"])


def test_a_plain_trainer_with_split_tokens_or_no_loss(tmp_path):
    tokenizer = instruct(padding_side="left")
    texts, collator = [row["text"] for row in rendered(tokenizer)], DataCollatorForSeq2Seq(tokenizer)

    def check(labels=lambda ids: ids, **options):
        rows = [{"input_ids": ids, "labels": labels(ids)} for ids in tokenizer(texts, **options)["input_ids"]]
        return findings(plain(tmp_path, tokenizer, rows, collator))

    assert check() == {}
    assert check(split_special_tokens=True) == {"training-eos-split": "error"}
    assert check(lambda ids: [-100] * len(ids)) == {"training-no-loss": "error"}
    assert check(lambda ids: [*ids[1:], -100]) == {"training-labels-shifted": "warning"}
    assert check(truncation=True, max_length=40)["training-eos-truncated"] == "error"


def test_a_tokenizer_that_loading_has_changed_and_a_special_word(tmp_path):
    tokenizer = tokenizer_of(SMOL, as_it_is=False)
    tokenizer.add_special_tokens({"additional_special_tokens": ["Paris"]})
    assert findings(sft(tmp_path, tokenizer=tokenizer)) == {
        "source-tokenizer": "warning",
        "tokenizer-special-word": "warning",
    }


def test_nothing_is_run_or_changed(tmp_path):
    class Noisy(DataCollatorForLanguageModeling):
        def __call__(self, rows):
            self.draws = random.random(), np.random.rand(), torch.rand(1)
            return super().__call__(rows)

    def state():
        randomness = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        owners = trainer, trainer.data_collator, trainer.model.generation_config
        return randomness, [dict(vars(each)) for each in owners], list(trainer.accelerator._dataloaders)

    trainer = sft(tmp_path, collator=Noisy(instruct(), mlm=False), per_device_train_batch_size=1)
    calls = []
    trainer.model.get_input_embeddings().register_forward_hook(lambda *_: calls.append(1))
    before = state()
    assert endmark.check_training(trainer).ok
    assert (state() == before, calls) == (True, [])


def test_what_is_no_trainer_or_has_no_labels_is_refused(tmp_path):
    with pytest.raises(endmark.EndmarkError, match="takes a transformers Trainer"):
        endmark.check_training("model")
    with pytest.raises(endmark.EndmarkError, match="needs batches with input_ids and labels"):
        endmark.check_training(plain(tmp_path, instruct(), [{"input_ids": [1, 2]}], None))
    with pytest.raises(endmark.EndmarkError, match="the collator fails on the batch of row 1: ValueError"):
        endmark.check_training(sft(tmp_path, collator=DataCollatorForLanguageModeling(instruct(), mlm=False)))
