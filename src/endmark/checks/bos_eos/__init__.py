"""The BOS, EOS and SEP tokens that are added around an input."""
