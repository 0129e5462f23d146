"""Lays documents end to end in full rows, in which every token predicts the next."""

from __future__ import annotations

from typing import Any

import numpy as np

from ipu_lm.core.console import logger
from ipu_lm.core.errors import UserError
from ipu_lm.tasks.pretrain.data.records import Example, Sentence
from ipu_lm.tasks.pretrain.data.shards import Window
from ipu_lm.tasks.pretrain.data.sources import Split
from ipu_lm.tasks.pretrain.data.stream import Item, Pool, PoolMaker, seeded
from ipu_lm.tasks.pretrain.data.text import UNKNOWN_WORD


def end_token(tokenizer: Any) -> int:
    """The token that ends a document."""
    for token in (tokenizer.eos_token_id, tokenizer.sep_token_id):
        if token is not None:
            return token
    raise UserError(f"The tokenizer {tokenizer.name_or_path} has no token that ends a text")


class RowMaker(PoolMaker):
    """A maker of pools for a decoder. A row's positions restart at each document in it.

    A document that doesn't fit goes on in another row, so that each token is predicted once.
    """

    def make(self, window: Window, split: Split, epoch_key: object) -> Pool:
        random = seeded(epoch_key, "window", window.place.number)
        tokenizer, length = self.source.limits.vocabulary.tokenizer, self.source.limits.length
        documents = self._encoder.encode(self._sentences(window, split, tokenizer))
        if not documents:
            return Pool(window.place, [], 0, 0)
        random.shuffle(documents)
        before, end = self._encoder.layout.before, [end_token(tokenizer)]
        texts = [np.concatenate([before, each.ids, end]).astype(np.int32) for each in documents]
        ids = np.concatenate([text[:-1] for text in texts])
        labels = np.concatenate([text[1:] for text in texts])
        positions = np.concatenate([np.arange(len(text) - 1, dtype=np.int32) for text in texts])
        rows: list[Item] = [
            _row(*(each[start : start + length] for each in (ids, labels, positions)))
            for start in range(0, len(ids), length)
        ]
        random.shuffle(rows)
        return Pool(window.place, rows, len(documents), 0)

    def review(self, pool: Pool) -> None:
        logger.info(
            f"Training data from {self.source.train.name}, first window: {pool.documents} "
            f"documents in {len(pool.items)} rows"
        )

    def _sentences(self, window: Window, split: Split, tokenizer: Any) -> list[Sentence]:
        # GPT-2's tokenizer calls its end token unknown, which must not stand inside a document.
        spells_unknown = tokenizer.unk_token_id in (None, end_token(tokenizer))
        sentences = []
        for records in window.runs.values():
            for index, item in enumerate(item for record in records for item in record.items):
                if not isinstance(item, Sentence):
                    raise UserError(
                        f"{split.name}: a decoder trains on text, not on examples that were "
                        "prepared for an encoder"
                    )
                text = item.text.replace(UNKNOWN_WORD, "<unk>") if spells_unknown else item.text
                sentences.append(Sentence(text, item.starts_document or not index))
        return sentences


def _row(ids: np.ndarray, labels: np.ndarray, positions: np.ndarray) -> Example:
    places = np.arange(len(ids), dtype=np.int32)
    return Example(
        input_ids=ids,
        token_type_ids=np.zeros_like(ids),
        position_ids=np.minimum(positions, places),
        visible=np.ones(len(ids), bool),
        masked_positions=places,
        masked_ids=labels,
        masked_weights=np.ones(len(ids), np.float32),
    )
