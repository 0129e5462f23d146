import json

import pytest

from ipu_lm.core.errors import UserError
from ipu_lm.interop.pretrained import open_pretrained
from ipu_lm.interop.tokenizer import load_tokenizer, tokenizer_from_vocabulary
from tests.pretrained.models import TINY

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def write_vocabulary(folder, tokens, line_end="\n"):
    (folder / "vocab.txt").write_bytes(line_end.join([*tokens, ""]).encode())


def test_a_hub_model_with_only_a_vocabulary():
    encoded = open_pretrained(TINY).tokenizer()("Hello World", return_offsets_mapping=True)
    assert encoded["input_ids"] == [101, 7592, 2088, 102]
    assert encoded["offset_mapping"][1:3] == [(0, 5), (6, 11)]


def test_tokenizer_from_vocabulary():
    encoded = tokenizer_from_vocabulary(["cat", "##s", "cat", "who"])("Who", "CATS dogs")
    assert encoded["input_ids"] == [2, 7, 3, 5, 6, 1, 3]
    assert encoded["token_type_ids"] == [0, 0, 0, 1, 1, 1, 1]
    assert tokenizer_from_vocabulary(["cat", *SPECIAL])("cat")["input_ids"] == [3, 0, 4]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("words", "stated", "expected"),
    [
        (["paris", "<S>"], None, "paris"),
        (["paris", "Paris"], None, "Paris"),
        (["paris", "Paris"], True, "paris"),
        (["paris"], False, "[UNK]"),
    ],
)
def test_casing_comes_from_the_files(tmp_path, words, stated, expected, line_end):
    """A cased model that is fed lower case loses several points of F1, without any error."""
    write_vocabulary(tmp_path, [*SPECIAL, *words], line_end)
    if stated is not None:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": stated}))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.tokenize("Paris") == [expected]

    tokenizer.save_pretrained(tmp_path / "saved")
    assert load_tokenizer(tmp_path / "saved").tokenize("Paris") == [expected]
    (tmp_path / "saved" / "tokenizer_config.json").unlink()
    assert load_tokenizer(tmp_path / "saved").tokenize("Paris") == [expected]


def test_a_tokenizer_json_may_leave_out_strip_accents(tmp_path):
    write_vocabulary(tmp_path, [*SPECIAL, "Paris"])
    definition = json.loads(load_tokenizer(tmp_path).backend_tokenizer.to_str())
    del definition["normalizer"]["strip_accents"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    assert load_tokenizer(tmp_path).tokenize("Paris") == ["Paris"]


def test_bad_tokenizer_files(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", "vocab_size": 6}))
    pretrained = open_pretrained(tmp_path)
    with pytest.raises(UserError, match="has no tokenizer"):
        pretrained.tokenizer()
    write_vocabulary(tmp_path, [*SPECIAL, "a", "b"])
    with pytest.raises(UserError, match=r"7 tokens, but the vocab_size .* is 6"):
        pretrained.tokenizer()
    write_vocabulary(tmp_path, [*SPECIAL, "a", "", "  ", ""])
    assert pretrained.tokenizer()("a")["input_ids"] == [2, 5, 3]
    write_vocabulary(tmp_path, ["\ufeff[PAD]", *SPECIAL[1:]])
    assert pretrained.tokenizer().pad_token_id == 0
    write_vocabulary(tmp_path, ["a"])
    with pytest.raises(UserError, match=r"has no \[UNK\]"):
        pretrained.tokenizer()
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(UserError, match="Cannot load the tokenizer"):
        pretrained.tokenizer()


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_vocabulary_file_with_ids_in_any_order(tmp_path, line_end):
    lines = [f"{token}\t{index}" for index, token in enumerate(SPECIAL)]
    path = tmp_path / "ernie.vocab.txt"
    path.write_bytes(line_end.join(["cat\t8", "", "\u2028\t6", *lines, "##s\t5", ""]).encode())
    assert load_tokenizer(path)("cats")["input_ids"] == [2, 8, 5, 3]
    path.rename(tmp_path / "vocab.txt")
    assert load_tokenizer(tmp_path)("cats")["input_ids"] == [2, 8, 5, 3]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["a\t0", "b"], "line 2: expected a token, a tab and its id"),
        (["a\t0", "b\t0"], "line 2: another token has the id 0"),
        (["a\t900", "b\t800"], "numbers up to 900, not ids"),
    ],
)
def test_bad_ids_in_a_vocabulary(tmp_path, lines, message):
    write_vocabulary(tmp_path, lines)
    with pytest.raises(UserError, match=message):
        load_tokenizer(tmp_path / "vocab.txt")


def test_a_sentencepiece_model_tokenises_as_sentencepiece_does(test_data, tmp_path):
    from sentencepiece import SentencePieceProcessor

    path, text = test_data / "tfrecord" / "albert-spiece.model", "Otters unbelievably outswim us."
    expected = [2, *SentencePieceProcessor(model_file=str(path)).encode(text.lower()), 3]
    tokenizer = load_tokenizer(path)
    assert (tokenizer(text)["input_ids"], len(tokenizer)) == (expected, 30000)
    tokenizer.save_pretrained(tmp_path)
    assert load_tokenizer(tmp_path)(text)["input_ids"] == expected


def test_a_file_that_is_no_sentencepiece_model(tmp_path):
    (tmp_path / "words.model").write_text("cat\ndog\n")
    with pytest.raises(UserError, match=r"words\.model: not a SentencePiece model"):
        load_tokenizer(tmp_path / "words.model")


def test_special_tokens_may_be_added_tokens_of_the_file(tmp_path):
    from tokenizers import Tokenizer, models

    backend = Tokenizer(models.BPE({"a": 0, "b": 1}, []))
    special = {"unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    backend.add_special_tokens(list(special.values()))
    backend.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **special}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert load_tokenizer(tmp_path).cls_token_id == 3


def test_another_familys_sentencepiece_model_opens_with_its_own_class(tmp_path):
    import sentencepiece

    text = "Who wrote the first program"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([text] * 9),
        model_prefix=str(tmp_path / "spm"),
        vocab_size=40,
        hard_vocab_limit=False,
        minloglevel=2,
        pad_id=0,
        bos_id=1,
        eos_id=2,
        unk_id=3,
        pad_piece="[PAD]",
        bos_piece="[CLS]",
        eos_piece="[SEP]",
        unk_piece="[UNK]",
    )
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deberta-v2"}))
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "spm.model")).encode(text)
    assert load_tokenizer(tmp_path)(text)["input_ids"] == [1, *pieces, 2]
