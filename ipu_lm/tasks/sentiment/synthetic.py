"""Generated reviews for the demo. "Not" turns a verdict round, so counting words isn't enough."""

from __future__ import annotations

import random

from ipu_lm.tasks.sentiment.labels import Labels
from ipu_lm.tasks.sentiment.reviews import Review
from ipu_lm.tasks.sentiment.words import split_words

_SUBJECTS = ("film", "story", "acting", "ending", "music", "script", "cast", "dialogue")
_VERDICTS = {
    "negative": ("bad", "dull", "awful", "boring", "clumsy", "terrible"),
    "positive": ("good", "great", "moving", "superb", "charming", "wonderful"),
}
_ASIDES = (
    "I saw it on a Sunday.",
    "It runs for two hours.",
    "We did not read the book.",
    "My sister chose it.",
    "It is set in a small town.",
    "The cinema was half full.",
    "This is not the first version.",
    "There is a dog in it.",
)
_COUNTS = {"train": 2000, "test": 400}


def generate_reviews(split: str, labels: Labels) -> list[Review]:
    chance = random.Random(split)
    reviews = []
    for _ in range(_COUNTS[split]):
        label, opposite = chance.sample(list(_VERDICTS), 2)
        plain, negated = chance.choice(_VERDICTS[label]), chance.choice(_VERDICTS[opposite])
        verdict = chance.choice([plain, f"very {plain}", f"not {negated}"])
        sentences = chance.sample(_ASIDES, chance.randint(1, 4))
        sentences.append(f"The {chance.choice(_SUBJECTS)} was {verdict}.")
        chance.shuffle(sentences)
        reviews.append(Review(" ".join(sentences), labels.number(label, "the synthetic reviews")))
    return reviews


def vocabulary() -> list[str]:
    words = [*_SUBJECTS, *_VERDICTS["negative"], *_VERDICTS["positive"], *_ASIDES, "very"]
    return sorted(set(split_words(" ".join(words))))
