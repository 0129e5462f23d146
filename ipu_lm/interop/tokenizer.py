"""Fast tokenizers, from a model's files, from a vocabulary file or from a list of tokens."""

from __future__ import annotations

import re
import shutil
import tempfile
from pathlib import Path
from typing import Any, Mapping, Sequence

from ipu_lm.core.errors import UserError, describe
from ipu_lm.interop.families import FAMILIES
from ipu_lm.interop.hub import ModelFiles, read_json, within_limit

# The first of these that a model has decides its tokenizer.
_SELF_CONTAINED = ("tokenizer.json", "vocab.txt", "spiece.model", "vocab.json")
_VOCABULARIES = (*_SELF_CONTAINED, "spm.model", "sentencepiece.bpe.model")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TOKENIZER_FILES = (*_VOCABULARIES, "merges.txt", *_SETTINGS)
_USUAL_CLASSES = {"spiece.model": "AlbertTokenizerFast", "vocab.json": "RobertaTokenizerFast"}
_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")

_NUMBERED = re.compile(r"(.*)\t *([0-9]{1,9})\s*")


def load_tokenizer(name_or_path: str | Path) -> Any:
    """The fast tokenizer of a hub model, a folder or a file, with the casing that it shows."""
    path = Path(name_or_path).expanduser()
    if not path.is_file():
        return read_tokenizer(ModelFiles(name_or_path))
    kinds = {".model": "spiece.model", ".json": "tokenizer.json"}
    kind = (
        path.name if path.name in _SELF_CONTAINED else kinds.get(path.suffix.lower(), "vocab.txt")
    )
    # Beside a file with its usual name, the other files belong to it.
    others = (*_SETTINGS, "merges.txt") if path.name == kind else ()
    beside = {name: path.with_name(name) for name in others if path.with_name(name).is_file()}
    return _load(kind, {kind: path, **beside}, str(name_or_path))


def tokenizer_from_vocabulary(tokens: Sequence[str]) -> Any:
    """An uncased WordPiece tokenizer. BERT's special tokens go first, unless `tokens` has them."""
    absent = [token for token in _SPECIAL_TOKENS if token not in tokens]
    from transformers import BertTokenizerFast

    with tempfile.TemporaryDirectory() as folder:
        _write_wordpieces(Path(folder), list(dict.fromkeys([*absent, *tokens])))
        tokenizer = BertTokenizerFast.from_pretrained(folder, do_lower_case=True)
    tokenizer.name_or_path = ""
    return tokenizer


def find_vocabulary(files: ModelFiles) -> Path | None:
    return next(filter(None, map(files.find, _VOCABULARIES)), None)


def read_tokenizer(files: ModelFiles) -> Any:
    vocabulary = find_vocabulary(files)
    if vocabulary is None:  # Transformers 5 would make a tokenizer that knows no words.
        raise files.missing(f"tokenizer ({', '.join(_VOCABULARIES)})")
    kind = vocabulary.name
    merges = ["merges.txt"] if kind == "vocab.json" else []
    others = (*_SETTINGS, "config.json", "chat_template.jinja", *merges)
    paths = {name: path for name in others if (path := files.find(name))}
    return _load(kind, {kind: vocabulary, **paths}, files.name)


def _load(kind: str, paths: Mapping[str, Path], name: str) -> Any:
    """Open a tokenizer. `paths` has its files, `kind` among them, under Transformers' names."""
    vocabulary = paths[kind]
    settings = read_json(paths["tokenizer_config.json"]) if "tokenizer_config.json" in paths else {}
    casing = {key: value for key, value in _casing(kind, vocabulary).items() if key not in settings}
    import transformers

    says_its_kind = "tokenizer_class" in settings
    if "config.json" in paths:
        family = str(read_json(paths["config.json"]).get("model_type"))
        is_other_family = family not in FAMILIES and family in transformers.CONFIG_MAPPING
        says_its_kind = says_its_kind or kind == "tokenizer.json" or is_other_family
    loader = "AutoTokenizer" if says_its_kind else _USUAL_CLASSES.get(kind, "BertTokenizerFast")
    with tempfile.TemporaryDirectory() as folder:
        try:
            for filename, path in paths.items():
                shutil.copyfile(path, Path(folder, filename))
            if kind == "vocab.txt":
                _write_wordpieces(Path(folder), read_wordpieces(vocabulary))
            tokenizer = getattr(transformers, loader).from_pretrained(
                folder, local_files_only=True, trust_remote_code=False, **casing
            )
        except Exception as error:  # The tokenizers library raises bare Exceptions.
            raise UserError(f"Cannot load the tokenizer of {name}: {describe(error)}") from error
    tokenizer.name_or_path = name
    if "chat_template.jinja" in paths:  # which Transformers 4.46 doesn't read
        tokenizer.chat_template = within_limit(paths["chat_template.jinja"]).read_text("utf-8")
    if not tokenizer.is_fast:
        raise UserError(
            f"The tokenizer of {name}, a {type(tokenizer).__name__}, has no fast form, "
            "which is needed for the offsets of its tokens"
        )
    # Transformers quietly appends special tokens that a vocabulary lacks.
    model = tokenizer.backend_tokenizer.model
    added = read_json(vocabulary).get("added_tokens", []) if kind == "tokenizer.json" else []
    own_added = {entry["content"] for entry in added}
    for token in (tokenizer.unk_token, tokenizer.cls_token, tokenizer.sep_token):
        if token and token not in own_added and model.token_to_id(token) is None:
            raise UserError(f"{vocabulary}: the vocabulary has no {token} token")
    return tokenizer


def _write_wordpieces(folder: Path, tokens: Sequence[str]) -> None:
    (folder / "vocab.txt").write_bytes("".join(f"{token}\n" for token in tokens).encode())


def _casing(kind: str, vocabulary: Path) -> Mapping[str, Any]:
    """Find the casing that a vocabulary shows. Left alone, Transformers would lower-case."""
    if kind == "vocab.txt":
        return {"do_lower_case": not has_capitals(read_wordpieces(vocabulary))}
    if kind == "spiece.model":
        return {"do_lower_case": not has_capitals(read_sentencepieces(vocabulary))}
    normalizer = read_json(vocabulary).get("normalizer") if kind.endswith(".json") else None
    if not isinstance(normalizer, dict) or normalizer.get("type") != "BertNormalizer":
        return {}
    names = {"do_lower_case": "lowercase", "strip_accents": "strip_accents"}
    return {setting: normalizer[key] for setting, key in names.items() if key in normalizer}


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
    """Look for capitals in ASCII words. Uncased vocabularies have others, as in [CLS]."""
    return any(token.isascii() and token.isalpha() and not token.islower() for token in tokens)
