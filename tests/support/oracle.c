// Prints what libllama makes of a vocabulary: its stop set, and one letter with and without special tokens.
#include <stdio.h>

#include "llama.h"

static void print_tokens(const struct llama_vocab *vocab, const char *name, bool add_special) {
    llama_token tokens[16];
    int count = llama_tokenize(vocab, "a", 1, tokens, 16, add_special, false);
    printf(", \"%s\": [", name);
    for (int i = 0; i < count; i++) printf("%s%d", i ? ", " : "", tokens[i]);
    printf("]");
}

int main(int argc, char **argv) {
    struct llama_model_params params = llama_model_default_params();
    params.vocab_only = true;
    struct llama_model *model = argc == 2 ? llama_model_load_from_file(argv[1], params) : NULL;
    if (!model) return 1;
    const struct llama_vocab *vocab = llama_model_get_vocab(model);
    printf("{\"stop\": [");
    for (int id = 0, found = 0; id < llama_vocab_n_tokens(vocab); id++) {
        if (llama_vocab_is_eog(vocab, id)) printf("%s%d", found++ ? ", " : "", id);
    }
    printf("]");
    print_tokens(vocab, "plain", false);
    print_tokens(vocab, "wrapped", true);
    printf("}\n");
    return 0;
}
