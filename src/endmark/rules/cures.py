"""What helps where no edit to the header does."""

NAME_THE_SOURCE = "check again with --source FOLDER_OR_HUB_NAME to settle it"
CONVERT_AGAIN = "convert the model again, with a current convert_hf_to_gguf.py"
SEND_IDS = "tokenize with the source's tokenizer and send ids, or use an engine that reads the source's files"
USE_THE_SOURCE = "no key holds this; run the source model in sentence-transformers or vLLM"


def choose_token(key: str) -> str:
    return f"name the token yourself: endmark fix --set {key.rpartition('.')[2]}=TOKEN"


def tell_vllm(stop: tuple[int, ...]) -> str:
    return (
        f'no edit to the GGUF helps; put "eos_token_id": {list(stop)} in the generation_config.json '
        "that vLLM reads, or send these as stop_token_ids"
    )


def tell_transformers(stop: tuple[int, ...]) -> str:
    return f"pass eos_token_id={list(stop)} to generate()"
