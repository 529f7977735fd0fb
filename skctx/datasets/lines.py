"""Reading text files with line numbers for error messages."""

import re
from collections.abc import Iterator
from typing import Any


def read_numbered_lines(path: Any) -> Iterator[tuple[int, str]]:
    """The lines of a UTF-8 file (a Path or zipfile.Path), numbered from 1, without terminators."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise build_line_error(path, line, "the encoding is not UTF-8. Convert the file") from None
    # splitlines would also split at characters that are data. CR CR LF is CR LF written in text mode.
    return enumerate(re.split(r"\r{0,2}\n|\r", text), start=1)


def build_line_error(path: Any, line: int, problem: str) -> ValueError:
    return ValueError(f"{path}, line {line}: {problem}.")
