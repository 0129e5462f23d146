"""Answers in scripts that join their letters, carry marks or have no spaces."""

import numpy as np
import pytest

from ipu_lm.tasks.squad.decoding import AnswerDecoder
from ipu_lm.tasks.squad.questions import Answer, Question
from ipu_lm.tasks.squad.windows import make_windows

PASSAGES = {
    "\u200fوُلِدَ نجيب محفوظ في القاهرة عام ١٩١١، وكتب «الثلاثية» ﷺ ﻻ.": "القاهرة",
    "中国的首都是北京，人口约２１００万。𠮷野家在那里也有分店。": "北京",
    "เมืองหลวงของไทยคือ กรุงเทพ ซึ่งอยู่ริมแม่น้ำ\u200bเจ้าพระยา": "กรุงเทพ",
}


@pytest.mark.parametrize("passage", PASSAGES, ids=["Arabic", "Chinese", "Thai"])
def test_every_answer_is_a_slice_and_the_labels_cover_the_true_one(real_tokenizer, passage):
    gold = PASSAGES[passage]
    questions = [Question("q", "?", passage, (Answer(gold, passage.index(gold)),))]
    windows = make_windows(questions, real_tokenizer, sequence_length=256)

    def answer(first, last):
        logits = np.zeros((2, 1, 256), np.float32)
        logits[0, 0, first] = logits[1, 0, last] = 5
        decoder = AnswerDecoder(questions, windows, allow_no_answer=False)
        decoder.add([[0]], *logits)
        return decoder.answers()[0]

    for token in range(windows.lengths[0]):
        found = answer(token, token + 2)
        assert found.text == passage[found.start : found.end]
    assert gold in answer(windows.start_positions[0], windows.end_positions[0]).text
