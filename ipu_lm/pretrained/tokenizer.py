"""Fast tokenizers, from a model's files or from a list of tokens."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any, Mapping, Sequence

from ipu_lm.errors import UserError
from ipu_lm.pretrained.files import ModelFiles, read_json
from ipu_lm.storage import describe

TOKENIZER_FILES = (
    "tokenizer.json",
    "vocab.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def load_tokenizer(name_or_folder: str | Path) -> Any:
    """The fast tokenizer of a hub model or a folder, with the casing that its files show."""
    return read_tokenizer(ModelFiles(name_or_folder))


def tokenizer_from_vocabulary(tokens: Sequence[str]) -> Any:
    """An uncased WordPiece tokenizer. BERT's special tokens go first, unless `tokens` has them."""
    absent = [token for token in _SPECIAL_TOKENS if token not in tokens]
    lines = "".join(f"{token}\n" for token in dict.fromkeys([*absent, *tokens]))
    from transformers import BertTokenizerFast

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.txt").write_text(lines, encoding="utf-8")
        tokenizer = BertTokenizerFast.from_pretrained(folder, do_lower_case=True)
    tokenizer.name_or_path = ""
    return tokenizer


def read_tokenizer(files: ModelFiles) -> Any:
    paths = {name: path for name in (*TOKENIZER_FILES, "config.json") if (path := files.find(name))}
    vocabulary = paths.get("tokenizer.json") or paths.get("vocab.txt")
    if vocabulary is None:  # Transformers 5 would make a tokenizer that knows no words.
        raise files.missing("tokenizer (tokenizer.json or vocab.txt)")
    settings = read_json(paths["tokenizer_config.json"]) if "tokenizer_config.json" in paths else {}
    import transformers

    says_its_kind = "config.json" in paths or "tokenizer_class" in settings
    loader = transformers.AutoTokenizer if says_its_kind else transformers.BertTokenizerFast
    try:
        tokenizer = loader.from_pretrained(
            str(vocabulary.parent),
            local_files_only=True,
            trust_remote_code=False,
            **{key: value for key, value in _casing(vocabulary).items() if key not in settings},
        )
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise UserError(f"Cannot load the tokenizer of {files.name}: {describe(error)}") from error
    if not tokenizer.is_fast:
        raise UserError(
            f"The tokenizer of {files.name}, a {type(tokenizer).__name__}, has no fast form, "
            "which is needed to find answers in the text"
        )
    # Transformers quietly appends special tokens that a vocabulary lacks.
    model = tokenizer.backend_tokenizer.model
    for token in (tokenizer.unk_token, tokenizer.cls_token, tokenizer.sep_token):
        if token and model.token_to_id(token) is None:
            raise UserError(f"{vocabulary}: the vocabulary has no {token} token")
    if model.token_to_id(f"\ufeff{tokenizer.pad_token}") is not None:
        raise UserError(f"{vocabulary}: save it as UTF-8 without a byte order mark")
    return tokenizer


def _casing(vocabulary: Path) -> Mapping[str, Any]:
    """Transformers lower-cases unless tokenizer_config.json says not to, even for a cased model."""
    if vocabulary.name == "vocab.txt":
        # On bytes, these tests see ASCII letters only: uncased vocabularies have other capitals.
        tokens = vocabulary.read_bytes().split()
        return {"do_lower_case": not any(t.isalpha() and not t.islower() for t in tokens)}
    normalizer = read_json(vocabulary).get("normalizer") or {}
    if normalizer.get("type") != "BertNormalizer":
        return {}
    return {"do_lower_case": normalizer["lowercase"], "strip_accents": normalizer["strip_accents"]}
