"""Names of the GGUF keys that hold a token contract."""

ARCHITECTURE = "general.architecture"
TYPE = "general.type"
NAME = "general.name"
BASENAME = "general.basename"
FINETUNE = "general.finetune"
SIZE_LABEL = "general.size_label"
TAGS = "general.tags"
BASE_MODEL_URL = "general.base_model.0.repo_url"
SPLIT_NUMBER = "split.no"
SPLIT_COUNT = "split.count"

TOKENIZER_MODEL = "tokenizer.ggml.model"
PRE_TOKENIZER = "tokenizer.ggml.pre"
TOKENS = "tokenizer.ggml.tokens"
TOKEN_TYPES = "tokenizer.ggml.token_type"
SCORES = "tokenizer.ggml.scores"
MERGES = "tokenizer.ggml.merges"
SPACE_PREFIX = "tokenizer.ggml.add_space_prefix"
PREPEND_SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"
SQUEEZE_SPACES = "tokenizer.ggml.remove_extra_whitespaces"
CHARSMAP = "tokenizer.ggml.precompiled_charsmap"
NFC = "tokenizer.ggml.normalizer.nfc"
STRIP_ACCENTS = "tokenizer.ggml.normalizer.strip_accents"
CLEAN_SPACES = "tokenizer.ggml.clean_spaces"
SEGMENT_COUNT = "tokenizer.ggml.token_type_count"
LOWERCASE = "tokenizer.ggml.normalizer.lowercase"
SUPPRESS = "tokenizer.ggml.suppress_tokens"
CHAT_TEMPLATE = "tokenizer.chat_template"
TEMPLATE_NAMES = "tokenizer.chat_templates"
RERANK_PROMPT = "tokenizer.chat_template.rerank"

BOS = "tokenizer.ggml.bos_token_id"
EOS = "tokenizer.ggml.eos_token_id"
EOT = "tokenizer.ggml.eot_token_id"
EOM = "tokenizer.ggml.eom_token_id"
UNK = "tokenizer.ggml.unknown_token_id"
SEP = "tokenizer.ggml.seperator_token_id"  # The format spells it so.
PAD = "tokenizer.ggml.padding_token_id"
MASK = "tokenizer.ggml.mask_token_id"
FIM_PRE = "tokenizer.ggml.fim_pre_token_id"
FIM_SUF = "tokenizer.ggml.fim_suf_token_id"
FIM_MID = "tokenizer.ggml.fim_mid_token_id"
FIM_PAD = "tokenizer.ggml.fim_pad_token_id"
FIM_REP = "tokenizer.ggml.fim_rep_token_id"
FIM_SEP = "tokenizer.ggml.fim_sep_token_id"

ADD_BOS = "tokenizer.ggml.add_bos_token"
ADD_EOS = "tokenizer.ggml.add_eos_token"
ADD_SEP = "tokenizer.ggml.add_sep_token"

EOS_KEYS = (EOS, EOT, EOM)
STOP_KEYS = (*EOS_KEYS, FIM_PAD, FIM_REP, FIM_SEP)
ID_KEYS = (BOS, *STOP_KEYS, UNK, SEP, PAD, MASK, FIM_PRE, FIM_SUF, FIM_MID)
# Older names, which llama.cpp still reads.
OLD_FIM_KEYS = {
    FIM_PRE: "tokenizer.ggml.prefix_token_id",
    FIM_SUF: "tokenizer.ggml.suffix_token_id",
    FIM_MID: "tokenizer.ggml.middle_token_id",
}
FLAGS = (ADD_BOS, ADD_EOS, ADD_SEP)
EOS_LIST = "tokenizer.ggml.eos_token_ids"
# They say what the publisher meant, but llama.cpp reads neither.
STOP_LISTS = (EOS_LIST, "tokenizer.ggml.eog_token_ids")

# After the architecture's name.
CAUSAL = "attention.causal"
CLASSIFIER_LABELS = "classifier.output_labels"

EMBEDDINGS = "token_embd.weight"
OUTPUT = "output.weight"
SEGMENT_EMBEDDINGS = "token_types.weight"
# A reranker's head: the optional first layer, and the layer that gives the score.
POOLER = "cls.weight"
CLASSIFIER = "cls.output.weight"

# The values of `<architecture>.pooling_type`, by number.
POOLING_NAMES = ("none", "mean", "cls", "last", "rank")
