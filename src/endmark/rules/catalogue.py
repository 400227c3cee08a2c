"""Every rule's id, with its explanation. docs/rules.md is written from this table."""

from typing import NamedTuple


class Rule(NamedTuple):
    title: str
    explanation: str


RULES = {
    "stop-missing": Rule(
        "A token that must end generation does not.",
        "The chat template, a source file or a list key such as `eos_token_ids` names an end that the engine "
        "does not stop on, or `suppress_tokens` bans it. The repair uses a free EOT or EOM key, then a FIM key "
        "that the model has no use for. transformers reads only the EOS, so for it the answer's end becomes the "
        "EOS, unless the template writes the old one. No edit reaches vLLM.",
    ),
    "stop-on-text": Rule(
        "Ordinary text ends generation.",
        "A stop key, or a stale id in the source, names a token such as a comma; the repair corrects or removes "
        "the key. llama.cpp also stops on some tokens by name, such as `</s>`, which is an HTML tag in Gemma 3 "
        "and Qwen. No key changes that, so it is a warning.",
    ),
    "stop-mid-turn": Rule(
        "Generation ends between the reasoning and the answer.",
        "The engine stops on a token that the template writes in the middle of a turn, such as gpt-oss's "
        "`<|end|>`. If a key causes it, the repair corrects or removes the key.",
    ),
    "eos-mismatch": Rule(
        "The GGUF and its Hugging Face tokenizer name different EOS tokens.",
        "vLLM takes the tokenizer's, which may be null, and runs past the GGUF's. It is a note where "
        "`generation_config.json` lists the GGUF's EOS too. No edit to the GGUF helps.",
    ),
    "eos-suspect": Rule(
        "The EOS key names a token that starts a text, or the unknown token.",
        "The vocabulary has an end token as well, so the key is probably off by one. This is a doubt.",
    ),
    "id-absent": Rule(
        "A generator has no EOS key, and no default fits.",
        "A BPE vocabulary then stops on id 11, usually a comma. The repair takes the EOS from the source or the "
        "template, or else the vocabulary's only end token.",
    ),
    "id-out-of-range": Rule(
        "A key names an id that the vocabulary lacks.",
        "llama.cpp falls back on its default and transformers fails to load. The repair gives a needed key its "
        "token and removes any other. It is a warning for a key that llama.cpp does not need, such as padding.",
    ),
    "key-type": Rule(
        "A key is stored with the wrong type.",
        "llama.cpp loads ids and pooling only as UINT32, flags as BOOL, and token types as INT32. The repair "
        "stores the same value with the right type.",
    ),
    "flag-aborts": Rule(
        "A flag adds a token that has no id.",
        "llama.cpp aborts on the first input. The repair sets the id where only one token can be meant, and "
        "clears the flag where the model has no such token.",
    ),
    "vocabulary-unloadable": Rule(
        "llama.cpp cannot load the vocabulary.",
        "Two tokens have one text, the list of types is too short, or the name says Phi-3 and a token that "
        "llama.cpp then demands is absent. Convert the model again.",
    ),
    "marker-type": Rule(
        "A turn marker has the wrong token type.",
        "A NORMAL marker is split into pieces in the prompt; the repair makes it CONTROL. Tags such as `<think>` "
        "and `<tool_call>` are never retyped, because parsers must see them. A USER_DEFINED closer is a warning.",
    ),
    "marker-absent": Rule(
        "The template ends an answer with a marker that is no token.",
        "Either the model spells it in pieces, and needs a stop string, or the template is another model's. "
        "This is a warning.",
    ),
    "template-broken": Rule(
        "The chat template does not parse, or exceeds its limits.",
        "This is a warning. The checks that need the template are skipped, and the others run.",
    ),
    "prefix-missing": Rule(
        "Inputs lack their first token.",
        "The source or a known family starts each input with a token that the engine does not add. The repair "
        "sets `add_bos_token`. Keys can hold only one token at each end.",
    ),
    "prefix-unwanted": Rule(
        "Inputs get a first token that the source does not add.",
        "The repair clears `add_bos_token`. It is a doubt where other evidence contradicts the source, as the "
        "tokenizer class does for DeepSeek's models and the vocabulary for Llama 3.",
    ),
    "prefix-wrong": Rule(
        "Inputs start with another token than the model's.",
        "This includes a BOS that is ordinary text, if a flag or the template uses it. The repair sets `bos_token_id`.",
    ),
    "prefix-doubled": Rule(
        "Chat prompts start with two BOS tokens.",
        "The template writes BOS and the tokenizer adds it by default. Ollama drops one only if `add_bos_token` "
        "is present, so the repair writes it. A template that writes BOS twice is a warning.",
    ),
    "suffix-missing": Rule(
        "An embedder's inputs lack their last token.",
        "With last-token pooling the vector is then read at the wrong position. The repair sets `add_eos_token`. "
        "A last-token embedder of an unknown family, without a source, is a doubt.",
    ),
    "suffix-wrong": Rule(
        "An embedder's inputs end with another token than the model's.",
        "The repair makes that token the EOS and keeps the old one as EOT. For WordPiece it sets the separator.",
    ),
    "suffix-unwanted": Rule(
        "A token is appended to inputs that need none.",
        "A chat prompt that ends with EOS looks finished. The repair clears `add_eos_token`, except where the "
        "model may be an embedder, or other evidence contradicts the source. llama-cpp-python appends any separator "
        "to completions, so for it that key goes.",
    ),
    "pair-layout": Rule(
        "A reranker's query and document are joined wrongly.",
        "BERT needs `CLS A SEP B SEP` and RoBERTa `BOS A EOS EOS B EOS`. The repair changes the fewest flags "
        "and ids that give the layout.",
    ),
    "pooling-missing": Rule(
        "An embedder or reranker names no pooling.",
        "The repair writes the source's or the family's; without either it is a doubt. For a pair reranker it is "
        "a warning, as llama-server's `--reranking` stands in for the key.",
    ),
    "pooling-wrong": Rule("The pooling is not the model's.", "The repair writes the source's or the family's."),
    "pooling-unwanted": Rule(
        "A generator has a pooling key.",
        "Ollama then refuses to chat with it, even if the value is 0. The repair removes the key.",
    ),
    "pooling-unsupported": Rule(
        "The source pools in a way that no key can express.",
        "A GGUF holds one of mean, CLS and last, over every token. Max, weighted and joined modes are errors, "
        "and `include_prompt: false` is a warning.",
    ),
    "rerank-prompt-missing": Rule(
        "A yes/no reranker lacks its prompt.",
        "`tokenizer.chat_template.rerank` is absent, or has no place for the query or the document. The repair "
        "writes the family's prompt.",
    ),
    "rerank-head-missing": Rule(
        "A reranker lacks the tensor that gives its score.",
        "For a Qwen3 yes/no reranker, `fix -o` adds `cls.output.weight` from the source's output rows or the "
        "GGUF's own. Where it cannot, the pooling is not repaired either, as it would give junk that looks like "
        "scores.",
    ),
    "rerank-head-differs": Rule(
        "llama.cpp computes a reranker's head in another way than the source.",
        "It applies tanh where DistilBERT has ReLU. Only the source shows this, and `serve --source` cures it.",
    ),
    "pooler-dropped": Rule(
        "A BERT reranker lost its pooler.",
        "The converter drops `pooler.dense`, so scores are on another scale. Restoring it alone gives plausible "
        "scores in the wrong order, so the only cure is `serve --source`.",
    ),
    "segments-needed": Rule(
        "A reranker needs segment ids, which llama.cpp never sends.",
        "BERT marks the document with segment 1. Without that the order of results is wrong. "
        "`serve --source` cures it.",
    ),
    "dense-dropped": Rule(
        "An embedder lost the dense layers that follow its pooling.",
        "Its vectors are then in another space. `fix --source S -o OUT` adds them to EmbeddingGemma. "
        "For other models `serve --source` applies them.",
    ),
    "tokenizer-differs": Rule(
        "llama.cpp tokenizes some scripts differently from the source.",
        "Its WordPiece normalizer is not BERT's for Korean, Hindi and decomposed accents. This is a note, given "
        "with a source, or a warning where it lowercases the text of a cased model. `verify` measures the effect, "
        "and `serve --source` removes it.",
    ),
    "truncation-differs": Rule(
        "The source cuts long inputs, or its vectors, where the engine does not.",
        "The model was measured at `max_seq_length` and `truncate_dim`. This is a note; "
        "`serve --source --truncate` cuts there.",
    ),
    "prompts-dropped": Rule(
        "The source has named prompts, which a GGUF cannot hold.",
        "This is a note, or a warning where one of them is the default. `serve --source` applies them.",
    ),
    "source-disagrees": Rule(
        "A source's own files disagree.",
        "A flag contradicts the post-processor, the tokenizer's EOS is not among the generation config's, or a "
        "named token or id is no special token of the vocabulary. Or the source is an embedder, and the GGUF has a "
        "reranker's head. This is a warning.",
    ),
    "conversion-loses": Rule(
        "Only the post-processor says that a source appends a token.",
        "Older converters miss it, which is how Qwen3-Embedding's GGUFs lost their suffix. This is a warning.",
    ),
    "quantizations-disagree": Rule(
        "Files of one model will not behave alike.",
        "In a run over several files, those with one name, architecture and size are compared by what llama.cpp "
        "will do with them. Each file that is not with a clear majority gets this warning.",
    ),
    "repair-interrupted": Rule(
        "A repair in place has begun and not ended.",
        "The header may be half written. `endmark fix --in-place` finishes the repair, and `endmark undo` gives "
        "back the original.",
    ),
    "unreadable": Rule(
        "One model in a run over several cannot be read.",
        "The others are still checked, and the exit status is 2.",
    ),
    "source-ignored": Rule(
        "The source files beside a GGUF were not used.",
        "They are unreadable, or belong to another model or another kind of model. This is a note.",
    ),
}
