"""WordPiece and SentencePiece vocabularies, as people have them."""

from __future__ import annotations

import re
from pathlib import Path

from ipu_lm.core.errors import UserError, describe
from ipu_lm.interop.files import within_limit

_NUMBERED = re.compile(r"(.*)\t *([0-9]{1,9})\s*")


def read_wordpieces(path: Path) -> list[str]:
    """The tokens in the order of their ids, from lines of `token` or of `token<TAB>id`."""
    try:
        # Not `splitlines`, which would also split at characters that are tokens.
        lines = within_limit(path).read_text(encoding="utf-8-sig").rstrip("\n \t").split("\n")
    except (OSError, UnicodeError) as error:
        raise UserError(f"{path}: cannot read it as UTF-8 text ({describe(error)})") from None
    if not any("\t" in line.strip() for line in lines):
        return [line.rstrip(" \t") or line for line in lines]
    tokens: dict[int, str] = {}
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        fields = _NUMBERED.fullmatch(line)
        if fields is None:
            raise UserError(f"{path}, line {number}: expected a token, a tab and its id")
        if tokens.setdefault(int(fields[2]), fields[1]) != fields[1]:
            raise UserError(f"{path}, line {number}: another token has the id {fields[2]}")
    if max(tokens) >= 2 * len(tokens):
        raise UserError(f"{path}: {len(tokens)} tokens have numbers up to {max(tokens)}, not ids")
    return [tokens.get(index, f"[no token {index}]") for index in range(max(tokens) + 1)]


def read_sentencepieces(path: Path) -> list[str]:
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

    try:
        model = ModelProto.FromString(within_limit(path).read_bytes())
    except (OSError, DecodeError) as error:
        raise UserError(f"{path}: not a SentencePiece model ({describe(error)})") from None
    if not model.pieces or model.trainer_spec.model_type != TrainerSpec.UNIGRAM:
        raise UserError(f"{path}: not a SentencePiece model of the unigram type, as ALBERT's is")
    return [piece.piece for piece in model.pieces]


def has_capitals(tokens: list[str]) -> bool:
    """In ASCII words only: uncased vocabularies have other capitals, and tokens like [CLS]."""
    return any(token.isascii() and token.isalpha() and not token.islower() for token in tokens)
