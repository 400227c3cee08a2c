"""Installs the engines and converts the models ahead of the tests, which otherwise do so on first use."""

from support import architectures, real_models, tiny_models
from support.engines import BUILDS, llama_cpp
from support.real_models import E5, MINILM, MS_MARCO, MULTILINGUAL, SMOL, SMOL_VLM, converted

PRECISIONS = {
    SMOL: ("f32", "q8_0"),
    SMOL_VLM: ("q8_0",),
    MINILM: ("f32", "f16", "q8_0"),
    MS_MARCO: ("f32", "f16", "q8_0"),
    E5: ("f32", "f16"),
    MULTILINGUAL: ("f16",),
}

if __name__ == "__main__":
    for build in BUILDS:
        llama_cpp(build)
    for repo, precisions in PRECISIONS.items():
        for precision in precisions:
            converted(repo, precision)
    real_models.snapshot(real_models.SMOL_BASE)
    real_models.projector(SMOL_VLM)
    real_models.never_stopping_smol()
    real_models.last_token_smol()
    tiny_models.tiny_cased_bert()
    tiny_models.tiny_decoder()
    tiny_models.tiny_modernbert()
    tiny_models.tiny_roberta(real_models.ROBERTA)
    tiny_models.tiny_roberta(real_models.XLM_R)
    architectures.tiny("llama")
