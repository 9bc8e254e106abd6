"""What a request does, as data that the PHP, Python and Rust workers all read."""

import random
from dataclasses import dataclass, replace

KEY = "select id, name, price from item where id = ?"
JOIN = (
    "select p.id, c.name as customer, i.name as item, p.quantity from purchase p"
    " join customer c on c.id = p.customer_id join item i on i.id = p.item_id"
    " where p.customer_id = ? order by p.id"
)
# Not SQL: the worker sleeps for the parameter's number of microseconds.
SLEEP = "sleep"
INSERT = "insert into history (account_id, amount, note) values (?, ?, ?)"


@dataclass(frozen=True)
class Workload:
    """Workers cycle through `requests`, each a list of (SQL, parameters, whether rows come back).

    `style` names the worker's function that runs one. With `unique`, the worker replaces
    `{n}` in the SQL with a number that never repeats. A request adds `writes` rows to history.
    """

    requests: list
    style: str = "query"
    unique: bool = False
    writes: int = 0
    setup: str = ""

    def with_style(self, style):
        return replace(self, style=style)


def _build_requests(request, count=100):
    keys = random.Random(1)
    return [request(lambda: keys.randint(1, 10000)) for _ in range(count)]


def build_select_workload(sql, *parameters, **options):
    return Workload([[(sql, parameters, True)]], **options)


def _build_transfer(key):
    account, teller = key(), key() % 100 + 1
    return [
        ("update account set balance = balance + ? where id = ?", [5, account], False),
        ("select id, balance > 0 as funded from account where id = ?", [account], True),
        ("update teller set balance = balance + ? where id = ?", [5, teller], False),
        (INSERT, [account, 5, "transfer"], False),
    ]


def build_large_result_workload(count):
    setup = f"create table if not exists event_{count} as table generated_event limit {count}"
    return build_select_workload(f"select * from event_{count}", setup=setup)


ONE_QUERY = Workload(_build_requests(lambda key: [(KEY, [key()], True)]))
PAGE = Workload(_build_requests(lambda key: [(sql, [key()], True) for sql in [KEY, JOIN] * 5]))
TRANSACTION = Workload(_build_requests(_build_transfer), "transaction", writes=1)
ROWS = build_select_workload("select * from event")
TWO_QUERIES = Workload([request[:2] for request in PAGE.requests])
WAITING = Workload(
    [
        [("set time zone 'UTC'", [], False), *page, (SLEEP, [50_000], False), *query]
        for page, query in zip(PAGE.requests, ONE_QUERY.requests, strict=True)
    ],
    "waiting",
)

_NEW_ROWS = [[n, n % 100, f"note {n}"] for n in range(1000)]
EXECUTEMANY = Workload([[(INSERT, _NEW_ROWS, False)]], "executemany", writes=1000)
COPY_IN = Workload([[("history", _NEW_ROWS * 10, False)]], "copy_in", writes=10000)
PIPELINE = Workload([request * 3 for request in PAGE.requests], "pipeline")
COPY_OUT = ROWS.with_style("copy_out")
THOUSAND_ROWS = build_select_workload("select * from event limit 1000")
ONE_COLUMN = build_select_workload("select title from event limit 1000")
TWO_COLUMNS = build_select_workload("select id, title from event limit 1000")
WIDE_ROWS = build_select_workload(
    "select "
    + ", ".join(f"id as a{n}, title as b{n}" for n in range(100))
    + " from event limit 200"
)
LARGE_TEXT = build_select_workload("select body from large")
LARGE_BYTES = build_select_workload("select data from large")
LARGE_PARAMETER = build_select_workload("select length(cast(? as text))", "0123456789" * 1000000)
JSON = build_select_workload("select id, body from document")
ARRAYS = build_select_workload("select id, numbers, tags from document")
DISTINCT = Workload([[(f"{KEY} and {n} >= 0", [n + 1], True)] for n in range(5000)])
NEVER_REPEATS = Workload(
    _build_requests(lambda key: [(KEY + " and {n} >= 0", [key()], True)]), unique=True
)
WITH_SET = Workload(
    [[("set search_path = public", [], False), *request] for request in PAGE.requests]
)
