"""A Llama-like model of `transformers` in llama.cpp, on one thread."""

import re
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "o_proj": "attn_output",
    **{f"{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}


def _write(model, path: Path, kind: gguf.GGMLQuantizationType) -> None:
    config, file = model.config, gguf.GGUFWriter(path, "llama")
    assert config.tie_word_embeddings
    file.add_tokenizer_model("none")
    file.add_vocab_size(config.vocab_size)
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_block_count(config.num_hidden_layers)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    for key, parameter in model.model.named_parameters():
        layer, weight = key.split(".")[-2], parameter.detach().numpy()
        if layer in ("q_proj", "k_proj"):  # llama.cpp rotates neighbours, not a head's halves
            halves = weight.reshape(-1, 2, config.head_dim // 2, weight.shape[1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        block = re.match(r"layers\.(\d+)", key)
        name = f"{f'blk.{block[1]}.' if block else ''}{_NAMES[layer]}.weight"
        if weight.ndim == 1:
            file.add_tensor(name, weight)
        else:
            file.add_tensor(name, gguf.quantize(weight, kind), raw_dtype=kind)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


class LlamaStream:
    """Unless `all_logits` is set, a push computes only those of its last token."""

    def __init__(
        self, model, folder: str, kind: str, length: int, all_logits: bool = False
    ) -> None:
        if not (path := Path(folder, f"{kind}.gguf")).exists():
            _write(model, path, gguf.GGMLQuantizationType[kind])
        options = {"n_threads": 1, "n_threads_batch": 1, "logits_all": all_logits}
        self.llama = llama_cpp.Llama(str(path), n_ctx=length, verbose=False, **options)
        self.weight_bytes, self.reset = path.stat().st_size, self.llama.reset

    def push(self, ids: np.ndarray) -> np.ndarray:
        start = self.llama.n_tokens
        self.llama.eval(ids[0].tolist())
        return self.llama.scores[None, start : self.llama.n_tokens]
