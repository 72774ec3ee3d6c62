"""accelerate launch scripts/train.py configs/stage1.yaml key=value ...: the same as `framer train`."""

import sys

from framer.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(["train", *sys.argv[1:]]))
