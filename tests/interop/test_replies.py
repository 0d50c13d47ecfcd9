import json

import quillax
from quillax.cli import main
from tests.helpers import chat, write_lines
from tests.interop.folders import INST_TEMPLATE, edit, edit_weights, model_folder, sentencepiece


def test_a_sentencepiece_reply_has_no_leading_space_and_a_continuation_keeps_it(tmp_path):
    folder = model_folder(tmp_path / "model", backend := sentencepiece())
    edit(folder / "tokenizer_config.json", chat_template=INST_TEMPLATE)

    def always_says_cat(weights):
        weights["model.embed_tokens.weight"][:, 0] = 1000
        weights["model.norm.weight"][0] = 1
        weights["lm_head.weight"][backend.token_to_id("▁cat"), 0] = 1000

    edit_weights(folder, always_says_cat)
    model, options = quillax.load(folder, "float32"), {"temperature": 0, "max_tokens": 2}
    (reply,) = model.chat(chat("the"), **options)
    assert reply.text == backend.decode(reply.token_ids) == "cat cat"
    assert "".join(model.stream(chat("the"), **options)) == "cat cat"
    assert model.chat(chat("the"), beams=2, **options)[0].text == "cat cat"
    assert [each.text for each in model.generate(["", "the"], **options)] == ["cat cat", " cat cat"]

    prompts = write_lines(tmp_path / "prompts.jsonl", [{"messages": chat("the")}])
    files = "--input", str(prompts), "--output", str(tmp_path / "out.jsonl")
    assert main(["generate", str(folder), *files, "--max-tokens=2"]) == 0
    assert json.loads((tmp_path / "out.jsonl").read_bytes())["text"] == "cat cat"
