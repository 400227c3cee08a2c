"""The model types with RoPE that transformers 4.57 has, with the `rope_theta` that it takes if config.json has none."""

_BY_BASE = {
    10_000: "arcee aria_text chameleon code_llama cohere cohere2 deepseek_v2 deepseek_v3 diffllama doge dots1 "
    "exaone4 falcon gemma gemma2 glm glm4 glm4_moe glm4v_moe_text glm4v_text granite granitemoe "
    "granitemoehybrid granitemoeshared hunyuan_v1_dense hunyuan_v1_moe jetmoe llama ministral mistral "
    "moonshine moshi nemotron olmo olmo2 olmo3 olmoe open-llama phi phi3 phi4_multimodal qwen2 qwen2_moe "
    "qwen3 qwen3_moe qwen3_next recurrent_gemma seed_oss stablelm starcoder2 vaultgemma zamba2",
    25_000: "fuyu persimmon",
    100_000: "falcon_h1 helium kyutai_speech_to_text",
    150_000: "gpt_oss",
    500_000: "bitnet blt csm ernie4_5 ernie4_5_moe evolla flex_olmo llama4_text",
    1_000_000: "gemma3_text gemma3n_text lfm2 minimax mixtral phimoe qwen2_5_vl_text qwen2_vl_text",
    2_000_000: "smollm3",
    5_000_000: "qwen3_vl_moe_text qwen3_vl_text",
    10_000_000: "longcat_flash",
    12_000_000: "apertus",
}
DEFAULT_ROPE_BASES = {name: float(base) for base, names in _BY_BASE.items() for name in names.split()}
