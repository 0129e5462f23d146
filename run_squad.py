#!/usr/bin/env python3
"""Fine-tune BERT on SQuAD; the same as `ipu-lm squad`."""

import sys

from ipu_lm.cli import main

if __name__ == "__main__":
    sys.exit(main(["squad", *sys.argv[1:]]))
