"""The texts of the probe chats, which are searched for in a template's output and quoted in findings."""

import re
from itertools import permutations

from endmark.formats.template import chats, go_template, probes

TEXTS = [probes.QUESTION, probes.ANSWER, probes.FOLLOW_UP, probes.THOUGHT, probes.ARGUMENT, probes.NEXT_ARGUMENT]
TEXTS += [probes.RESULT, chats.SYSTEM, chats.REMINDER, go_template.PENDING_RESPONSE]


def test_probe_texts_are_plain_sentences_that_escaping_leaves_unchanged():
    assert all(re.fullmatch(r"[A-Z][a-z]+( [A-Za-z]+)+", text) for text in TEXTS)


def test_no_probe_text_contains_another():
    assert not any(one in other for one, other in permutations(TEXTS, 2))
