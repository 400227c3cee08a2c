"""What helps where no edit to the header does."""

NAME_THE_SOURCE = "check again with --source FOLDER_OR_HUB_NAME to settle it"
CONVERT_AGAIN = "convert the model again, with a current convert_hf_to_gguf.py"
SERVE = "no key cures it; `endmark serve` does"
SERVE_WITH_SOURCE = "no key cures it; `endmark serve --source` does"


def choose_token(key: str) -> str:
    return f"name the token yourself: endmark fix --set {key.rpartition('.')[2]}=TOKEN"


def tell_vllm(stop: tuple[int, ...]) -> str:
    return (
        "no edit to the GGUF helps; install endmark beside vLLM, whose plugin then applies the contract, or use "
        f"`endmark export`, `endmark serve --upstream`, or stop_token_ids {list(stop)} in each request"
    )


def tell_transformers(stop: tuple[int, ...]) -> str:
    return f"use endmark.for_transformers(), or `endmark export`, or pass eos_token_id={list(stop)} to generate()"
