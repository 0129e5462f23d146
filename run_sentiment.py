#!/usr/bin/env python3
"""Train a sentiment classifier; the same as `ipu-lm sentiment`."""

import sys

from ipu_lm.cli import main

if __name__ == "__main__":
    sys.exit(main(["sentiment", *sys.argv[1:]]))
