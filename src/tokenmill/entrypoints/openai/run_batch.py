"""vLLM's older way to say `tokenmill run-batch`, with `python -m`. Public."""

import sys

from tokenmill.cli.main import main

if __name__ == "__main__":
    main(["run-batch", *sys.argv[1:]])
