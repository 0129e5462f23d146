"""Invented text for the demo. Scores on it say nothing about real text.

A document tells of one animal's day, in order. Each animal keeps its own home, food and so on,
so masked words, the next sentence and the order of sentences can all be learnt.
"""

from __future__ import annotations

import random
import re

_DOCUMENT_COUNT = 2000
_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")

_TRAITS = ("animal", "home", "food", "colour", "instrument")
_ANIMALS = (
    ("fox", "forest", "berries", "red", "flute"),
    ("otter", "river", "fish", "blue", "drum"),
    ("goat", "hill", "grass", "green", "horn"),
    ("rabbit", "meadow", "carrots", "yellow", "violin"),
    ("owl", "barn", "beetles", "grey", "harp"),
    ("beaver", "lake", "bark", "brown", "piano"),
    ("crow", "tower", "corn", "purple", "trumpet"),
    ("mole", "garden", "worms", "pink", "guitar"),
)
_DAY = (
    ("At dawn the {animal} wakes in the {home}.", "The {animal} gets up early in the {home}."),
    ("For breakfast the {animal} has {food}.", "The morning {food} taste {mood} to the {animal}."),
    ("Next the {animal} puts on a {colour} scarf.", "Then the {animal} finds its {colour} hat."),
    ("At noon the {animal} plays the {instrument}.", "The {animal} plays a {mood} {instrument}."),
    ("Later the {animal} looks for more {food}.", "The {animal} has a {mood} afternoon."),
    ("At dusk the {animal} returns to the {home}.", "The evening in the {home} is {mood}."),
    ("At night the {animal} dreams of {food}.", "At last the {animal} ends a {mood} day."),
)
_MOODS = (("good", "great", "wonderful", "lovely"), ("bad", "terrible", "awful", "dreary"))


def generate_documents() -> list[str]:
    """Generate the demo's documents, which are the same on every call."""
    generator = random.Random(0)
    documents = []
    for _ in range(_DOCUMENT_COUNT):
        traits, moods = dict(zip(_TRAITS, generator.choice(_ANIMALS))), generator.choice(_MOODS)
        sentences = (generator.choice(wordings) for wordings in _DAY)
        filled = (each.format(mood=generator.choice(moods), **traits) for each in sentences)
        documents.append(" ".join(filled))
    return documents


def vocabulary() -> list[str]:
    """A WordPiece vocabulary with one token for each word, for a tokenizer that lower-cases."""
    text = " ".join(text for group in (*_ANIMALS, *_DAY, *_MOODS) for text in group)
    words = re.findall(r"\w+|\.", re.sub(r"\{\w+\}", "", text).lower())
    return [*_SPECIAL_TOKENS, *sorted(set(words))]
