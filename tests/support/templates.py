"""Chat templates written for the tests, one for each way of ending a turn."""

TURNS = "{% for m in messages %}BODY{% endfor %}{% if add_generation_prompt %}PROMPT{% endif %}"
CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function.arguments | tojson }}</call>{% endfor %}"


def turns(body, prompt="", lead="", tail=""):
    return lead + TURNS.replace("BODY", body).replace("PROMPT", prompt) + tail


# No closer: the next role's opener ends the turn, as in GLM.
OPENERS = turns(
    "{{ {'user': '<|user|>', 'assistant': '<|assistant|>', 'tool': '<|observation|>'}[m.role] }}{{ m.content }}"
    + CALLS,
    "<|assistant|>",
    lead="[gMASK]<sop>",
)

# Reasoning and earlier answers end on one token, the last answer and a tool call on their own, as in gpt-oss.
HARMONY = turns(
    "{% if m.thinking %}<|start|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>{{ m.role }}<|message|>{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' and loop.last %}<|return|>{% else %}<|end|>{% endif %}",
    "<|start|>assistant",
)

# The EOS variable ends an answer, as in Mistral.
INSTRUCT = turns(
    "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% else %}{{ m.content + eos_token }}{% endif %}",
    lead="{{ bos_token }}",
)

GEMMA = turns(
    "<start_of_turn>{{ m.role }}\n{{ m.content }}<end_of_turn>\n", "<start_of_turn>model\n", lead="{{ bos_token }}"
)
