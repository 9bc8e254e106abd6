"""The manual's code blocks, and the database that they may assume."""

import re
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from textwrap import dedent

from support import ROOT
from support.postgres import Cluster

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
RELEASE = "0d3c04b"
BLOCK = re.compile(r"^ *```(php|python)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
OUTPUT_BLOCK = re.compile(r"\s*```output\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
SCHEMA = """
    create table item (id int primary key, name text, price numeric);
    insert into item select n, 'item ' || n, n + 0.5 from generate_series(1, 10) n;
"""


@dataclass
class Example:
    location: str
    language: str
    code: str
    output: str

    def matches_output(self, output):
        """In the documented output, `...` stands for any text within a line."""
        return re.fullmatch(".*".join(map(re.escape, self.output.split("..."))), output) is not None


def extract_examples(page):
    return _parse_examples(page.name, page.read_text())


def extract_released_examples():
    """The examples at `RELEASE`. A checkout without that commit has none."""

    def run_git(*arguments):
        command = ["git", *arguments]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout

    for path in run_git("ls-tree", "--name-only", RELEASE, "README.md", "docs/").split():
        yield from _parse_examples(path, run_git("show", f"{RELEASE}:{path}"))


def _parse_examples(name, text):
    """Every PHP and Python block, except those after a `<!-- fragment -->` line."""
    for block in BLOCK.finditer(text):
        before = text[: block.start()]
        if not before.rstrip().endswith("<!-- fragment -->"):
            line = before.count("\n") + 1
            output_block = OUTPUT_BLOCK.match(text, block.end())
            output = dedent(output_block[1]) if output_block else ""
            yield Example(f"{name}:{line}", block[1], dedent(block[2]), output)


def create_shop_database(cluster):
    database = cluster.create_database("shop")
    database.run_sql(SCHEMA)
    return database


@contextmanager
def start_shop_database():
    with Cluster() as cluster:
        yield create_shop_database(cluster)
