#!/usr/bin/env python3
"""Fine-tune a language model; the same as `ipu-lm finetune`."""

import sys

from ipu_lm.cli import main

if __name__ == "__main__":
    sys.exit(main(["finetune", *sys.argv[1:]]))
