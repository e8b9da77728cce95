"""Write a BERT embedding model or cross-encoder as a GGUF file. usage: bert_to_gguf.py SNAPSHOT_DIR OUT"""

import json
import pathlib
import sys

import gguf
from safetensors.numpy import load_file

source = pathlib.Path(sys.argv[1])
config = json.loads((source / "config.json").read_text())
is_reranker = config["architectures"] == ["BertForSequenceClassification"]
writer = gguf.GGUFWriter(sys.argv[2], "bert")
writer.add_block_count(config["num_hidden_layers"])
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_head_count(config["num_attention_heads"])
writer.add_layer_norm_eps(config["layer_norm_eps"])
writer.add_causal_attention(False)
writer.add_pooling_type(gguf.PoolingType.RANK if is_reranker else gguf.PoolingType.MEAN)


def spelled(token):
    """llama.cpp marks the start of a word, where WordPiece marks its continuation."""
    if token.startswith("[") and token.endswith("]"):
        return token
    return token[2:] if token.startswith("##") else f"\u2581{token}"


vocabulary = (source / "vocab.txt").read_text().split("\n")[: config["vocab_size"]]
writer.add_tokenizer_model("bert")
writer.add_token_list([spelled(token) for token in vocabulary])
writer.add_token_type_count(config["type_vocab_size"])
writer.add_eos_token_id(vocabulary.index("[SEP]"))
writer.add_add_eos_token(True)

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
head_names = {"pooler.dense": "cls", "classifier": "cls.output"}
for name, tensor in load_file(source / "model.safetensors").items():
    layer, _, kind = name.removeprefix("bert.").rpartition(".")
    if layer in head_names and is_reranker:
        writer.add_tensor(f"{head_names[layer]}.{kind}", tensor)
    elif layer not in head_names and kind != "position_ids":
        writer.add_tensor(f"{names.get_name(layer)}.{kind}", tensor)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
