"""Files of prompts."""

from quillax.errors import InputError
from quillax.files import PathLike, as_path, open_stream, reading, shown
from quillax.text import decode, json_records


def read_prompts(path: PathLike) -> list[str]:
    """The prompts of a JSON Lines file with one `{"prompt": ...}` a line."""
    name, prompts = shown(path), []
    with reading(name), open_stream(str(as_path(path))) as file:
        for line, record in json_records(decode(file, name), name):
            if not isinstance(record, dict) or not isinstance(record.get("prompt"), str):
                found = f"the fields {list(record)}" if isinstance(record, dict) else "no object"
                raise InputError(
                    f'{name}, line {line}: expected {{"prompt": "text"}}, but found {found:.200}.'
                )
            prompts.append(record["prompt"])
    if not prompts:
        raise InputError(f'{name} is empty. Give one {{"prompt": "some text"}} a line.')
    return prompts
