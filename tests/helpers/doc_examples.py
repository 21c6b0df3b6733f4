"""Finds the shell, SQL and Python examples of a Markdown page, and runs them as a reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

# Put on the line above a block that installs software or starts a server.
NOT_RUN = "<!-- not run -->"

_BLOCK = re.compile(
    rf"^(?P<skip>{NOT_RUN}\n)?```(?P<language>\w*)\n(?P<code>.*?)^```$", re.MULTILINE | re.DOTALL
)
_INTERPRETERS = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}


class Example(NamedTuple):
    line: int
    language: str
    code: str


def examples(page):
    """The page's sh, sql and python blocks, in order."""
    text = Path(page).read_text(encoding="utf-8")
    return [
        Example(text.count("\n", 0, block.start()) + 1, block["language"], block["code"])
        for block in _BLOCK.finditer(text)
        if block["language"] in (*_INTERPRETERS, "sql") and not block["skip"]
    ]


def run_example(example, dsn, connection, directory):
    """Run one example and return what it printed; for SQL, each statement's rows as text.

    SQL runs on `connection`. The others are processes in `directory`, with MADGPU_DSN set.
    """
    if example.language == "sql":
        cursor = connection.execute(example.code)
        results = []
        while True:
            results += [repr(cursor.fetchall())] if cursor.description else []
            if not cursor.nextset():
                return "\n".join(results)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    finished = subprocess.run(
        [*_INTERPRETERS[example.language], example.code],
        cwd=directory,
        env={**os.environ, "PATH": path, "MADGPU_DSN": dsn},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert finished.returncode == 0, f"the example on line {example.line}:\n{finished.stderr}"
    return finished.stdout


def run_page(page, dsn, connection, directory):
    """Run all of a page's examples and return what they printed."""
    found = examples(page)
    assert found, f"{page} has no examples"
    return "\n".join(run_example(example, dsn, connection, directory) for example in found)
