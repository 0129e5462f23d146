#!/usr/bin/env python3
"""Pre-train BERT or one of its kin; the same as `ipu-lm pretrain`."""

import sys

from ipu_lm.cli import main

if __name__ == "__main__":
    sys.exit(main(["pretrain", *sys.argv[1:]]))
