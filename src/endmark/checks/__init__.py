"""For each aspect: what the model needs, and the rules that explain a difference. Nothing here does I/O.

An aspect's module is `NAME.py`, or `NAME/rules.py` if it needs a folder. It has some of these functions:

    needed(model)                             the aspect's needed values, by name
    explain(model, comparison)                a `Problem` for each difference in one engine
    check_header(model, comparison, vocab)    what is suspect in the header, for each engine built on llama.cpp
    check_model(model)                        what holds in every engine
"""
