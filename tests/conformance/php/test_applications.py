"""Debian's MediaWiki and Adminer, unmodified, under nginx and FPM with a keeper."""

import html
import json
import re
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import pytest

from support import mediawiki
from support.fpm import Fpm
from support.keeper import Keeper
from support.nginx import Nginx

WORKER_COUNT = 4
# A MediaWiki request opens a second connection while its first is in a transaction.
MAX_SIZE = WORKER_COUNT - 1


@pytest.fixture
def keeper():
    with Keeper() as keeper:
        yield keeper


def build_ini(keeper):
    return {"rpool.replace_pgsql": 1, "rpool.keeper": keeper.socket, "rpool.max_size": MAX_SIZE}


def create_browser(url):
    opener = build_opener(ProxyHandler({}), HTTPCookieProcessor())

    def fetch_page(path, query, form=None):
        body = None if form is None else urlencode(form).encode()
        with opener.open(f"{url}/{path}?{urlencode(query)}", body, timeout=120) as response:
            return response.read().decode()

    return fetch_page


def assert_backends_are_reused(keeper, database, fetch_page):
    """Concurrent requests borrow more often than they connect, and stay within `max_size`."""

    def sum_stat(name):
        return sum(pool[name] for pool in keeper.stats())

    borrows, opened = sum_stat("borrows"), sum_stat("opened")
    with ThreadPoolExecutor(WORKER_COUNT) as executor:
        list(executor.map(lambda _: fetch_page(), range(12)))
    assert sum_stat("borrows") - borrows >= 12
    assert sum_stat("opened") - opened <= MAX_SIZE
    assert 1 <= len(database.list_backend_pids()) <= MAX_SIZE


def test_mediawiki_installs_logs_in_edits_and_searches(database, keeper):
    settings = mediawiki.install(database, {"rpool.replace_pgsql": 1})
    with (
        mediawiki.create_fpm(settings, WORKER_COUNT, build_ini(keeper)) as fpm,
        Nginx(fpm, mediawiki.ROOT) as nginx,
    ):
        fetch_page = create_browser(nginx.url)

        def call_api(action, **form):
            return json.loads(fetch_page("api.php", {"action": action, "format": "json"}, form))

        def get_token(kind):
            return call_api("query", meta="tokens", type=kind)["query"]["tokens"][f"{kind}token"]

        login = {"lgname": mediawiki.USER, "lgpassword": mediawiki.PASSWORD}
        assert (
            call_api("login", lgtoken=get_token("login"), **login)["login"]["result"] == "Success"
        )
        edit = {"title": "Pools", "text": "A zebra's backend", "assert": "user"}
        assert call_api("edit", token=get_token("csrf"), **edit)["edit"]["result"] == "Success"
        found = call_api("query", list="search", srsearch="zebra", srwhat="text")
        assert [page["title"] for page in found["query"]["search"]] == ["Pools"]

        def view_page():
            assert "zebra" in fetch_page("index.php", {"title": "Pools"})

        assert_backends_are_reused(keeper, database, view_page)


def test_adminer_browses_and_edits(database, keeper, tmp_path):
    database.run_sql("create table item (id int primary key, name text)")
    database.run_sql("insert into item values (1, 'first name')")
    ini = build_ini(keeper) | {"session.save_path": tmp_path}
    # Adminer's version check runs in the browser, so no request leaves this machine.
    with (
        Fpm(WORKER_COUNT, ini=ini, extensions=["opcache", "pgsql"]) as fpm,
        Nginx(fpm, "/usr/share/adminer") as nginx,
    ):
        fetch_page = create_browser(nginx.url)
        server = f"{database.host}:{database.port}"
        login = {"driver": "pgsql", "server": server, "db": database.dbname}
        login |= {"username": database.user, "password": database.password}
        fetch_page("adminer.php", {})
        fetch_page("adminer.php", {}, {f"auth[{key}]": value for key, value in login.items()})

        query = {"pgsql": server, "username": database.user, "db": database.dbname, "ns": "public"}
        edit_query = query | {"edit": "item", "where[id]": 1}
        page = fetch_page("adminer.php", edit_query)
        assert "first name" in page
        token = html.unescape(re.search(r'name="token" value="([^"]+)"', page)[1])
        form = {"fields[id]": 1, "fields[name]": "it's new", "token": token, "save": 1}
        fetch_page("adminer.php", edit_query, form)
        assert database.fetch_scalar("select name from item") == "it's new"

        def browse_table():
            assert "it's new" in html.unescape(
                fetch_page("adminer.php", query | {"select": "item"})
            )

        assert_backends_are_reused(keeper, database, browse_table)
