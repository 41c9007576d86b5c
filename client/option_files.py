"""Options that the user keeps in a file or a class, as the request has them."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PydanticUserError
from pydantic.json_schema import GenerateJsonSchema

from ..protocol.strict_json import syntax_fault
from .errors import OptionError

_TEXTS = {"template_file": "template", "system_file": "system_template"}
_RIVALS = {"template_file": ("template", "input_column"), "system_file": ("system", "system_template")}


def with_contents(given: Mapping[str, Any]) -> dict[str, Any]:
    read: dict[str, object] = {}
    for name, field in _TEXTS.items():
        if name in given:
            if rivals := [rival for rival in _RIVALS[name] if rival in given]:
                raise OptionError(f"Give `{name}` or `{rivals[0]}`, not both.")
            read[field] = _text(name, given[name]).removesuffix("\n")  # which an editor adds by itself
    if "schema" in given:
        read["schema"] = _schema(given["schema"])
    if isinstance(path := given.get("questions"), str | os.PathLike):
        from .yaml_files import parse_yaml

        read["questions"] = parse_yaml(_text("questions", path), "questions", path) or {}
    if "stages" in given:
        read["stages"] = _stages(given["stages"], given.get("models") or {})
    elif given.get("models"):
        raise OptionError("`models` says what the names in `stages` stand for, so it needs `stages`.")
    return {**given, **read}


def _stages(given: object, models: object) -> object:
    """A stage's `schema` may be a class or a file too, which lies beside the stages' own."""
    folder = Path()
    if isinstance(given, str | os.PathLike):
        from .yaml_files import parse_stages

        folder, given = Path(given).expanduser().parent, parse_stages(_text("stages", given), given)
    if not isinstance(given, list | tuple) or not all(isinstance(stage, Mapping) for stage in given):
        return given  # which is refused next
    if not isinstance(models, Mapping):
        raise OptionError("`models` must be a dict from names to models.")
    stages, unused = [dict(stage) for stage in given], set(models)
    for stage in stages:
        if isinstance(name := stage.get("model"), str) and name in models:
            stage["model"] = models[name]
            unused.discard(name)
        if (schema := stage.get("schema")) is not None:
            is_file = isinstance(schema, str | os.PathLike)
            stage["schema"] = _schema(folder / Path(schema).expanduser() if is_file else schema)
    if unused:
        raise OptionError(f"`models` has {min(unused)!r}, but no stage has that as its `model`.")
    return stages


def _text(name: str, path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"`{name}` must be a file's name, and is of the type {type(path).__name__}.")
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise OptionError(f"Cannot read the `{name}` {os.fspath(path):.200}: {error.strerror}.") from None
    except ValueError:
        raise OptionError(f"The `{name}` {path} is not UTF-8. Save it as that.") from None
    if not text.strip():
        raise OptionError(f"The `{name}` {path} is empty.")
    return text


def _schema(given: object) -> object:
    if isinstance(given, Mapping):
        return given
    if isinstance(given, type) and issubclass(given, BaseModel):
        try:
            return given.model_json_schema(schema_generator=_OnlyItsFields)
        except PydanticUserError as error:
            raise OptionError(
                f"`schema` cannot be written as JSON: {error.message.splitlines()[0]}"
            ) from None
    if not isinstance(given, str | os.PathLike):
        raise OptionError("`schema` must be a pydantic class, a dict or a file's name.")
    try:
        return json.loads(_text("schema", given))
    except json.JSONDecodeError as error:
        raise OptionError(f"The `schema` {given}, line {error.lineno}: {syntax_fault(error)}.") from None
    except RecursionError:
        raise OptionError(f"The `schema` {given} is nested too deeply.") from None


class _OnlyItsFields(GenerateJsonSchema):
    """A class ignores other keys, so the model is not to spend tokens on them."""

    def model_schema(self, schema: Any) -> dict[str, Any]:
        found = super().model_schema(schema)
        if "properties" in found:
            found.setdefault("additionalProperties", False)
        return found
