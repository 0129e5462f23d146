from types import SimpleNamespace

import pytest

from ipu_lm.tasks.squad.synthetic import vocabulary


@pytest.fixture(scope="session")
def word_tokenizer(tmp_path_factory):
    """One token for each of the demo's words, and for w0 to w199."""
    from transformers import BertTokenizerFast

    folder = tmp_path_factory.mktemp("tokenizer")
    words = vocabulary() + [f"w{number}" for number in range(200)]
    (folder / "vocab.txt").write_text("\n".join(words))
    return BertTokenizerFast.from_pretrained(folder)


@pytest.fixture(
    scope="session",
    params=[
        "google-bert/bert-base-uncased",
        "google-bert/bert-base-cased",
        "FacebookAI/roberta-base",
        "albert",
    ],
)
def real_tokenizer(request):
    from transformers import AutoTokenizer

    if request.param == "albert":
        return albert_tokenizer(request.getfixturevalue("test_data") / "tfrecord")
    return AutoTokenizer.from_pretrained(request.param)


def albert_tokenizer(folder):
    """Transformers' converter, without the slow tokenizer that would need sentencepiece."""
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import AlbertConverter

    original = SimpleNamespace(
        vocab_file=str(folder / "albert-spiece.model"),
        keep_accents=False,
        do_lower_case=True,
        convert_tokens_to_ids={"[CLS]": 2, "[SEP]": 3}.get,
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=AlbertConverter(original).converted(),
        model_input_names=["input_ids", "token_type_ids"],
        pad_token="<pad>",
        unk_token="<unk>",
        cls_token="[CLS]",
        sep_token="[SEP]",
        mask_token="[MASK]",
    )
