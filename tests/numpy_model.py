"""The decoder again, in float64 NumPy, one head and one position at a time."""

import jax
import numpy as np


def numpy_logits(model, params, ids):
    config, params = model.config, jax.tree.map(lambda x: np.asarray(x, np.float64), params)
    size = config.head_dim or config.width // config.heads

    def norm(x, weights, name):
        if config.norm == "layer":
            scaled = (x - x.mean(-1)[:, None]) / np.sqrt(x.var(-1) + config.norm_epsilon)[:, None]
            return scaled * weights[name] + weights[name + "_bias"]
        return x / np.sqrt((x**2).mean(-1) + config.norm_epsilon)[:, None] * weights[name]

    def linear(x, weights, name):
        matrix = weights[name]
        if config.lora_rank:
            update = weights[name + "_lora_b"] @ weights[name + "_lora_a"]
            matrix = matrix + update * config.lora_alpha / config.lora_rank
        return x @ matrix.T + weights.get(name + "_bias", 0)

    def head(x, weights, name, number):
        y = linear(x, weights, name)[:, number * size : (number + 1) * size]
        if name != "value" and config.qk_norm:
            y = norm(y, weights, name + "_norm")
        return rope(y, config.rope_base) if name != "value" and config.positions == "rope" else y

    x = params["embedding"][ids]
    if config.embedding_norm and not config.tie_embeddings:
        x = x / np.sqrt((x**2).mean(-1) + config.norm_epsilon)[:, None]
    if config.positions == "learned":
        x = x + params["positions"]["embedding"][: len(ids)]
    for layer in range(config.layers):
        block = jax.tree.map(lambda stack, layer=layer: stack[layer], params["blocks"])
        y, attention, heads = norm(x, block, "attention_norm"), block["attention"], []
        for number in range(config.heads):
            shared = number * (config.kv_heads or config.heads) // config.heads
            q = head(y, attention, "query", number)
            k, v = head(y, attention, "key", shared), head(y, attention, "value", shared)
            odds = [np.exp(k[: t + 1] @ q[t] / np.sqrt(size)) for t in range(len(ids))]
            for t, each in enumerate(odds):
                each[: max(0, t + 1 - (config.window or len(ids)))] = 0
            heads.append([each @ v[: len(each)] / each.sum() for each in odds])
        x = x + linear(np.concatenate(heads, axis=1), attention, "output")
        y = norm(x, block, "mlp_norm")
        up = linear(y, block["mlp"], "up")
        if config.mlp == "swiglu":
            gate = linear(y, block["mlp"], "gate")
            y = up * gate / (1 + np.exp(-gate))
        else:
            y = up / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (up + 0.044715 * up**3)))
        x = x + linear(y, block["mlp"], "down")
    table = params["embedding" if config.tie_embeddings else "head"]
    return norm(x, params, "final_norm") @ table[: model.vocab_size].T


def rope(x, base, positions=None):
    """The halves of each row are the real and imaginary parts of numbers that turn."""
    half = x.shape[1] // 2
    positions = np.arange(len(x)) if positions is None else positions
    turns = np.exp(1j * np.outer(positions, base ** (-np.arange(half) / half)))
    turned = (x[:, :half] + 1j * x[:, half:]) * turns
    return np.concatenate([turned.real, turned.imag], axis=1)


def token_losses(logits, targets):
    return np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(targets)), targets]
