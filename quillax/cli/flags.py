"""Flags from the settings' dataclasses, and what every verb has in common."""

import argparse
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn

import msgspec

import quillax
from quillax.config import SECTIONS, DataConfig
from quillax.config.settings import Setting, Settings, settings_of
from quillax.config.sizes import SIZE
from quillax.errors import InputError, suggest
from quillax.presets import DEFAULT_PRESET, preset_names, read_settings_file

Flags = argparse.Namespace

MODEL_HELP = "A run folder, a Hugging Face folder, or hf:OWNER/NAME."


class Parser(argparse.ArgumentParser):
    """Takes `-` or `_` in a flag's name, and reports a mistake in one line."""

    def __init__(self, **options: Any) -> None:
        # argparse keeps its own tables private.
        self.flags: dict[str, argparse.Action] = {}
        self.subcommands: Mapping[str, "Parser"] = {}
        super().__init__(allow_abbrev=False, **options)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        return self._recorded(super().add_argument(*names, **options))

    def add_argument_group(self, *texts: Any, **options: Any) -> Any:
        return self._recording(super().add_argument_group(*texts, **options))

    def add_mutually_exclusive_group(self, **options: Any) -> Any:
        return self._recording(super().add_mutually_exclusive_group(**options))

    def _recording(self, group: Any) -> Any:
        """The group, which now also records its flags here."""
        add = group.add_argument
        group.add_argument = lambda *names, **options: self._recorded(add(*names, **options))
        return group

    def _recorded(self, action: argparse.Action) -> argparse.Action:
        self.flags |= dict.fromkeys(action.option_strings, action)
        return action

    def add_subparsers(self, **options: Any) -> Any:
        action = super().add_subparsers(**options)
        self.subcommands = action.choices
        return action

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else args
        if not self.subcommands:  # Otherwise the flags are for the subcommand's parser to judge.
            words = self._normalised(words)
        return super().parse_known_args(words, namespace)

    def _normalised(self, words: Sequence[str]) -> list[str]:
        """The words with `-` for `_` in each flag's name, and a single value joined to its flag."""
        result: list[str] = []
        rest = iter(words)
        for word in rest:
            if word == "--":
                return [*result, word, *rest]
            if not word.startswith("--"):
                result.append(word)
                continue
            name, equals, value = word.partition("=")
            name = name.replace("_", "-")
            if name not in self.flags:
                nearest = suggest(name, self.flags, otherwise=f"See `{self.prog} --help`.")
                raise InputError(f"Unknown option {name}. {nearest}")
            # Joined to its flag, a value may start with a dash, as prompts do.
            awaits_one_value = not equals and self.flags[name].nargs is None
            if awaits_one_value and (following := next(rest, None)) is not None:
                equals, value = "=", following
            result.append(name + equals + value)
        return result


def add_action(parser: Parser, action: Callable[[Flags], None]) -> None:
    parser.add_argument("--json", action="store_true", help="Print JSON, and nothing else.")
    parser.set_defaults(action=action)


def add_model(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_allow_plugin(parser)
    parser.add_argument(
        "--precision",
        metavar="float32|bfloat16|int8",
        help="Type of matmuls. By default bfloat16 where the hardware has it.",
    )
    parser.add_argument(
        "--mesh.tensor",
        dest="tensor",
        metavar="N",
        type=count,
        help="Devices that split the model. By default, the fewest that hold it.",
    )
    parser.add_argument(
        "--no-generation-config",
        dest="generation_config",
        action="store_false",
        help="Set aside a Hugging Face model's own generation settings.",
    )


def add_allow_plugin(parser: Parser) -> None:
    parser.add_argument(
        "--allow-plugin",
        metavar="PACKAGE:NAME",
        action="append",
        default=[],
        help="Import this plug-in if a run needs it.",
    )


def add_sections(parser: Parser) -> None:
    parser.add_argument("--config", metavar="FILE.toml", help="Settings that override the preset.")
    parser.add_argument(
        "--model.size", "--size", dest="size", metavar="WIDTH", help=SIZE.description
    )
    for section in SECTIONS.values():
        add_settings(parser, section)


def add_top(parser: Parser, default: int) -> None:
    parser.add_argument(
        "--top", metavar="N", type=count, default=default, help=f"How many. By default {default}."
    )


def add_preset(parser: Parser) -> None:
    names = ", ".join(preset_names())
    parser.add_argument(
        "--preset", metavar="NAME", help=f"One of {names}. By default {DEFAULT_PRESET}."
    )


def opened(flags: Flags) -> "quillax.LanguageModel":
    """The model that `add_model` asked for, with its weights not yet read."""
    from quillax.model.kernels.runtime import tune_process

    tune_process()
    return quillax.LanguageModel(
        flags.model,
        flags.precision,
        flags.tensor,
        flags.allow_plugin,
        generation_config=flags.generation_config,
    )


def add_data(parser: Parser) -> None:
    add_settings(parser, DataConfig, {"paths", "text_key", "encoding"})


def text(word: str) -> str:
    """Under an ASCII locale, Python passes a UTF-8 argument on as escaped bytes."""
    return word.encode(errors="surrogateescape").decode()


def count(word: str) -> int:
    """A whole number, which may be written as 1e9."""
    if not (number := float(word)).is_integer():
        raise ValueError(word)
    return int(number)


def json_object(word: str) -> dict[str, Any]:
    return msgspec.json.decode(text(word), type=dict[str, Any])


def numbers(words: str) -> list[float]:
    """A list with commas between."""
    return [float(word) for word in words.split(",")]


def add_settings(
    parser: Parser, section: type[Settings], only: Collection[str] | None = None
) -> None:
    """A flag for each setting. Values stay text here: the dataclass checks them."""
    group = parser.add_argument_group(section.PREFIX.rstrip(".") or None, section.__doc__)
    for setting in settings_of(section):
        if only is None or setting.name in only:
            flag = f"--{section.PREFIX}{setting.key}"
            group.add_argument(
                *(["--data", flag] if flag == "--data.paths" else [flag]),
                dest=section.PREFIX + setting.name,
                default=argparse.SUPPRESS,
                help=setting.description.replace("%", "%%"),
                **_argument_options(setting, is_switch=not section.PREFIX),
            )


def _argument_options(setting: Setting, *, is_switch: bool) -> dict[str, Any]:
    """argparse's options for a setting. A switch is a flag with no section, such as `--stop`."""
    if setting.kind is bool and is_switch:
        return {"action": "store_true"}
    if setting.kind is bool:
        return {"nargs": "?", "const": True, "metavar": "true|false"}
    if setting.is_list and is_switch:
        return {"action": "append", "type": text, "metavar": "TEXT"}
    if setting.is_list:
        return {"nargs": "+", "action": "extend", "metavar": setting.name[:-1].upper()}
    return {"metavar": "|".join(setting.choices) or "VALUE"}


def given(flags: Flags, section: type[Settings]) -> dict[str, Any]:
    """The section's settings that were typed."""
    names = (setting.name for setting in settings_of(section))
    return {name: getattr(flags, key) for name in names if (key := section.PREFIX + name) in flags}


def layers(flags: Flags) -> list[dict[str, Any]]:
    """The user's own settings: the file's, then the flags'."""
    typed = {name: given(flags, section) for name, section in SECTIONS.items()}
    if flags.size is not None:
        typed["model"]["size"] = flags.size
    return [typed] if flags.config is None else [read_settings_file(flags.config), typed]
