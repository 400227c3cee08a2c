"""Real trainers for SmolLM2, and rows to train them on."""

import copy
from functools import cache

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

from support.headers import chatml
from support.real_models import SMOL, SMOL_BASE, snapshot

CAPITALS = {"France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Japan": "Tokyo", "Peru": "Lima", "Cuba": "Havana"}
PAIRS = [(f"What is the capital of {land}?", f"The capital of {land} is {city}.") for land, city in CAPITALS.items()]
PAIRS += [("Say hi.", "Hi!"), ("Name a fruit.", "An apple.")]
ON_A_CPU = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


CHATS = [{"messages": chat(*pair)} for pair in PAIRS]


@cache
def _model(repo):
    return AutoModelForCausalLM.from_pretrained(snapshot(repo), dtype=torch.float32)


def model_of(repo, layers=1):
    """The checks need only the embeddings, and one layer is quick to copy."""
    model = _model(repo)
    every_layer, model.model.layers = model.model.layers, model.model.layers[:layers]
    try:
        return copy.deepcopy(model)
    finally:
        model.model.layers = every_layer


def tokenizer_of(repo, as_it_is=True, **settings):
    """AutoTokenizer drops a step of SmolLM2's pre-tokenizer, which is a finding of its own."""
    tokenizer = (PreTrainedTokenizerFast if as_it_is else AutoTokenizer).from_pretrained(snapshot(repo))
    for name, value in settings.items():
        setattr(tokenizer, name, value)
    return tokenizer


def base_with_chatml(**settings):
    usual = {"chat_template": chatml(), "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    return tokenizer_of(SMOL_BASE, **usual | settings)


def lora(**settings):
    return LoraConfig(**{"r": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings)


def sft(folder, rows=CHATS, repo=SMOL, tokenizer=None, model=None, peft=None, collator=None, **config):
    return SFTTrainer(
        model=model or model_of(repo),
        processing_class=tokenizer or tokenizer_of(repo, pad_token="<|endoftext|>"),
        train_dataset=Dataset.from_list(rows) if isinstance(rows, list) else rows,
        peft_config=peft,
        data_collator=collator,
        args=SFTConfig(str(folder), gradient_checkpointing=False, **ON_A_CPU | config),
    )
