"""The manual's examples print what it shows, and its links and commands exist."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest

from support import ROOT, php
from support.keeper import Keeper
from support.mariadb import MariaDb
from support.redis_server import RedisServer

from .examples import PAGES, create_shop_database, extract_examples, extract_released_examples

EXAMPLES = [example for page in PAGES for example in extract_examples(page)]
RELEASED_EXAMPLES = list(extract_released_examples())


@pytest.fixture
def shop(postgres):
    database = create_shop_database(postgres)
    yield database
    postgres.drop_database(database)


@pytest.fixture(scope="module")
def keeper():
    with Keeper() as keeper:
        yield keeper


@pytest.fixture
def code(example, keeper):
    """The example's code, with the addresses of servers that run for this test."""
    code = example.code.replace("/run/rpool/keeper.sock", str(keeper.socket))
    with ExitStack() as stack:
        for argument, server_class in [("port=3306", MariaDb), ("port=6379", RedisServer)]:
            if argument in code:
                code = code.replace(argument, f"port={stack.enter_context(server_class()).port}")
        yield code


@pytest.fixture
def output(example, code, shop, tmp_path):
    """What the example prints. It must exit with 0 and give no warning."""
    if example.language == "php":
        ini = {"rpool.replace_pgsql": 1, "include_path": "/usr/share/php"}
        command = php.build_command(code, ini=ini, extensions=["ctype", "mbstring"])
    else:
        command = [sys.executable, "-W", "error::ResourceWarning", "-c", code]
    env = os.environ | shop.get_environment()
    completed = subprocess.run(
        command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=120, check=False
    )
    assert (completed.returncode, completed.stderr) == (0, "")
    return completed.stdout


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.location)
def test_example_prints_documented_output(example, output):
    assert example.matches_output(output), (
        f"the example at {example.location} must be directly followed by a block with what it "
        f"prints, in which `...` matches any text within a line:\n\n```output\n{output}```"
    )


@pytest.mark.parametrize("example", RELEASED_EXAMPLES, ids=lambda example: example.location)
def test_released_example_still_runs(example, output):
    assert bool(output) == bool(re.search(r"\b(print|echo|var_dump)\b", example.code))


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_make_targets_exist(page):
    text = page.read_text()
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text, flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)
    rules = re.findall(r"^([a-z0-9 -]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    mentioned_targets = re.findall(r"(?:`|^|sudo )make ([a-z0-9-]+)(?=`| *#|$)", text, re.MULTILINE)
    assert set(mentioned_targets) <= set(" ".join(rules).split())


def test_error_reference_quotes_messages_of_the_source():
    directories = ["cli/src", "core/src", "php-ext/src", "python/src"]
    files = [file for directory in directories for file in (ROOT / directory).rglob("*.rs")]
    source = "".join(file.read_text() for file in files if "tests" not in file.name)
    source = re.sub(r"\\\n *", "", source).replace('\\"', '"')
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/errors.md").read_text(), re.MULTILINE)
    messages = [message for row in rows if row.endswith("`") for message in row.split("`")[1::2]]
    assert messages
    for message in messages:
        pattern = ".*".join(map(re.escape, message.split("…")))
        assert re.search(pattern, source), f"no source file has the message {message!r}"
