"""The size limits of the readers, set well above real files. docs/limits.md explains each."""

from ipu_lm.core.errors import UserError

# In one item of a file:
TEXT_CHARACTERS = 2**20  # a passage, question or text, or a line of any file but a corpus
CORPUS_LINE_CHARACTERS = 2**27  # text8 is a single line of 10**8
TFRECORD_BYTES = 2**24

# In a whole file, decompressed:
DATA_BYTES = 2**31  # of examples that are held in memory
WORD_VECTOR_BYTES = 2**34  # the largest GloVe has 5.6 GB
SIDE_FILE_BYTES = 2**27  # a model's config, a vocabulary, a lexicon or a list of files


def check_size(size: int, name: object, most_bytes: int) -> None:
    if size > most_bytes:
        raise UserError(f"{name}: it holds more than the limit of {most_bytes:,} bytes")
