"""Turns chats into tokens with the model's own template, and finds those that are trained."""

from __future__ import annotations

import copy
import re
import uuid
from contextlib import suppress
from functools import cached_property
from typing import Any, Iterator, Sequence

import numpy as np

from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError, describe
from ipu_lm.interop.transformers_model import transformers_call
from ipu_lm.tasks.finetune.records import Chat, Message, is_trained

# Stands for a reply while its place is found. Unicode keeps these characters out of all text.
_REPLY = "\ufdd0\ufdd1"
_PROBE = ({"role": "user", "content": "Hello"}, {"role": "assistant", "content": _REPLY})
_THREE_TURNS = tuple({"role": role, "content": _REPLY} for role in ("user", "assistant", "user"))


class TemplateTokenizer:
    """A tokenizer for text in which only the template's own special tokens are special.

    Those go by aliases that no text can contain, and their usual spellings are ordinary text.
    """

    def __init__(self, tokenizer: Any) -> None:
        from tokenizers import AddedToken

        self._tokenizer, self._mark = tokenizer, uuid.uuid4().hex
        self._backend = backend = copy.deepcopy(tokenizer.backend_tokenizer)
        backend.no_padding()
        backend.no_truncation()
        added = backend.get_added_tokens_decoder()
        named = {*tokenizer.all_special_ids, *_turn_markers(tokenizer)}
        special = {key: token for key, token in added.items() if token.special or key in named}
        self.added_ids = [key for key, token in added.items() if token.content.strip()]
        self._special_ids = list(special)
        self._aliases = {token.content: f"<{self._mark}:{key}>" for key, token in special.items()}
        spellings = sorted(map(re.escape, self._aliases), key=len, reverse=True)
        self._spelling = re.compile("|".join(spellings) or "(?!)")

        def like(token: Any, content: str, special: bool) -> Any:
            options = {name: getattr(token, name) for name in ("lstrip", "rstrip", "normalized")}
            return AddedToken(content, special=special, **options)

        backend.add_special_tokens([like(each, each.content, True) for each in special.values()])
        backend.add_tokens([like(t, self._aliases[t.content], False) for t in special.values()])
        backend.encode_special_tokens = True
        self._ids = np.arange(max(backend.get_vocab().values()) + 1, dtype=np.int32)
        if tokenizer.unk_token_id is not None:
            # SentencePiece vocabularies also hold "</s>" and the like as ordinary pieces.
            self._ids[self._special_ids] = tokenizer.unk_token_id
        for key, token in special.items():
            self._ids[backend.token_to_id(self._aliases[token.content])] = key
        self.before, self.after = _around_text(tokenizer, "text")

    def render(self, messages: Sequence[Message], prompts_reply: bool = False) -> str:
        """The template's text for `encode`. It raises what the template does."""

        def guarded(text: str) -> str:
            return self._spelling.sub(lambda found: self._mark.join(found[0]), text)

        given = [{k: guarded(v) for k, v in each.items() if k != "weight"} for each in messages]
        text = self._tokenizer.apply_chat_template(
            given, tokenize=False, add_generation_prompt=prompts_reply
        )
        pieces = self._spelling.split(text)
        aliases = [*(self._aliases[each] for each in self._spelling.findall(text)), ""]
        return "".join(p.replace(self._mark, "") + alias for p, alias in zip(pieces, aliases))

    def spelled_token(self, text: str) -> str | None:
        """The first special token that a text spells, if any."""
        return found[0] if (found := self._spelling.search(text)) else None

    def encode(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The tokens, with none added around them, and where each starts and ends."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        return self._ids[encoding.ids], np.array(encoding.offsets, np.int64).reshape(-1, 2)


class ChatEncoder:
    """A model's way of laying out chats, pairs and texts. Training and generation share it."""

    def __init__(self, tokenizer: Any, model_name: str, has_encoder: bool) -> None:
        self.tokenizer, self._name, self._has_encoder = tokenizer, model_name, has_encoder
        self._text = TemplateTokenizer(tokenizer)
        self.has_template = bool(getattr(tokenizer, "chat_template", None)) and not has_encoder
        self._end = self._text.after if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.spelled_token = self._text.spelled_token
        self._roles_checked = {"assistant"}

    @property
    def stop_ids(self) -> list[int]:
        """The tokens with which training ends a reply."""
        with suppress(UserError):  # A template that refuses every chat ends none.
            return [*self._end, *(self._closing[1][:1] if self.has_template else ())]
        return [*self._end]

    def prompt(self, chat: Chat) -> list[int]:
        """The tokens from which the model writes its reply to a chat that awaits one."""
        if self.has_template and chat.layout != "text":
            text = self._render(chat, chat.messages, True)
            self._check_roles(chat, True)
            return self._text.encode(text)[0].tolist()
        ids = self._text.encode(self._plain_prompt(chat, chat.messages))[0].tolist()
        return [*self._text.before, *ids, *(self._text.after if self._has_encoder else ())]

    def source_and_target(self, chat: Chat) -> tuple[list[int], list[int]]:
        """What an encoder-decoder reads and writes."""
        if chat.layout == "text":
            raise UserError(
                f"{chat.place}: {self._name} is an encoder-decoder, which needs a prompt and a "
                "completion; name them with --prompt_column and --completion_column"
            )
        source = self.prompt(Chat(chat.messages[:-1], chat.place, chat.layout))
        target = self._text.encode(chat.messages[-1]["content"])[0].tolist()
        before, after = self._around_target
        return source, [*before, *target, *(after or self._end)]

    def cut_source(self, source: list[int], length: int) -> list[int]:
        """An encoder's input without the end of its text, but with the tokens that close it."""
        closing = self._text.after
        return source if len(source) <= length else [*source[: length - len(closing)], *closing]

    def encode(self, chat: Chat, length: int) -> tuple[np.ndarray, np.ndarray]:
        """A decoder's tokens, and whether each is trained. Past `length`, no turn is looked for."""
        if chat.layout != "text" and self.has_template:
            return self._encode_turns(chat, length)
        *asked, reply = chat.messages
        if chat.layout == "chat":
            raise self._no_template(chat)
        prompt = self.prompt(Chat(asked, chat.place, chat.layout)) if asked else self._text.before
        written = self._continuation(asked[-1]["content"] if asked else "", reply["content"])
        ids = np.array([*prompt, *written, *self._end], np.int32)
        return ids, np.arange(len(ids)) >= len(prompt)

    def _continuation(self, prompt: str, text: str) -> np.ndarray:
        """A text's tokens behind a prompt. Alone, SentencePiece would put a blank before it."""
        for context in (prompt, "\n") if prompt else ():  # One token may span the first joint.
            before, both = (self._text.encode(each)[0] for each in (context, context + text))
            if np.array_equal(both[: len(before)], before):
                return both[len(before) :]
        return self._text.encode(text)[0]

    def _encode_turns(self, chat: Chat, length: int) -> tuple[np.ndarray, np.ndarray]:
        text = self._render(chat, chat.messages)
        self._check_roles(chat, False)
        ids, places = self._text.encode(text)
        closing, closing_ids = self._closing
        is_added = np.isin(ids, self._text.added_ids)
        trained, end = np.zeros(len(ids), bool), 0
        for start, end, is_last in self._replies(chat, text):
            if len(ids) > length + 1 and start > places[length, 1]:
                break
            # A token that opens the turn may have taken the reply's first blanks with it.
            for past in places[is_added & (places[:, 0] < start) & (places[:, 1] > start), 1]:
                start = start if text[start:past].strip() else past
            reach = len(closing) if is_last else min(len(closing), self._between_turns)
            closers = is_added & (places[:, 1] > end) & (places[:, 0] < end + reach)
            if closers.any():
                end = places[closers.argmax(), 1]
            elif text.startswith(closing, end):
                end += len(closing)
            trained |= (places[:, 1] > start) & (places[:, 0] < end)
        if not closing_ids and end == len(text):  # The model would never learn to stop.
            ids = np.array([*ids, *self._end], np.int32)
            trained = np.append(trained, np.ones(len(self._end), bool))
        return ids, trained

    def _replies(self, chat: Chat, text: str) -> Iterator[tuple[int, int, bool]]:
        """Each trained reply's start and end in the text, and whether it is the last message.

        It is what changes if it is replaced, since a template may trim a reply, or write an earlier
        turn otherwise than the last.
        """
        messages = list(chat.messages)
        for turn in (turn for turn, message in enumerate(messages) if is_trained(message)):
            other = self._render(chat, [*messages[:turn], _PROBE[1], *messages[turn + 1 :]])
            if _REPLY not in other:
                raise UserError(
                    f"{chat.place}: the chat template of {self._name} leaves out message {turn + 1}"
                )
            start = _shared_start(text, other)
            end = len(text) - _shared_start(text[start:][::-1], other[::-1])
            if turn and self._prompts_replies:  # The model writes all that follows the prompt.
                prompt = self._render(chat, messages[:turn], True)
                start = min(start, len(prompt)) if text.startswith(prompt) else start
            yield start, end, turn + 1 == len(messages)

    def _check_roles(self, chat: Chat, prompts_reply: bool) -> None:
        """Warn of the first message of a role, if the template passes over it without a word."""
        for turn, message in enumerate(chat.messages):
            if (role := message["role"]) in self._roles_checked or not message["content"].strip():
                continue
            self._roles_checked.add(role)
            messages = list(chat.messages)
            messages[turn] = {**message, "content": message["content"] + _REPLY}
            if _REPLY not in self._render(chat, messages, prompts_reply):
                logger.warning(
                    f"{chat.place}: the chat template of {self._name} leaves out this {role} "
                    "message, and so any others like it. Move their text into a user's message"
                )

    @cached_property
    def _around_target(self) -> tuple[list[int], list[int]]:
        """Return the special tokens around a target, which may name its language."""
        return _around_text(self.tokenizer, "text_target")

    @cached_property
    def _closing(self) -> tuple[str, list[int]]:
        """What the template writes after a chat's last reply, and the added tokens in that."""
        text = self._render(Chat(_PROBE, self._name), _PROBE).partition(_REPLY)[2]
        ids = self._text.encode(text)[0].tolist()
        return text, [each for each in ids if each in self._text.added_ids]

    @cached_property
    def _between_turns(self) -> int:
        """The number of characters between a reply and the user's next message."""
        gaps = self._render(Chat(_THREE_TURNS, self._name), _THREE_TURNS).split(_REPLY)
        return len(gaps[-2])

    @cached_property
    def _prompts_replies(self) -> bool:
        """Whether the template heeds `add_generation_prompt`."""
        chat = Chat(_PROBE[:1], self._name)
        return self._render(chat, chat.messages, True) != self._render(chat, chat.messages)

    def _render(self, chat: Chat, messages: Sequence[Message], prompts_reply: bool = False) -> str:
        try:
            return self._text.render(messages, prompts_reply)
        except Exception as error:  # A template is a program, which can raise anything.
            raise UserError(
                f"{chat.place}: the chat template of {self._name} refuses it: {describe(error)}"
            ) from error

    def _plain_prompt(self, chat: Chat, messages: Sequence[Message]) -> str:
        roles = [message["role"] for message in messages]
        if roles not in (["user"], ["system", "user"]):
            raise self._no_template(chat)
        return "\n\n".join(message["content"] for message in messages)

    def _no_template(self, chat: Chat) -> UserError:
        if self._has_encoder:
            return UserError(
                f"{chat.place}: {self._name} is an encoder-decoder, which takes one prompt and "
                "its reply; give the columns prompt and completion, or use a chat model"
            )
        return UserError(
            f"{chat.place}: {self._name} has no chat template. Use its Instruct version, as "
            "--hf_model or as --tokenizer, or give the columns prompt and completion, or text"
        )


def _turn_markers(tokenizer: Any) -> list[int]:
    """The added tokens that a template puts between turns, which some don't declare special.

    A pair of tags such as <think> and </think> is no marker, since replies are meant to hold them.
    """
    try:
        text = tokenizer.apply_chat_template(list(_THREE_TURNS), tokenize=False)
    except Exception:  # There is no template, or it will refuse a chat that has a place to name.
        return []
    between, added = text.split(_REPLY)[1:-1], tokenizer.get_added_vocab()
    tags = [each for each in added if each.startswith(("<", "["))]  # Others are ordinary words.
    written = [each for each in tags if any(each in gap for gap in between)]
    names = [each.replace("/", "") for each in tags]
    return [added[each] for each in written if names.count(each.replace("/", "")) == 1]


def _around_text(tokenizer: Any, argument: str) -> tuple[list[int], list[int]]:
    """The special tokens that a tokenizer puts before and after a text."""
    with transformers_call(f"Cannot use the tokenizer of {tokenizer.name_or_path}"):
        probe = tokenizer(**{argument: "a"}, return_special_tokens_mask=True)
    text = np.flatnonzero(np.array(probe["special_tokens_mask"]) == 0)
    return probe["input_ids"][: text[0]], probe["input_ids"][text[-1] + 1 :]


def _shared_start(one: str, other: str) -> int:
    """The number of characters with which both texts begin."""
    size = min(len(one), len(other))
    first, second = (np.frombuffer(text[:size].encode("utf-32-le"), "u4") for text in (one, other))
    return int(np.append(first != second, True).argmax())
