"""The command line: `python -m structio inspect FILE`."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import TextIO

from structio.errors import ArchiveError
from structio.inspecting import printable, summary


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m structio")
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "inspect", help="print what a file takes, returns and checks, without running it"
    )
    command.add_argument("file", help="an archive, or an exported .onnx, .pt2 or .pte file")
    try:
        _write(summary(parser.parse_args(arguments).file), sys.stdout)
    except ArchiveError as error:
        _write(printable(str(error)), sys.stderr)
        return 1
    except OSError as error:
        # Python would flush the stream again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # A reader may have had enough, as `head` does.
            _write(f"Cannot write the description: {error.strerror}.", sys.stderr)
            return 1
    return 0


def _write(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


if __name__ == "__main__":
    sys.exit(main())
