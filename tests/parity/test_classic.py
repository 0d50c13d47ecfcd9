"""The 2017 model against torch.nn.Transformer, and a look inside GPT-2 against transformers."""

import json

import jax
import numpy as np
import pytest
import torch
import transformers

import quillax
from quillax.batch import PADDING, Tokens
from quillax.cli import main
from quillax.inspection.neighbors import neighbors
from tests.helpers import random_params, toy_model
from tests.numpy_model import sinusoids

CLASSIC = {"mlp": "relu", "norm": "layer", "qk_norm": False, "bias": "all", "tie_embeddings": True}
GPT2 = "openai-community/gpt2"


def their_weights(params):
    state = {"norm.weight": params["final_norm"], "norm.bias": params["final_norm_bias"]}
    for layer in range(2):
        block, own = jax.tree.map(lambda stack, n=layer: stack[n], params["blocks"]), {}
        branches = [name for name in ("attention", "cross", "mlp") if name in block]
        for kind, end in ("weight", ""), ("bias", "_bias"):
            for number, name in enumerate(branches, 1):
                own[f"norm{number}.{kind}"] = block[f"{name}_norm{end}"]
            for name, theirs in zip(branches[:-1], ("self_attn", "multihead_attn"), strict=False):
                parts = [block[name][part + end] for part in ("query", "key", "value")]
                own[f"{theirs}.in_proj_{kind}"] = np.concatenate(parts)
                own[f"{theirs}.out_proj.{kind}"] = block[name]["output" + end]
            own[f"linear1.{kind}"] = block["mlp"]["up" + end]
            own[f"linear2.{kind}"] = block["mlp"]["down" + end]
        state |= {f"layers.{layer}.{name}": value for name, value in own.items()}
    return {name: torch.tensor(value) for name, value in state.items()}


def padded(*lengths):
    ids = np.random.default_rng(lengths).integers(0, 259, (len(lengths), max(lengths)))
    columns = np.arange(max(lengths))
    return Tokens(ids, np.where(columns < np.array(lengths)[:, None], columns, PADDING))


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("place", ["pre", "post"])
def test_the_encoder_and_the_encoder_decoder_equal_torch(place):
    shape = CLASSIC | {"norm_place": place, "positions": "sinusoidal", "norm_epsilon": 1e-5}
    model = toy_model(architecture="encoder-decoder", **shape)
    params, source, target = random_params(model), padded(11, 4, 1), padded(3, 9, 6)
    theirs = torch.nn.Transformer(32, 4, 2, 2, 64, 0.0, batch_first=True, norm_first=place == "pre")
    theirs.encoder.load_state_dict(their_weights(params["encoder"]))
    theirs.decoder.load_state_dict(their_weights(params))

    def embedded(tokens):
        x = params["embedding"][tokens.ids] * 32**0.5 + sinusoids(tokens.ids.shape[1], 32)
        return torch.tensor(x, dtype=torch.float32), torch.tensor(tokens.positions == PADDING)

    (x, x_padding), (y, y_padding) = embedded(source), embedded(target)
    encoded = theirs.encoder(x, src_key_padding_mask=x_padding)
    paddings = {"src": x_padding, "memory": x_padding, "tgt": y_padding}
    masks = {f"{name}_key_padding_mask": mask for name, mask in paddings.items()}
    decoded = theirs(x, y, tgt_mask=torch.ones(9, 9, dtype=bool).triu(1), **masks)

    def gap(model, params, tokens, expected):
        hidden = jax.jit(model.forward)(params, tokens)[0]
        return np.abs(hidden - expected.detach().numpy())[tokens.positions != PADDING].max()

    encoder = toy_model(architecture="encoder", **shape)
    assert (
        gap(encoder, params["encoder"] | {"embedding": params["embedding"]}, source, encoded) < 1e-4
    )
    assert gap(model, params, target._replace(source=source), decoded) < 1e-4
    assert gap(model, params, target._replace(source=Tokens(source.ids)), decoded) > 0.1


def test_gpt2s_attention_equals_transformers(capsys):
    text = "The animal didn't cross the street because it was too tired"
    flags = "--text", text, "--json", "--precision=float32"
    assert main(["inspect", "attention", f"hf:{GPT2}", *flags]) == 0
    (ours,) = json.loads(capsys.readouterr().out)["maps"]
    theirs = transformers.AutoModel.from_pretrained(GPT2, attn_implementation="eager")
    ids = transformers.AutoTokenizer.from_pretrained(GPT2)(text, return_tensors="pt").input_ids
    expected = torch.cat(theirs(ids, output_attentions=True).attentions).detach()
    assert "".join(ours["queries"]) == text
    np.testing.assert_allclose(ours["weights"], expected, atol=2e-5)


def test_king_less_man_plus_woman_is_queen():
    found = neighbors(quillax.load(f"hf:{GPT2}", "float32"), "king - man + woman")
    assert found.neighbors[0].text == " queen"
