"""Reads YAML, within limits, as dicts, lists, text and None."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from ipu_lm.core.errors import UserError

MOST_BYTES = 256 * 1024
MOST_EXPANDED_CHARACTERS = 1_000_000
DEEPEST_NESTING = 32

_TAG = "tag:yaml.org,2002:"
# An escape can spell these, and no path or log can hold them.
_NOT_TEXT = re.compile(r"[\0\ud800-\udfff]")
_NO_SETTING = re.compile(r"(?!.*:(\s|$))(?!---|[%{\[]).+")


def read_yaml(path: Path) -> dict[Any, Any]:
    """Read a YAML file, with its values as text.

    Values stay as they were typed: YAML's own rules would make 010 an 8, and `no` a False.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error
    if len(content) > MOST_BYTES:
        raise UserError(f"{path}: a settings file may have at most {MOST_BYTES // 1024} KiB")
    try:
        tree = yaml.load(content, _Loader)
    except yaml.reader.ReaderError as error:
        raise UserError(
            f"{path}, position {error.position}: this is not UTF-8 text ({error.reason})"
        ) from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = " ".join(filter(None, (error.context, error.problem)))
        raise UserError(f"{path}{line}: invalid YAML: {problem[:200]}{_hint(content)}") from error
    except (ValueError, OverflowError) as error:  # from an escape or a %YAML directive
        raise UserError(f"{path}: invalid YAML: {error}") from error
    if not isinstance(tree, dict):
        found = ", but it has none" if tree is None else ""
        raise UserError(f"{path}: expected settings as `key: value` lines{found}")
    return tree


def printable(key: object) -> str:
    """A key as it can stand in a one-line message."""
    return repr(str(key)[:60])[1:-1]


def _hint(content: bytes) -> str:
    """Find a likely cause of a parse error that the parser misses, such as a title line."""
    lines = list(enumerate(content.decode("utf-8-sig", "replace").splitlines(), start=1))
    for number, line in lines:
        if re.match(r" *([\w.]+:?)?\xa0", line):
            return f"; line {number} has a non-breaking space, as from a web page"
    for number, line in lines:
        if text := line.partition("#")[0].strip():
            if _NO_SETTING.fullmatch(text) and "\0" not in text:
                return f"; line {number} is not `key: value` (a title needs a # before it)"
            break
    return "; indent with spaces, not tabs" if re.search(rb"^ *\t", content, re.M) else ""


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    """Measures each node as if its aliases were written out, before anything is built from it."""

    yaml_implicit_resolvers = {  # noqa: RUF012 - the base class declares it
        first: [pair for pair in pairs if pair[0] in (f"{_TAG}null", f"{_TAG}merge")]
        for first, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    yaml_constructors: ClassVar[dict[Any, Any]] = {
        None: yaml.SafeLoader.construct_undefined,
        f"{_TAG}null": yaml.SafeLoader.construct_yaml_null,
        f"{_TAG}map": yaml.SafeLoader.construct_yaml_map,
        f"{_TAG}seq": yaml.SafeLoader.construct_yaml_seq,
        f"{_TAG}python/tuple": yaml.SafeLoader.construct_yaml_seq,  # as yaml.dump writes a tuple
        **dict.fromkeys(
            (f"{_TAG}str", f"{_TAG}int", f"{_TAG}float", f"{_TAG}bool"),
            yaml.SafeLoader.construct_yaml_str,
        ),
    }

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._open_nodes = 0
        self._sizes: dict[yaml.Node, int] = {}
        self._depths: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        self._open_nodes += 1
        self._check_depth(self._open_nodes, event.start_mark)
        node: Any = super().compose_node(parent, index)
        self._open_nodes -= 1
        if not isinstance(event, yaml.AliasEvent):
            self._measure(node)
        elif node not in self._sizes:
            raise _refusal(f"the alias *{event.anchor} is inside its own anchor", event.start_mark)
        return node

    def _measure(self, node: yaml.Node) -> None:
        size, children = 1, node.value
        if isinstance(node, yaml.ScalarNode):
            if _NOT_TEXT.search(node.value):
                raise _refusal("an escape here stands for no character", node.start_mark)
            size, children = 1 + len(node.value), []
        elif isinstance(node, yaml.MappingNode):
            self._check_keys(node)
            children = [child for pair in node.value for child in pair]
        self._sizes[node] = size + sum(self._sizes[child] for child in children)
        self._depths[node] = 1 + max((self._depths[child] for child in children), default=0)
        self._check_depth(self._depths[node], node.start_mark)
        if self._sizes[node] > MOST_EXPANDED_CHARACTERS:
            problem = f"its aliases expand to over {MOST_EXPANDED_CHARACTERS:,} characters"
            raise _refusal(problem, node.start_mark)

    def _check_depth(self, depth: int, mark: Any) -> None:
        if depth > DEEPEST_NESTING:
            raise _refusal(f"it is nested more than {DEEPEST_NESTING} deep", mark)

    def _check_keys(self, node: yaml.MappingNode) -> None:
        """Refuse a repeated key, of which PyYAML would silently keep the last."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise _refusal(f"the key {printable(key.value)} is repeated", key.start_mark)
                seen.add(key.value)
