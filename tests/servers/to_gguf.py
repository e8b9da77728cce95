"""Write SmolLM2 (Llama layout) as an f16 GGUF file. usage: to_gguf.py SNAPSHOT_DIR OUT"""

import json
import pathlib
import sys

import gguf
import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
from safetensors.numpy import load_file

src = pathlib.Path(sys.argv[1])
c = json.loads((src / "config.json").read_text())
w = gguf.GGUFWriter(sys.argv[2], "llama")
heads, kv = c["num_attention_heads"], c["num_key_value_heads"]
w.add_name("smol")
w.add_block_count(c["num_hidden_layers"])
w.add_context_length(c["max_position_embeddings"])
w.add_embedding_length(c["hidden_size"])
w.add_feed_forward_length(c["intermediate_size"])
w.add_head_count(heads)
w.add_head_count_kv(kv)
w.add_rope_freq_base(c["rope_theta"])
w.add_layer_norm_rms_eps(c["rms_norm_eps"])
w.add_rope_dimension_count(c["hidden_size"] // heads)
t = json.loads((src / "tokenizer.json").read_text())
vocab, special = t["model"]["vocab"], {a["id"] for a in t["added_tokens"]}
w.add_tokenizer_model("gpt2")
w.add_tokenizer_pre("smollm")
w.add_token_list(sorted(vocab, key=vocab.get))
w.add_token_types([3 if i in special else 1 for i in range(len(vocab))])
gguf.SpecialVocab(src, load_merges=True).add_to_gguf(w)
w.add_add_bos_token(False)
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, c["num_hidden_layers"])
for name, x in load_file(src / "model.safetensors").items():
    x = x.astype(np.float32)
    if n := {"q_proj": heads, "k_proj": kv}.get(name.split(".")[-2]):  # interleave the rotary halves
        x = x.reshape(n, 2, -1, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
    w.add_tensor(names.get_name(name, try_suffixes=(".weight",)), x.astype(np.float16) if x.ndim == 2 else x)
w.write_header_to_file()
w.write_kv_data_to_file()
w.write_tensors_to_file()
w.close()
