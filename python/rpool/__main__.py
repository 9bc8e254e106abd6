"""The `rpool` command."""

import signal
import sys

from . import _rpool


def main() -> int:
    # The command handles Ctrl-C by itself.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _rpool.run_command(["rpool", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
