"""Starts vLLM's command line with the two patches that vllm-gguf-plugin needs to run an f16 GGUF on a CPU."""

from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod, VocabParallelEmbedding
from vllm_gguf_plugin.quantization.config import GGUFConfig
from vllm_gguf_plugin.weights_adapter.default import GGUFWeightsAdapter

HEAD_SIZE = 64


def unquantized(_, layer, prefix):
    if isinstance(layer, LinearBase):
        return UnquantizedLinearMethod()
    return UnquantizedEmbeddingMethod() if isinstance(layer, VocabParallelEmbedding) else None


def unpermuted(_, name, weight):
    """Undoes the converter's reordering of the rows of Q and K."""
    if not name.endswith(("q_proj.weight", "k_proj.weight")):
        return weight
    return weight.reshape(-1, HEAD_SIZE // 2, 2, weight.shape[-1]).swapaxes(1, 2).reshape(weight.shape)


# At the top level, so that the processes which vLLM spawns apply them too.
GGUFConfig.get_quant_method = unquantized
GGUFWeightsAdapter.transform_weight = unpermuted

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
