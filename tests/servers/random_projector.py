"""Write a tiny vision encoder with random weights for SmolLM2, in Pixtral's layout. usage: random_projector.py OUT

With it llama.cpp decodes, resizes and counts images as for a real vision model, in milliseconds. It sees nothing.
"""

import sys

import gguf
import numpy as np

WIDTH, TEXT_WIDTH, IMAGE_SIDE, PATCH_SIDE = 32, 576, 1024, 32
writer = gguf.GGUFWriter(sys.argv[1], "clip")
writer.add_clip_has_vision_encoder(True)
writer.add_clip_projector_type(gguf.VisionProjectorType.PIXTRAL)
writer.add_vision_projection_dim(TEXT_WIDTH)
writer.add_vision_image_size(IMAGE_SIDE)
writer.add_vision_patch_size(PATCH_SIDE)
writer.add_vision_embedding_length(WIDTH)
writer.add_vision_feed_forward_length(2 * WIDTH)
writer.add_vision_block_count(1)
writer.add_vision_head_count(1)
writer.add_vision_attention_layernorm_eps(1e-6)
writer.add_vision_use_gelu(True)
writer.add_vision_image_mean([0.5] * 3)
writer.add_vision_image_std([0.5] * 3)
shapes = {
    "v.patch_embd": (WIDTH, 3, PATCH_SIDE, PATCH_SIDE),
    **{f"v.blk.0.attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")},
    "v.blk.0.ffn_up": (2 * WIDTH, WIDTH),
    "v.blk.0.ffn_down": (WIDTH, 2 * WIDTH),
    "mm.1": (TEXT_WIDTH, WIDTH),
    "mm.2": (TEXT_WIDTH, TEXT_WIDTH),
}
random = np.random.default_rng(0)
for name, shape in shapes.items():
    writer.add_tensor(f"{name}.weight", random.normal(0, 0.02, shape).astype(np.float32))
writer.add_tensor("v.token_embd.img_break", np.zeros(TEXT_WIDTH, np.float32))
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
