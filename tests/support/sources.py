"""Source folders for the models of `headers`, with post-processors serialized by `tokenizers` itself."""

import json

from tokenizers import processors

from support.headers import CONTROL, NORMAL, USER_DEFINED


def serialized(processor):
    return json.loads(processor.__getstate__())


def template_processor(model, single, pair=None):
    names = {item.split(":")[0] for item in f"{single} {pair or ''}".split() if not item.startswith("$")}
    specials = [(name, model[name]) for name in names]
    return serialized(processors.TemplateProcessing(single=single, pair=pair, special_tokens=specials))


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, indent=1), encoding="utf-8")


def write_source(folder, model, *, single=None, pair=None, post=None, pooling=None, dense=0, files=None, **tokenizer):
    """Other keyword arguments go into tokenizer_config.json, and `files` holds further documents by name."""
    texts = model.tokens
    if model.tokenizer == "bert":
        respelled = [t[1:] if t.startswith("▁") else f"##{t}" for t in texts]
        texts = [new if kind == NORMAL else old for old, new, kind in zip(texts, respelled, model.types, strict=True)]
    documents = {
        "tokenizer.json": {
            "model": {
                "type": "WordPiece" if model.tokenizer == "bert" else "BPE",
                "vocab": {text: token for token, text in enumerate(texts)},
            },
            "added_tokens": [
                {"id": token, "content": texts[token], "special": kind == CONTROL}
                for token, kind in enumerate(model.types)
                if kind in (CONTROL, USER_DEFINED)
            ],
            "post_processor": template_processor(model, single, pair) if single else post,
        },
        "tokenizer_config.json": tokenizer,
    }
    if pooling is not None:
        modules = [("Transformer", ""), ("Pooling", "1_Pooling"), *[("Dense", f"{n + 2}_Dense") for n in range(dense)]]
        documents["modules.json"] = [{"type": f"sentence_transformers.models.{t}", "path": p} for t, p in modules]
        documents["1_Pooling/config.json"] = pooling if isinstance(pooling, dict) else {"pooling_mode": pooling}
    for name, document in (documents | (files or {})).items():
        if document is not None:
            write_json(folder / name, document)
    return folder


def generation(eos):
    return {"generation_config.json": {"eos_token_id": eos}}
