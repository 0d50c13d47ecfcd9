"""The model again, in float64 NumPy, one head and one position at a time."""

from operator import itemgetter

import jax
import numpy as np

ACTIVATIONS = {
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: x * (x > 0),
    "relu2": lambda x: x * x * (x > 0),
}
# From the ALiBi paper, and for six heads from its code.
SLOPES = {4: [1 / 4, 1 / 16, 1 / 64, 1 / 256], 6: [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8]}


def numpy_logits(model, params, ids, source=None):
    hidden = numpy_hidden(model, params, ids, source)
    table = params["embedding" if model.config.tie_embeddings else "head"]
    return hidden @ np.asarray(table[: model.vocab_size], np.float64).T


def numpy_hidden(model, params, ids, source=None, seen=None):
    """`seen` is a list that gets each head's attention weights."""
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
        return norm(y, weights, name + "_norm") if name != "value" and config.qk_norm else y

    def attention(x, weights, memory=None, causal=False, window=None, ids=None):
        scheme, heads = config.positions if memory is None else "none", []
        valued = memory = x if memory is None else memory
        if config.value_embeddings and ids is not None:
            valued = x + params["value_embedding"][ids] * weights["value_gain"]
        for number in range(config.heads):
            shared = number * (config.kv_heads or config.heads) // config.heads
            q = head(x, weights, "query", number)
            k, v = head(memory, weights, "key", shared), head(valued, weights, "value", shared)
            if scheme == "rope":
                q, k = rope(q, config.rope_base), rope(k, config.rope_base)
            if config.key_shift and ids is not None:
                for slow in slice(size // 4, size // 2), slice(size // 2 + size // 4, size):
                    k[:, slow] = np.vstack([0 * k[:1, slow], k[:-1, slow]])
            shares = np.zeros((len(q), len(k)))
            for t in range(len(q)):
                back, keys, most = t - np.arange(len(k)), k, config.relative_distance
                if scheme == "relative":
                    keys = k + weights["positions"]["keys"][np.clip(back, -most, most) + most]
                scores = keys @ q[t] / np.sqrt(size)
                if scheme == "alibi":
                    scores -= SLOPES[config.heads][number] * abs(back)
                odds = (
                    np.exp(scores) * (abs(back) < (window or np.inf)) * ((back >= 0) | (not causal))
                )
                shares[t] = odds / odds.sum()
            heads.append(shares @ v)
            if config.attention_gate and ids is not None:
                heads[-1] *= 2 / (1 + np.exp(-x[:, :16] @ weights["gate"][number, :, None]))
            if seen is not None:
                seen.append(shares)
        return linear(np.concatenate(heads, axis=1), weights, "output")

    def mlp(x, weights):
        up = linear(x, weights, "up")
        if config.mlp != "swiglu":
            return linear(ACTIVATIONS[config.mlp](up), weights, "down")
        gate = linear(x, weights, "gate")
        return linear(up * gate / (1 + np.exp(-gate)), weights, "down")

    def convolution(x, weights):
        gated = linear(x, weights, "input") * linear(x, weights, "input_gate")
        channels = zip(gated.T, weights["filter"], strict=True)
        mixed = np.stack([np.convolve(u, taps[::-1])[: len(x)] for u, taps in channels], axis=1)
        mixed = mixed + weights.get("filter_bias", 0)
        return linear(mixed * linear(x, weights, "output_gate"), weights, "projection")

    def residual(x, block, name, branch, *more):
        if config.norm_place == "post":
            return norm(x + branch(x, block[name], *more), block, name + "_norm")
        return x + branch(norm(x, block, name + "_norm"), block[name], *more)

    def stack(ids, weights, causal, memory=None):
        x, is_unit = params["embedding"][ids], config.embedding_norm and not config.tie_embeddings
        if is_unit:
            x = x / np.sqrt((x**2).mean(-1) + config.norm_epsilon)[:, None]
        if config.bigrams:
            pairs = zip(map(int, ids), [-1, *map(int, ids)], strict=False)
            rows = [murmur(murmur(own) + before + 1) % config.bigrams for own, before in pairs]
            x = x + 0.3 * params["bigram_embedding"][rows]
        for t in range(len(ids) * config.matches):
            reach = min(config.window or config.context, config.context) - 4
            length, follower = longest_match(list(ids[: t + 1]), max(1, reach))
            found = params["match_gain"][length] * params["match_embedding"][follower]
            x[t] += 0.3 * (found * (length > 0) + params["match_bias"][length])
        if config.positions == "learned":
            x = x + weights["positions"]["embedding"][: len(ids)]
        if config.positions == "sinusoidal":
            x = x * (1 if is_unit else np.sqrt(config.width)) + sinusoids(len(ids), config.width)
        stacks = {
            name: iter([jax.tree.map(itemgetter(n), tree) for n in range(depth(tree))])
            for name, tree in weights["blocks"].items()
        }
        for layer in range(config.layers):
            kind = config.pattern[layer % len(config.pattern)] if config.pattern else None
            absent = "attention" if kind == "convolution" else "convolution"
            block = {name: next(stacks[name]) for name in stacks if not name.startswith(absent)}
            is_global = kind == "attention" or (
                config.global_every and layer % config.global_every == config.global_every - 1
            )
            window = None if is_global else config.window
            if kind == "convolution":
                x = residual(x, block, "convolution", convolution)
            else:
                x = residual(x, block, "attention", attention, None, causal, window, ids)
            if memory is not None:
                x = residual(x, block, "cross", attention, memory)
            x = residual(x, block, "mlp", mlp)
        return norm(x, weights, "final_norm")

    memory = None if source is None else stack(source, params["encoder"], False)
    return stack(ids, params, config.architecture != "encoder", memory)


def depth(tree):
    return len(jax.tree.leaves(tree)[0])


def longest_match(ids, reach):
    for length in 4, 3, 2, 1:
        for at in reversed(range(max(length, len(ids) - reach), len(ids))):
            if ids[at - length : at] == ids[-length:]:
                return length, ids[at]
    return 0, 0


def murmur(x):
    x %= 2**32
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        x = (x ^ x >> shift) * factor % 2**32
    return x


def sinusoids(length, width):
    angles = np.outer(np.arange(length), 10_000 ** (-np.arange(0, width, 2) / width))
    return np.stack([np.sin(angles), np.cos(angles)], axis=2).reshape(length, width)


def rope(x, base, positions=None):
    """The halves of each row are the real and imaginary parts of numbers that turn."""
    half = x.shape[1] // 2
    positions = np.arange(len(x)) if positions is None else positions
    turns = np.exp(1j * np.outer(positions, base ** (-np.arange(half) / half)))
    turned = (x[:, :half] + 1j * x[:, half:]) * turns
    return np.concatenate([turned.real, turned.imag], axis=1)


def token_losses(logits, targets):
    return np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(targets)), targets]
