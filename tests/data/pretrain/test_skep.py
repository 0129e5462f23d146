import pytest

from ipu_lm.core.errors import UserError
from ipu_lm.tasks.pretrain.data.skep import mine_lexicon, read_lexicon
from tests.data.pretrain.corpora import make_corpus, original, take, whole


@pytest.fixture
def skep_examples(tokenizer, tmp_path):
    def examples(text, **flags):
        (tmp_path / "text").write_text(f"{text}\n\n" * 30)
        (tmp_path / "lexicon").write_bytes("Gréat\t3\ngood\t2\ngoodish\t1\nawful\t-3".encode())
        flags.update(masking_strategy="skep", lexicon=str(tmp_path / "lexicon"), short_seq_prob=0)
        corpus = whole(tokenizer, tmp_path / "text", length=64, sentence_task="none", **flags)
        return corpus.validation_examples()

    return examples


@pytest.mark.parametrize(
    ("text", "pair"),
    [
        ("the plot was awful", "plot awful"),
        ("the fox has great acting", "great acting"),
        ("the plot was very goodish", "plot good ##ish"),
        ("the plot was very very awful", ""),
        ("the plot . awful", ""),
        ("it was very good and great", ""),
    ],
)
def test_an_aspect_is_the_nearest_likely_noun(tokenizer, skep_examples, text, pair):
    for example in skep_examples(text):
        assert " ".join(tokenizer.convert_ids_to_tokens(example.pair_ids.tolist())) == pair


def test_two_pairs_then_sentiment_words_then_ordinary_tokens(tokenizer, skep_examples):
    text = "great acting . good fish . awful plot . it was good ." + " it was in ." * 6
    polarities = {"great": 1, "good": 1, "awful": 0}
    pairs = set()
    for example in skep_examples(text):
        assert len(original(example)) == 39
        words = tokenizer.convert_ids_to_tokens(example.masked_ids.tolist())
        assert set(example.input_ids[example.masked_positions]) == {tokenizer.mask_token_id}
        assert example.polarities.tolist() == [polarities.get(word, -1) for word in words]
        assert example.masked_ids[example.masked_weights == 0].tolist() == example.pair_ids.tolist()
        assert len(example.pair_ids) == 4
        assert example.masked_weights.sum() == 4  # a tenth
        assert (example.polarities >= 0).sum() == 4  # all of them
        pairs.add(tuple(example.pair_ids))
    assert len(pairs) == 3


def test_sentiment_words_keep_to_the_budget_and_all_to_the_cap(skep_examples):
    for example in skep_examples("good . " * 19):
        assert example.polarities.tolist() == [1] * 4
    for example in skep_examples("great acting . " * 12, mask_tokens=3):
        assert (len(example.masked_ids), len(example.pair_ids)) == (3, 2)


@pytest.mark.parametrize(
    "text",
    [
        "good\t1.9\t0.9\t[2, 1]\nbad\t-2.5\t0.7\t[-3, -2]\nso\t0\t0\t[]",
        "\ufeffMy words\r\n\r\nWord;Score\r\nGood;0,5\r\n;\r\nBAD;-0,5\r\n",
        '"good","Positive"\n"bad","NEGATIVE"\n"so","neutral"',
        "# comment\ngood 1\nbad 0",
        "good\t+\nbad\t-\nsick\t+\nsick\t-",
    ],
)
def test_lexicons_as_people_save_them(tmp_path, text):
    (tmp_path / "lexicon").write_bytes(text.encode())
    assert read_lexicon(tmp_path / "lexicon") == {"good": 1, "bad": 0}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("good\t1\nbad\tdreadful", "line 2: expected a word"),
        ("good\nfine", "needs both positive and negative"),
        ("good\t4\nbad\t1\nawful\t0", "neutral point"),
    ],
)
def test_unclear_lexicons_are_refused(tmp_path, text, message):
    (tmp_path / "lexicon").write_text(text)
    with pytest.raises(UserError, match=message):
        read_lexicon(tmp_path / "lexicon")


def test_vader(test_data):
    lexicon = read_lexicon(test_data / "lexicon/vader_lexicon.txt")
    assert 7400 < len(lexicon) <= 7506
    assert [lexicon[word] for word in ("superb", "dreadful", ";)", "fed up")] == [1, 0, 1, 0]


def test_mining_finds_the_company_of_the_starting_words():
    texts = ["the plot is long , good and very lovely", "the plot is long , bad and so dreary"] * 9
    lexicon = mine_lexicon([text.split() for text in texts], ["good", "fine"], ["bad"])
    assert lexicon == {"good": 1, "fine": 1, "lovely": 1, "bad": 0, "dreary": 0}
    with pytest.raises(UserError, match="None of --negative_words"):
        mine_lexicon([["good"]], ["good"], ["bad"])


def test_a_corpus_mines_its_own_lexicon(tokenizer):
    corpus = make_corpus(tokenizer, dataset="synthetic", masking_strategy="skep", length=64)
    found = {
        (tokenizer.convert_ids_to_tokens(int(token)), polarity)
        for step, _ in take(corpus, 20)
        for example in step
        for token, polarity in zip(example.masked_ids, example.polarities)
        if polarity >= 0
    }
    assert {word for word, polarity in found if polarity} == {
        "good",
        "great",
        "wonderful",
        "lovely",
    }
    assert ("dreary", 0) in found
