"""Turns chats into examples that fit a row, and shows which of their tokens are trained."""

from __future__ import annotations

import itertools
import math
import re
from typing import Any, Sequence

import numpy as np
import torch

from graphs.capture.padding import IGNORED_LABEL
from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError, describe
from ipu_lm.tasks.finetune.records import Chat
from ipu_lm.tasks.finetune.templates import ChatEncoder
from ipu_lm.tasks.token_loss import Example

_CHARACTERS_SHOWN = 600  # of each run of trained or untrained tokens
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def make_examples(
    chats: Sequence[Chat],
    encoder: ChatEncoder,
    model: Any,
    length: int,
    kind: str,
    vocabulary_size: float = math.inf,
) -> list[Example]:
    """Tokenise chats into examples of at most `length` tokens.

    An over-long chat or pair loses its end, and an over-long text becomes several examples.
    """
    examples: list[Example] = []
    over_long, left_out = [], 0
    for chat in chats:
        if model.config.is_encoder_decoder:
            source, target = encoder.source_and_target(chat)
            is_long = max(len(source), len(target)) > length
            read = _decoder_input(target, model, chat.place)  # which may depend on its last token
            parts = read[:length], target[:length], encoder.cut_source(source, length)
            pieces = [Example(*(np.array(each, np.int32) for each in parts))]
            largest = max(*source, *target)
        else:
            whole = Example.of(*encoder.encode(chat, length))
            is_long = len(whole) > length
            largest = max(whole.ids.max(initial=0), whole.labels.max(initial=0))
            starts = range(0, len(whole), length) if chat.layout == "text" else [0]
            pieces = [
                Example(whole.ids[s : s + length], whole.labels[s : s + length]) for s in starts
            ]
        if largest >= vocabulary_size:
            raise UserError(
                f"{chat.place}: the tokenizer gives it the token {largest}, "
                f"{encoder.tokenizer.decode([largest])!r}, but the model has only "
                f"{vocabulary_size} embeddings; resize them, or see --tokenizer"
            )
        pieces = [piece for piece in pieces if piece.trained_tokens]
        examples += pieces
        left_out += not pieces
        if is_long or not pieces:
            over_long.append(chat)
    if not examples:
        raise UserError(
            f"{chats[0].place}: neither this nor any other example has a token to train on among "
            f"its first {length}; raise --sequence_length"
        )
    tokens, trained = sum(map(len, examples)), sum(each.trained_tokens for each in examples)
    logger.info(
        f"{kind} data: {len(examples)} examples of {tokens / len(examples):.0f} tokens on average, "
        f"{trained / len(examples):.0f} of them trained"
    )
    if over_long:
        fate = "are split" if all(chat.layout == "text" for chat in over_long) else "lose their end"
        dropped = f", and {left_out} with no trained token left are dropped" if left_out else ""
        logger.warning(
            f"{kind} data: {len(over_long)} of {len(chats)} examples are over --sequence_length "
            f"{length} and {fate}{dropped}. The first is {over_long[0].place}"
        )
    _report_spelled_tokens(chats, encoder, kind)
    return examples


def marked(example: Example, tokenizer: Any) -> str:
    """An example's text, with its trained tokens inside [[ and ]]."""

    def text(ids: Any) -> str:
        whole = tokenizer.decode(list(map(int, ids)), clean_up_tokenization_spaces=False)
        return shortened(whole)

    if example.source is not None:
        return f"{text(example.source)}\n[[{text(example.labels)}]]"
    is_trained = [False, *(example.labels != IGNORED_LABEL)]
    tokens = [*example.ids, *example.labels[-1:][is_trained[-1:]]]
    runs = itertools.groupby(zip(is_trained, tokens), key=lambda pair: pair[0])
    texts = ((trained, text(token for _, token in run)) for trained, run in runs)
    return "".join(f"[[{each}]]" if trained else each for trained, each in texts)


def shortened(text: str) -> str:
    """A text without its middle if it is long, and with nothing that could control a terminal."""
    if len(text) > _CHARACTERS_SHOWN:
        text = f"{text[: _CHARACTERS_SHOWN // 2]} ... {text[-_CHARACTERS_SHOWN // 2 :]}"
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def _report_spelled_tokens(chats: Sequence[Chat], encoder: ChatEncoder, kind: str) -> None:
    """Warn of text that spells a special token, as a chat does after a template."""
    texts = ((chat, "\n".join(each["content"] for each in chat.messages)) for chat in chats)
    spelled = [(chat, token) for chat, text in texts if (token := encoder.spelled_token(text))]
    if spelled:
        chat, token = spelled[0]
        logger.warning(
            f"{kind} data: {len(spelled)} of {len(chats)} examples spell a special token, which "
            f"stays text; give chats as messages, with no template applied. The first is {token} "
            f"in {chat.place}"
        )


def _decoder_input(target: list[int], model: Any, place: str) -> list[int]:
    """Return the target shifted right, behind the token with which the model starts a reply."""
    try:
        if shift := getattr(model, "prepare_decoder_input_ids_from_labels", None):
            return shift(labels=torch.tensor([target]))[0].tolist()
        return [int(model.config.decoder_start_token_id), *target[:-1]]
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"{place}: the model cannot start a reply; its config.json needs a "
            f"decoder_start_token_id and a pad_token_id ({describe(error)})"
        ) from error
