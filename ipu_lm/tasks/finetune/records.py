"""Reads chats, pairs of prompt and completion, and plain texts, in each of their usual layouts."""

from __future__ import annotations

import reprlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterable, Mapping, Sequence

from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.data.tables import (
    Column,
    Record,
    as_nested,
    as_text,
    check_distinct,
    find_column,
    is_missing,
    read_records,
)

Message = Mapping[str, Any]

_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "input")
_COMPLETIONS = ("completion", "output", "response", "answer")
_CONTEXTS = ("input", "context")  # which follow the prompt, as in Alpaca
_KNOWN = (*_CHATS, *_PROMPTS, *_COMPLETIONS, *_CONTEXTS, "system", "text")
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "developer": "system",
}


@dataclass(frozen=True)
class Chat:
    """Messages with a `role` and a `content`. Plain text is one message of the assistant's."""

    messages: Sequence[Message]
    place: str
    layout: str = "chat"  # or "pair" or "text"


@dataclass(frozen=True)
class ChatReader:
    """A reader of the two columns that the user named, or else of any known layout.

    With `prompts_alone`, a record needs no reply, and any that it ends with is left out.
    """

    prompt_column: str | None = None
    completion_column: str | None = None
    prompts_alone: bool = False

    def __post_init__(self) -> None:
        if not self.prompts_alone and bool(self.prompt_column) != bool(self.completion_column):
            raise UserError("--prompt_column and --completion_column go together; give both")

    def read_file(self, path: str) -> list[Chat]:
        named = [name for name in (self.prompt_column, self.completion_column) if name]
        # The usual names tell a header from a record, when the columns are given by number.
        names = [*named, *_KNOWN] if not named or any(map(str.isdecimal, named)) else named
        return self.read(read_records(Path(path), names, None if named else "text"), path)

    def read(self, records: Iterable[Record], name: str) -> list[Chat]:
        """Read records as chats. Those with an empty reply or text are left out and counted."""
        chats, empty, columns, used = [], [], {}, set()
        for record in records:
            fields = _Fields(record)
            chat = self._chat(fields)
            if chat.layout == "chat" or chat.messages[-1]["content"].strip():
                chats.append(chat)
            else:
                empty.append(chat.place)
            columns.update(dict.fromkeys(record.fields))
            used |= fields.used
        if not chats:
            raise UserError(f"{name}: there are no examples in it, or only empty ones")
        if empty:
            logger.warning(
                f"Left out for an empty completion or text: {len(empty)} record(s). The first is "
                f"{empty[0]}"
            )
        if not self.prompts_alone and (unused := [each for each in columns if each not in used]):
            logger.info(f"{name}: columns that are not used: {', '.join(unused)[:200]}")
        return chats

    def _chat(self, fields: _Fields) -> Chat:
        place = fields.place
        if self.prompt_column:
            completion = self.completion_column and fields.named(self.completion_column)
            asked = fields.named(self.prompt_column)
            named = {"--prompt_column": asked, "--completion_column": completion}
            check_distinct(fields.record, named)
            return self._pair(fields, asked, completion, None)
        if column := fields.first(_CHATS):
            messages = parse_messages(fields.take(column), place)
            return self._checked(Chat([*fields.system(messages), *messages], place))
        prompt = fields.first(_PROMPTS) or fields.first(_PROMPTS, filled=False)
        completion = fields.first(_COMPLETIONS) or fields.first(_COMPLETIONS, filled=False)
        is_text = fields.first(["text"]) and not fields.first(_PROMPTS)
        if prompt and not is_text and (completion or self.prompts_alone):
            context = fields.first([name for name in _CONTEXTS if name != prompt], filled=False)
            return self._pair(fields, prompt, completion, context)
        if fields.first(["text"], filled=False) and not (fields.first(_COMPLETIONS)):
            if self.prompts_alone:
                return self._pair(fields, "text", None, None)
            return Chat(
                [{"role": "assistant", "content": fields.text("text", may_be_blank=True)}],
                place,
                "text",
            )
        if column := fields.first(_CHATS, filled=False):
            raise UserError(f"{place}: its {column} are empty")
        flags = "--prompt_column" + ("" if self.prompts_alone else " and --completion_column")
        raise UserError(
            f"{place}: expected messages, conversations, prompt and completion, instruction and "
            f"output, or text, but there are: {fields.listed}; name others with {flags}"
        )

    def _pair(
        self, fields: _Fields, prompt: str, completion: str | None, context: str | None
    ) -> Chat:
        place, completion = fields.place, None if self.prompts_alone else completion
        columns = [fields.take(name) for name in (prompt, completion) if name]
        if isinstance(columns[0], list) or all(_spells_messages(each, place) for each in columns):
            # Each column holds messages, as TRL allows.
            messages = parse_messages(fields.take(prompt), place)
            if completion:
                messages = [{**m, "weight": 0} if is_trained(m) else m for m in messages]
                messages += parse_messages(fields.take(completion), place)
            return self._checked(Chat(messages, place))
        asked = fields.text(prompt)
        if context and (more := as_text(fields.take(context), place)).strip():
            asked += f"\n\n{more}"
        messages = [*fields.system([]), {"role": "user", "content": asked}]
        if completion:
            messages.append(
                {"role": "assistant", "content": fields.text(completion, may_be_blank=True)}
            )
        return Chat(messages, place, "pair")

    def _checked(self, chat: Chat) -> Chat:
        messages = list(chat.messages)
        if self.prompts_alone:
            while messages and messages[-1]["role"] == "assistant":
                messages.pop()
            if not messages:
                raise UserError(f"{chat.place}: the chat has nothing to reply to")
        elif not any(map(is_trained, messages)):
            raise UserError(f"{chat.place}: the chat has no assistant turn to train on")
        return Chat(messages, chat.place)


def is_trained(message: Message) -> bool:
    """Whether a message counts in the loss: an assistant's does, unless its `weight` is 0."""
    return message["role"] == "assistant" and message.get("weight") != 0


def parse_messages(value: Any, place: str) -> list[Message]:
    """A list of `role` and `content`, or of ShareGPT's `from` and `value`, in the first form."""
    value = as_nested(value, place)
    if not isinstance(value, (list, tuple)):
        raise UserError(f"{place}: expected a list of messages, not {reprlib.repr(value)}")
    return [_message(each, f"{place}, message {number}") for number, each in enumerate(value, 1)]


def _message(given: Any, place: str) -> Message:
    if not isinstance(given, Mapping):
        raise UserError(f"{place}: expected a role and a content, not {reprlib.repr(given)}")
    fields = {str(key).strip().casefold(): each for key, each in given.items() if each is not None}
    role, content = (
        fields.get("role", fields.get("from")),
        fields.get("content", fields.get("value")),
    )
    if fields.get("tool_calls") or fields.get("function_call"):
        raise UserError(f"{place}: tool_calls are not read; write the call in the content")
    if role is None or content is None:
        raise UserError(f"{place}: expected a role and a content, but there are: {[*fields]}"[:300])
    if str(role).strip().casefold() not in _ROLES:
        raise UserError(
            f"{place}: unknown role {reprlib.repr(role)}; expected system, user, assistant or tool"
        )
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise UserError(f"{place}: expected text as the content, not {reprlib.repr(content)}")
        content = "".join(as_text(part.get("text"), place) for part in content)
    if fields.get("weight", 1) not in (0, 1):
        raise UserError(f"{place}: a weight is 0 or 1, not {reprlib.repr(fields['weight'])}")
    message: dict[str, Any] = {"role": _ROLES[str(role).strip().casefold()]}
    message["content"] = as_text(content, place)
    for key in sorted(fields.keys() & {"name", "reasoning_content"}):  # which some templates write
        message[key] = as_text(fields[key], place)
    return {**message, "weight": 0} if fields.get("weight") == 0 else message


def _spells_messages(value: Any, place: str) -> bool:
    """Whether a text is a list of messages, as in a cell of a CSV file."""
    if isinstance(value, str) and value.lstrip().startswith("[{"):
        with suppress(UserError):
            return bool(parse_messages(value, place))
    return False


def _is_empty(value: Any) -> bool:
    return is_missing(value) or value == ""


class _Fields:
    """A record's fields, and which of them have been used."""

    def __init__(self, record: Record) -> None:
        self.record, self._fields, self.place = record, record.fields, record.place
        self.used: set[str] = set()

    @property
    def listed(self) -> str:
        return ", ".join(self._fields)[:200]

    def first(self, names: Sequence[str], filled: bool = True) -> str | None:
        """Return the first of `names` that the record has, and with `filled`, that isn't empty."""
        present = (name for name in names if name in self._fields)
        return next((n for n in present if not filled or not _is_empty(self._fields[n])), None)

    def named(self, column: str) -> str:
        return str(find_column(self.record, Column([column])))

    def take(self, name: str) -> Any:
        self.used.add(name)
        return self._fields[name]

    def text(self, name: str, may_be_blank: bool = False) -> str:
        text = as_text(value := self.take(name), self.place)
        if is_missing(value) or not (may_be_blank or text.strip()):
            raise UserError(f"{self.place}: its {name} is empty")
        return text

    def system(self, messages: Sequence[Message]) -> list[Message]:
        """The turn that a `system` column gives a chat that has none."""
        if not self.first(["system"]) or any(each["role"] == "system" for each in messages):
            return []
        return [{"role": "system", "content": as_text(self.take("system"), self.place)}]
