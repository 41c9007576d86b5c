"""Stages and questions as the user keeps them, in YAML or JSON."""

import json
import re
from collections.abc import Hashable
from typing import Any

import yaml

from .errors import OptionError

MAX_VALUES = 1_000_000  # aliases can make a short file stand for a vast one
_TAG = "tag:yaml.org,2002:"
_PLAIN = {  # as YAML 1.2 reads them, so that `no`, `12:30`, `010` and a date stay what they look like
    "null": r"null|Null|NULL|~|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(?:0|[1-9][0-9]{0,30})",
    "float": r"[-+]?(?:[0-9]*\.[0-9]+|[0-9]+\.|[0-9]+(?=[eE]))(?:[eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {  # noqa: RUF012
        None: [(_TAG + name, re.compile(f"(?:{pattern})$")) for name, pattern in _PLAIN.items()]
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"`{key.value}` is given twice", problem_mark=key.start_mark
                )
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def parse_yaml(text: str, option: str, name: object) -> Any:
    try:
        try:
            found = json.loads(text)
        except json.JSONDecodeError:
            _check_size(yaml.compose(text, _Loader), option, name)
            found = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "Put a template or a pattern in 'single quotes'."
        raise OptionError(f"The `{option}` {name}{line}: {error.problem}. {hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise OptionError(f"The `{option}` {name} cannot be read: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise OptionError(f"The `{option}` {name} is nested too deeply.") from None
    return found


def parse_stages(text: str, name: object) -> Any:
    """A list, or an object with only the key `stages`."""
    found = parse_yaml(text, "stages", name)
    found = found["stages"] if isinstance(found, dict) and found.keys() == {"stages"} else found
    if not isinstance(found, list):
        raise OptionError(f"The `stages` {name} must hold a list, with an item for each stage.")
    return found


def _check_size(root: yaml.Node | None, option: str, name: object) -> None:
    waiting, count = [root], 0
    while waiting:
        if (count := count + 1) + len(waiting) > MAX_VALUES:
            raise OptionError(f"The `{option}` {name} stands for more than {MAX_VALUES:,} values.")
        if isinstance(node := waiting.pop(), yaml.SequenceNode):
            waiting += node.value
        elif isinstance(node, yaml.MappingNode):
            waiting += [part for pair in node.value for part in pair]
