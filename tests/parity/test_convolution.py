"""The convolution mixer, in a whole hybrid model, against transformers' LFM2."""

import numpy as np

from quillax.batch import Tokens
from quillax.model.stacked import unstacked
from tests.helpers import random_params, toy_model


def as_lfm2(block):
    mlp = block["mlp"]
    weights = {"ffn_norm": block["mlp_norm"]}
    weights |= {f"feed_forward.w{n}": mlp[key] for n, key in enumerate(["gate", "down", "up"], 1)}
    if own := block.get("convolution"):
        gates = [own[name] for name in ("input_gate", "output_gate", "input")]
        return weights | {
            "operator_norm": block["convolution_norm"],
            "conv.in_proj": np.concatenate(gates),
            "conv.conv": own["filter"][:, None],
            "conv.out_proj": own["projection"],
        }
    own = block["attention"]
    return weights | {
        "operator_norm": block["attention_norm"],
        "self_attn.out_proj": own["output"],
        **{f"self_attn.{name[0]}_proj": own[name] for name in ("query", "key", "value")},
        **{f"self_attn.{name[0]}_layernorm": own[f"{name}_norm"] for name in ("query", "key")},
    }


def test_a_hybrid_has_the_hidden_states_of_lfm2():
    import torch
    from transformers import Lfm2Config, Lfm2Model

    pattern = "convolution", "attention", "convolution"
    model = toy_model(
        layers=3, pattern=pattern, kv_heads=2, convolution_size=4, tie_embeddings=True
    )
    config, params = model.config, random_params(model)
    peer = Lfm2Model(
        Lfm2Config(
            vocab_size=model.padded_vocab_size,
            hidden_size=config.width,
            intermediate_size=config.hidden_width,
            block_auto_adjust_ff_dim=False,
            num_hidden_layers=3,
            num_attention_heads=config.heads,
            num_key_value_heads=2,
            norm_eps=config.norm_epsilon,
            rope_theta=config.rope_base,
            conv_L_cache=4,
            layer_types=["conv", "full_attention", "conv"],
        )
    )
    weights = {"embed_tokens": params["embedding"], "embedding_norm": params["final_norm"]}
    for layer, block in enumerate(unstacked(params["blocks"], config.layer_specs)):
        weights |= {f"layers.{layer}.{name}": value for name, value in as_lfm2(block).items()}
    peer.load_state_dict({f"{k}.weight": torch.tensor(np.array(v)) for k, v in weights.items()})

    ids = np.random.default_rng(0).integers(0, 259, (2, 24))
    with torch.no_grad():
        expected = peer.eval()(torch.tensor(ids)).last_hidden_state.numpy()
    np.testing.assert_allclose(model.forward(params, Tokens(ids))[0], expected, atol=1e-4)
