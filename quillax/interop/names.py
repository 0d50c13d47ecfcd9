"""What other formats call our weights. A matrix and its bias share a row; {} is the layer."""

from typing import NamedTuple

QKV = ("query", "key", "value")

_LLAMA = {
    "embedding": "model.embed_tokens",
    "head": "lm_head",
    "final_norm": "model.norm",
    "blocks.attention_norm": "model.layers.{}.input_layernorm",
    "blocks.attention.query": "model.layers.{}.self_attn.q_proj",
    "blocks.attention.key": "model.layers.{}.self_attn.k_proj",
    "blocks.attention.value": "model.layers.{}.self_attn.v_proj",
    "blocks.attention.output": "model.layers.{}.self_attn.o_proj",
    "blocks.attention.query_norm": "model.layers.{}.self_attn.q_norm",
    "blocks.attention.key_norm": "model.layers.{}.self_attn.k_norm",
    "blocks.mlp_norm": "model.layers.{}.post_attention_layernorm",
    "blocks.mlp.gate": "model.layers.{}.mlp.gate_proj",
    "blocks.mlp.up": "model.layers.{}.mlp.up_proj",
    "blocks.mlp.down": "model.layers.{}.mlp.down_proj",
}
_GPT2 = {
    "embedding": "transformer.wte",
    "positions.embedding": "transformer.wpe",
    "head": "lm_head",
    "final_norm": "transformer.ln_f",
    "blocks.attention_norm": "transformer.h.{}.ln_1",
    **{f"blocks.attention.{part}": "transformer.h.{}.attn.c_attn" for part in QKV},
    "blocks.attention.output": "transformer.h.{}.attn.c_proj",
    "blocks.mlp_norm": "transformer.h.{}.ln_2",
    "blocks.mlp.up": "transformer.h.{}.mlp.c_fc",
    "blocks.mlp.down": "transformer.h.{}.mlp.c_proj",
}
_GGUF = {
    "embedding": "token_embd",
    "positions.embedding": "position_embd",
    "head": "output",
    "final_norm": "output_norm",
    "blocks.attention_norm": "blk.{}.attn_norm",
    **{f"blocks.attention.{part}": f"blk.{{}}.attn_{part[0]}" for part in QKV},
    "blocks.attention.output": "blk.{}.attn_output",
    "blocks.attention.query_norm": "blk.{}.attn_q_norm",
    "blocks.attention.key_norm": "blk.{}.attn_k_norm",
    "blocks.mlp_norm": "blk.{}.ffn_norm",
    "blocks.mlp.gate": "blk.{}.ffn_gate",
    "blocks.mlp.up": "blk.{}.ffn_up",
    "blocks.mlp.down": "blk.{}.ffn_down",
}


class Names(NamedTuple):
    table: dict[str, str]
    transposed: bool = False
    """The blocks' matrices are stored as [inputs, outputs]."""

    def of(self, name: str, layer: int | None = None) -> str:
        stem = self.table[name.removesuffix("_bias")].format(layer)
        return f"{stem}.bias" if name.endswith("_bias") else f"{stem}.weight"

    def qkv_index(self, name: str) -> int | None:
        """A weight's place in a fused query, key and value tensor, if the format has one."""
        part = name.removesuffix("_bias").rpartition(".")[2]
        is_joined = self.table["blocks.attention.query"] == self.table["blocks.attention.key"]
        return QKV.index(part) if is_joined and part in QKV else None


LLAMA, GPT2 = Names(_LLAMA), Names(_GPT2, transposed=True)
GGUF = Names(_GGUF)
GGUF_GPT2 = Names(_GGUF | {f"blocks.attention.{part}": "blk.{}.attn_qkv" for part in QKV})
