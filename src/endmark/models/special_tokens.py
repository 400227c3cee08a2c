"""What the text of a token says about its role, across model families."""

import re

REASONING_START, REASONING_END = "<think>", "</think>"
CHATML_TURN_START = "<|im_start|>"
WORDPIECE_UNKNOWN = "[UNK]"
BOS_NAMES = ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "<｜begin▁of▁sentence｜>", "[CLS]")
SEP_NAMES = ("[SEP]", "</s>")
UNKNOWN_NAMES = (WORDPIECE_UNKNOWN, "<unk>")
MASK_NAMES = ("[MASK]", "<mask>")

_PARSED_TAG = re.compile(r"think|thought|reason|tool|function|answer|response", re.IGNORECASE)
_REASONING_WORD = re.compile(r"think|thought|reason", re.IGNORECASE)
# gpt-oss writes <|channel|> and <|message|> before each part of its reply.
_CHANNEL_HEADER = re.compile(r"channel|message\|>", re.IGNORECASE)
_INFILL_OR_BARRED = re.compile(r"fim|[|｜]", re.IGNORECASE)


def is_parsed_tag(text: str) -> bool:
    """Whether a token delimits reasoning, an answer or a tool call, as `<think>` and `<tool_call>` do.

    The engine's parser must see such a tag in the reply, which it would not if the tag were a CONTROL token.
    """
    return _PARSED_TAG.search(text) is not None


def opens_or_closes_reasoning(text: str) -> bool:
    return _REASONING_WORD.search(text) is not None


def occurs_inside_an_answer(text: str) -> bool:
    """Whether a model may write this special token in the middle of its turn."""
    return is_parsed_tag(text) or _CHANNEL_HEADER.search(text) is not None


def is_structural_token(text: str) -> bool:
    """Whether an added token gives a prompt its structure. Others, such as Gemma's HTML tags, encode ordinary text."""
    return is_parsed_tag(text) or _INFILL_OR_BARRED.search(text) is not None
