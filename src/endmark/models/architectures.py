"""Groups of architectures, by the names that `general.architecture` gives them."""

GEMMA4 = "gemma4"
BERT = "bert"
"""Also RoBERTa, XLM-R and DistilBERT, which have the same layers."""
BERT_ARCHITECTURES = (BERT, "nomic-bert", "nomic-bert-moe", "jina-bert-v2", "jina-bert-v3")
ENCODER_ARCHITECTURES = (
    *BERT_ARCHITECTURES,
    *("modern-bert", "neo-bert", "eurobert", "t5encoder", "llama-embed", "gemma-embedding", "gemma-embedding2"),
)
ENCODER_DECODER_ARCHITECTURES = (
    "t5",
    "mt5",
    "umt5",
    "longt5",
    "bart",
    "mbart",
    "marian",
    "pegasus",
    "m2m_100",
    "whisper",
)
# They use bidirectional attention, and still generate text.
DIFFUSION_ARCHITECTURES = ("dream", "llada", "llada-moe", "rnd1")
