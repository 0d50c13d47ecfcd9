"""Small Hugging Face folders, with random weights and real kinds of tokenizer."""

import json
import shutil

import safetensors.numpy
import tokenizers
from tokenizers import decoders, pre_tokenizers, processors

import quillax
from tests.helpers import prose, random_run

VOCAB_SIZE = 400
INST_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}"
    "{{ '[INST] ' + m.content + ' [/INST]' }}{% else %}{{ ' ' + m.content + eos_token }}"
    "{% endif %}{% endfor %}"
)


def edit(path, **changes):
    old = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(old | changes))


def edit_weights(folder, change):
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    change(weights)
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})


def byte_level():
    learner = tokenizers.ByteLevelBPETokenizer()
    learner.train_from_iterator([prose(5000)], 330, 2, False, ["<|endoftext|>", "<s>", "</s>"])
    return learner._tokenizer


def sentencepiece():
    learner = tokenizers.SentencePieceBPETokenizer()
    learner.train_from_iterator([prose(5000), "[INST] [/INST]"], 120, 1, ["<unk>", "<s>", "</s>"])
    backend = learner._tokenizer
    backend.normalizer = tokenizers.normalizers.Sequence([])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return backend


def model_folder(folder, backend, **settings):
    """A Llama, unless the settings make another family. Its end token is </s>."""
    run = folder.with_name(f"{folder.name}-run")
    shape = {"qk_norm": False, "context": 128, "embedding_norm": False} | settings
    tokens = quillax.load_tokenizer("bytes").tokens[:256]
    tokens += [b"a" * length for length in range(2, VOCAB_SIZE - 257)]
    random_run(run, quillax.Tokenizer.from_tokens("padded", tokens), **shape)
    quillax.export(run, folder)
    shutil.rmtree(run)
    backend.save(str(folder / "tokenizer.json"))
    names = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2}))
    edit(folder / "config.json", bos_token_id=1, eos_token_id=2)
    return folder
