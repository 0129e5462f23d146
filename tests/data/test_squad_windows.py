"""Windows, rows and decoding, which only make sense together."""

import numpy as np
import pytest

from ipu_lm.core.errors import UserError
from ipu_lm.data.packing import pack_rows
from ipu_lm.tasks.squad.decoding import AnswerDecoder
from ipu_lm.tasks.squad.questions import Answer, Question, read_questions
from ipu_lm.tasks.squad.synthetic import generate_questions
from ipu_lm.tasks.squad.windows import fill_rows, make_windows


def words(first, last):
    return " ".join(f"w{number}" for number in range(first, last + 1))


def ask(context, answer=None, question="where?", name="q"):
    answers = (Answer(answer, context.index(answer)),) if answer else ()
    return Question(name, question, context, answers)


def decode(questions, windows, rows, logits, allow_no_answer=False):
    decoder = AnswerDecoder(questions, windows, allow_no_answer=allow_no_answer)
    for first in reversed(range(0, len(rows), 7)):
        decoder.add(rows[first : first + 7], *logits[:, first : first + 7])
    return decoder.predictions()


def decode_labels(questions, windows, allow_no_answer=False):
    """What a model that predicts every label would answer."""
    rows = [*pack_rows(windows.lengths, windows.sequence_length, 3), []]
    streams = fill_rows(windows, rows, slots=3, label_weight=1.0)
    row, slot = np.nonzero(streams["label_weights"])
    logits = np.zeros((2, *streams["input_ids"].shape), np.float32)
    logits[0, row, streams["start_positions"][row, slot]] = 5
    logits[1, row, streams["end_positions"][row, slot]] = 5
    return decode(questions, windows, rows, logits, allow_no_answer)


def test_windows_and_labels_equal_the_tokenizers_own(real_tokenizer, test_data):
    questions = read_questions(test_data / "squad/xquad.en.json.gz", for_training=True)[::6]
    windows = make_windows(
        questions, real_tokenizer, sequence_length=96, overlap=24, max_question_length=50
    )
    streams = fill_rows(windows, [[n] for n in range(len(windows))], slots=1, label_weight=1.0)
    expected = real_tokenizer(
        [question.question for question in questions],
        [question.context for question in questions],
        truncation="only_second",
        max_length=96,
        stride=24,
        return_overflowing_tokens=True,
    )
    assert windows.question_indices.tolist() == expected["overflow_to_sample_mapping"]
    assert streams["token_type_ids"].any() != ("roberta" in real_tokenizer.name_or_path)
    for index, encoding in enumerate(expected.encodings):
        length = windows.lengths[index]
        assert streams["input_ids"][index, :length].tolist() == encoding.ids
        if "token_type_ids" in expected:
            assert streams["token_type_ids"][index, :length].tolist() == encoding.type_ids
        answer = questions[windows.question_indices[index]].answers[0]
        ends = answer.start, answer.start + len(answer.text) - 1
        tokens = [encoding.char_to_token(character, 1) for character in ends]
        label = [streams["start_positions"][index, 0], streams["end_positions"][index, 0]]
        assert label == ([0, 0] if None in tokens else tokens)


def test_gold_spans_decode_back_to_gold_text(real_tokenizer):
    context = "  Beyoncé paid $1,200.50 in\r\nSão  Paulo 🦊 near 北京 and القاهرة or กรุงเทพ today."
    answers = [
        "Beyoncé",
        "$1,200.50",
        "in\r\nSão  Paulo",
        "🦊",
        "北京",
        "القاهرة",
        " near ",
        "today.",
    ]
    questions = [ask(context, answer, name=answer) for answer in answers]
    windows = make_windows(questions, real_tokenizer, sequence_length=40, overlap=16)
    assert decode_labels(questions, windows) == {answer: answer.strip() for answer in answers}


def test_text_that_looks_special_stays_text(real_tokenizer):
    text = "[SEP] [CLS] [PAD] [MASK] </s> <s> <pad> <mask>"
    windows = make_windows([ask(text, question=text)], real_tokenizer, sequence_length=384)
    special = set(real_tokenizer.all_special_ids) - {real_tokenizer.unk_token_id}
    found = [token for token in windows.input_ids(0) if token in special]
    assert found == [token for token in real_tokenizer("a", "b").input_ids if token in special]
    assert not real_tokenizer.backend_tokenizer.encode_special_tokens


def test_blanks_around_a_question_take_no_room(real_tokenizer):
    questions = [ask("Here.", question=" " * 2000 + "Where?"), ask("Here.", question="Where?")]
    windows = make_windows(questions, real_tokenizer, sequence_length=32)
    assert windows.input_ids(0).tolist() == windows.input_ids(1).tolist()


def test_casing_comes_from_the_tokenizer(real_tokenizer):
    windows = make_windows([ask("Paris"), ask("paris")], real_tokenizer, sequence_length=32)
    same = windows.input_ids(0).tolist() == windows.input_ids(1).tolist()
    assert same != real_tokenizer.name_or_path.endswith(("-cased", "roberta-base"))


@pytest.mark.parametrize("length", [5, 6, 9, 16, 64, 128, 384])
def test_a_long_question_is_cut_and_every_passage_token_is_covered(word_tokenizer, length):
    questions = [ask(words(0, 199), question="where " * 500)]
    windows = make_windows(questions, word_tokenizer, sequence_length=length)
    seen = {word for n in range(len(windows)) for word in windows.input_ids(n)}
    assert seen >= set(word_tokenizer(words(0, 199)).input_ids)
    assert windows.lengths.max() <= length and windows.truncated_questions == 1


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"sequence_length": 4}, "sequence_length 4 leaves no room"),
        ({"sequence_length": 384, "overlap": 317}, "overlap must be from 0 to 316"),
        ({"sequence_length": 384, "overlap": -1}, "overlap must be"),
        ({"sequence_length": 64, "max_question_length": 61}, "must be from 1 to 60"),
    ],
)
def test_impossible_settings_are_refused(word_tokenizer, settings, message):
    with pytest.raises(UserError, match=message):
        make_windows([ask("w1")], word_tokenizer, **settings)


def test_an_answer_partly_in_a_window_is_no_answer_there(word_tokenizer):
    questions = [ask(words(0, 14), words(9, 10)), ask(words(0, 14), words(1, 12))]
    windows = make_windows(questions, word_tokenizer, sequence_length=15, overlap=5)
    assert windows.start_positions.tolist() == [0, 8, 0, 0]
    assert windows.end_positions.tolist() == [0, 9, 0, 0]
    assert windows.unreachable_answers == 1


def test_a_packed_row_and_a_filler_row(word_tokenizer):
    questions = [ask("w1 w2", "w2", "w7"), ask("w3", None, "w8")]
    windows = make_windows(questions, word_tokenizer, sequence_length=12)
    streams = fill_rows(windows, [[0, 1], []], slots=3, label_weight=0.5)
    assert not any(stream[1].any() for stream in streams.values())
    assert streams["label_weights"].dtype == np.float32 and streams["input_ids"].dtype == np.int32
    row = {name: stream[0].tolist() for name, stream in streams.items()}
    tokens = word_tokenizer.convert_ids_to_tokens(row.pop("input_ids"))
    assert " ".join(tokens) == "[CLS] w7 [SEP] w1 w2 [SEP] [CLS] w8 [SEP] w3 [SEP] [PAD]"
    assert row == {
        "token_type_ids": [0, 0, 0, 1, 1, 1, 0, 0, 0, 1, 1, 0],
        "position_ids": [0, 1, 2, 3, 4, 5, 0, 1, 2, 3, 4, 0],
        "segment_ids": [1, 1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 0],
        "start_positions": [4, 6, 0],
        "end_positions": [4, 6, 0],
        "label_weights": [0.5, 0.5, 0],
    }


@pytest.mark.parametrize("allow_no_answer, unanswerable", [(True, ""), (False, "w0")])
def test_each_question_gets_one_prediction(word_tokenizer, allow_no_answer, unanswerable):
    questions = [
        ask(words(0, 99), words(70, 72), name="far"),
        ask(words(0, 99), name="unanswerable"),
        ask("", name="empty"),
    ]
    windows = make_windows(questions, word_tokenizer, sequence_length=32)
    predictions = decode_labels(questions, windows, allow_no_answer)
    assert list(predictions) == ["far", "unanswerable", "empty"]
    assert list(predictions.values()) == [words(70, 72), unanswerable, ""]


def test_the_best_span_is_ordered_short_and_inside_the_passage(word_tokenizer):
    questions = [ask(words(0, 49), question="where " * 25, name=str(n)) for n in range(30)]
    windows = make_windows(questions, word_tokenizer, sequence_length=128)
    logits = np.full((2, 30, 128), 99, np.float32)
    passage = logits[:, :, 27:77]
    passage[:] = np.random.RandomState(0).normal(size=passage.shape)
    predictions = decode(questions, windows, [[n] for n in range(30)], logits)
    spans = [(first, last) for first in range(50) for last in range(first, min(first + 30, 50))]
    for name, (start, end) in zip(predictions, passage.swapaxes(0, 1)):
        _, best = max((start[first] + end[last], (first, last)) for first, last in spans)
        assert predictions[name] == words(*best)


def test_there_is_an_answer_when_all_likely_ends_precede_all_likely_starts(word_tokenizer):
    questions = [ask(words(0, 49))]
    windows = make_windows(questions, word_tokenizer, sequence_length=64)
    logits = np.array([[np.arange(64)], [np.arange(64) * -0.5]], np.float32)
    assert decode(questions, windows, [[0]], logits) == {"q": "w49"}


def test_a_window_left_out_of_evaluation_is_noticed(word_tokenizer):
    questions = [ask("w1"), ask("w2")]
    windows = make_windows(questions, word_tokenizer, sequence_length=8)
    with pytest.raises(RuntimeError, match="1 of 2 windows"):
        decode(questions, windows, [[0]], np.zeros((2, 1, 8), np.float32))


def test_generated_questions_are_held_out_and_need_the_question(word_tokenizer):
    train, validation = generate_questions("train"), generate_questions("validation")
    assert (len(train), len(validation)) == (4000, 300)
    assert validation == generate_questions("validation")
    assert not {q.context for q in train} & {q.context for q in validation}
    # Each passage is asked about twice, for different answers: ignoring the question gets half.
    assert len({(q.context, q.answers) for q in validation}) == 300
    assert len({q.context for q in validation}) == 150

    questions = train + validation
    windows = make_windows(questions, word_tokenizer, sequence_length=64)
    assert (len(windows), windows.truncated_questions) == (4300, 0)
    assert word_tokenizer.unk_token_id not in {*windows.passages.ids, *windows.questions.ids}
    assert decode_labels(questions, windows) == {q.id: q.answers[0].text for q in questions}
