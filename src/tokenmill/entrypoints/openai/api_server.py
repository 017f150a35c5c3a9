"""vLLM's older way to say `tokenmill serve`, with `python -m`. Public."""

import sys

from tokenmill.cli.main import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
