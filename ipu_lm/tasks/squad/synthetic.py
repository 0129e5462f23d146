"""Invented questions for the demo. Scores on them say nothing about real text.

A passage gives a few facts about one animal, in random order, and each question asks for one.
"""

from __future__ import annotations

import random
import re
from dataclasses import dataclass
from typing import Literal

from ipu_lm.tasks.squad.questions import Answer, Question

_QUESTION_COUNTS = {"validation": 300, "train": 4000}
_QUESTIONS_PER_PASSAGE = 2
_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


@dataclass(frozen=True)
class _Topic:
    """One kind of fact: the ways to state it and to ask for it, and its possible answers."""

    statements: tuple[str, ...]
    questions: tuple[str, ...]
    values: tuple[str, ...]


_ANIMALS = ("fox", "otter", "badger", "heron", "goat", "rabbit", "owl", "beaver", "crow", "mole")
_OPENINGS = ("This is the story of the {animal}.", "Meet the {animal}.", "Here comes the {animal}.")
_TOPICS = (
    _Topic(
        ("It lives near the {value}.", "Its home is by the {value}."),
        ("Where does the {animal} live?", "Where is the home of the {animal}?"),
        ("old mill", "stone bridge", "harbour", "pine forest", "lighthouse", "quiet lake", "farm"),
    ),
    _Topic(
        ("It eats {value} for breakfast.", "Its favourite food is {value}."),
        ("What does the {animal} eat?", "Which food does the {animal} like?"),
        ("apples", "wild berries", "carrots", "brown bread", "acorns", "sweet corn", "cheese"),
    ),
    _Topic(
        ("It wears a {value} scarf.", "Its scarf is {value}."),
        ("What colour is the scarf?", "What colour does the {animal} wear?"),
        ("red", "dark blue", "green", "pale yellow", "purple", "grey", "bright pink"),
    ),
    _Topic(
        ("It has collected {value} shells.", "It keeps {value} shells in a box."),
        ("How many shells does the {animal} have?", "How many shells are there?"),
        ("three", "five", "seven", "twelve", "forty", "two hundred", "ninety"),
    ),
    _Topic(
        ("It goes swimming on {value}.", "Every {value} it has a swim."),
        ("When does the {animal} swim?", "On which day does the {animal} swim?"),
        ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"),
    ),
    _Topic(
        ("It plays the {value}.", "It is learning the {value}."),
        ("Which instrument does the {animal} play?", "What instrument is it learning?"),
        ("flute", "violin", "bass drum", "piano", "trumpet", "electric guitar", "harp"),
    ),
)


def generate_questions(split: Literal["train", "validation"]) -> list[Question]:
    """The same questions on every call. No passage is in both splits."""
    generator = random.Random(0)
    used_passages: set[str] = set()
    for name, count in _QUESTION_COUNTS.items():
        questions: list[Question] = []
        while len(questions) < count:
            passage, asked = _invent_passage(generator)
            if passage in used_passages:
                continue
            used_passages.add(passage)
            for question, answer in asked:
                identifier = f"synthetic-{name}-{len(questions)}"
                questions.append(Question(identifier, question, passage, (answer,)))
        if name == split:
            return questions
    raise ValueError(f"The splits are 'train' and 'validation', not {split!r}")


def vocabulary() -> list[str]:
    """A WordPiece vocabulary with one token for each word, for a tokenizer that lower-cases."""
    texts = [*_ANIMALS, *_OPENINGS]
    for topic in _TOPICS:
        texts += [*topic.statements, *topic.questions, *topic.values]
    words = re.findall(r"\w+|[.?]", " ".join(texts).format(animal="", value="").lower())
    return [*_SPECIAL_TOKENS, *sorted(set(words))]


def _invent_passage(generator: random.Random) -> tuple[str, list[tuple[str, Answer]]]:
    animal = generator.choice(_ANIMALS)
    passage = generator.choice(_OPENINGS).format(animal=animal)
    facts = []
    for topic in generator.sample(_TOPICS, generator.randint(3, 5)):
        value = generator.choice(topic.values)
        before, after = generator.choice(topic.statements).split("{value}")
        passage += f" {before}"
        question = generator.choice(topic.questions).format(animal=animal)
        facts.append((question, Answer(value, len(passage))))
        passage += value + after
    return passage, generator.sample(facts, _QUESTIONS_PER_PASSAGE)
