"""Makes `python -m ipu_lm` the same as the `ipu-lm` command."""

import sys

from ipu_lm.cli import main

if __name__ == "__main__":
    sys.exit(main())
