"""Chooses the parameters of an ORM query that mean the same bound as written into the SQL.

Binding them keeps the SQL constant, so that it can use the statement cache. A parameter differs
from a literal where the server compares expressions (a select list with GROUP BY or DISTINCT),
where an integer is a position (ORDER BY), where the grammar needs a constant, and where the two
get different types. So only operands of simple comparisons and assignments are bound, and only
values whose literal has the type of their parameter.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple
from uuid import UUID

from psycopg.types.json import Jsonb
from psycopg.types.numeric import Int2, Int4, Int8

from ..adapt import AdaptContext
from ..sql import quote

# Larger statements, such as bulk inserts and long IN lists, rarely repeat.
_MAX_PARAMETERS = 100
_MAX_SQL_LENGTH = 16_000

_TOKEN = re.compile(r""""[^"%]*"|'[^'%\\]*'|%[s%]|--|/\*|\w+|[<>=!]+|\S""")
# These start a second statement, a comment, or quoted text that `_TOKEN` does not read.
_UNREADABLE = {";", "$", "'", '"', "%", "--", "/*"}
_COMPARISONS = {"=", "<", ">", "<=", ">=", "<>", "LIKE", "BETWEEN"}
_OPERAND_ENDS = {
    *("", ")", ",", "AND", "OR", "WHERE", "GROUP", "ORDER", "LIMIT", "OFFSET", "FOR", "RETURNING")
}
_BINDABLE_CLAUSES = {"FROM", "WHERE", "SET", "VALUES"}
_OTHER_CLAUSES = {"SELECT", "GROUP", "HAVING", "WINDOW", "ORDER", "LIMIT", "RETURNING"}

_SAME_TYPES = {int, str, bool, bytes, UUID, Jsonb, date, datetime, time, timedelta}


class _Role(Enum):
    COMPARED = 1
    ASSIGNED = 2


class _Plan(NamedTuple):
    """`roles` has an entry for each placeholder, and `texts` the SQL around them."""

    roles: tuple[_Role | None, ...]
    texts: tuple[str, ...]


class _Group(NamedTuple):
    """The state inside one pair of parentheses."""

    clause: str
    is_excluded: bool
    # The role of a placeholder that is a whole item of the group's list.
    item_role: _Role | None


def split_parameters(
    sql: str, params: Sequence[Any], context: AdaptContext
) -> tuple[str, list[Any]] | None:
    """Return `sql` with the other parameters as literals, and the parameters to bind.

    `None` means that the query needs client-side binding.
    """
    if len(params) > _MAX_PARAMETERS or len(sql) > _MAX_SQL_LENGTH:
        return None
    plan = _build_plan(sql)
    if plan is None or len(plan.roles) != len(params):
        return None
    bound: list[Any] = []
    literals: dict[int, Any] = {}
    for index, (role, value) in enumerate(zip(plan.roles, params, strict=True)):
        kind = type(value)
        if role and (kind in _SAME_TYPES or (value is None and role is _Role.ASSIGNED)):
            bound.append(value)
        elif role and kind in (Int2, Int4, Int8):
            # Their literals are typed by their value, which need not fit the wrapper.
            bound.append(int(value))
        elif role and kind is float and math.isfinite(value):
            # The literal of a float is a numeric.
            bound.append(Decimal(repr(value)))
        elif role and kind is Decimal and "." in str(value):
            bound.append(value)
        else:
            literals[index] = value
    if not literals:
        return sql, bound
    if not bound:
        return None
    parts = [plan.texts[0]]
    for index, text in enumerate(plan.texts[1:]):
        is_literal = index in literals
        parts += (quote(literals[index], context).replace("%", "%%") if is_literal else "%s", text)
    return "".join(parts), bound


@lru_cache(1024)
def _build_plan(sql: str) -> _Plan | None:
    matches = list(_TOKEN.finditer(sql))
    # The padding lets a token look three back and one ahead.
    tokens = ["", "", "", *(match[0].upper() for match in matches), ""]
    if tokens[3] not in ("SELECT", "INSERT", "UPDATE", "DELETE") or _UNREADABLE & set(tokens):
        return None
    groups = [_Group("", False, None)]
    roles: list[_Role | None] = []
    texts, text_start = [], 0
    for index, match in enumerate(matches, start=3):
        token, previous, group = tokens[index], tokens[index - 1], groups[-1]
        is_bindable = not group.is_excluded and group.clause in _BINDABLE_CLAUSES
        if token == "(":
            item_role = None
            if previous == "IN" and _ends_expression(tokens[index - 2]):
                item_role = _Role.COMPARED
            elif group.clause == "VALUES" and len(groups) == 1 and tokens[3] == "INSERT":
                item_role = _Role.ASSIGNED
            groups.append(_Group(group.clause, not is_bindable, item_role))
        elif token == ")":
            groups.pop()
            if not groups:
                return None
        elif token == "CONFLICT":
            # The predicate that selects a partial index must be constant.
            groups[-1] = group._replace(is_excluded=True)
        elif token in _OTHER_CLAUSES or (token in _BINDABLE_CLAUSES and previous != "DISTINCT"):
            groups[-1] = _Group(token, group.is_excluded, None)
        elif token == "%S":
            is_operand = is_bindable and tokens[index + 1] in _OPERAND_ENDS
            roles.append(_find_role(tokens, index, groups) if is_operand else None)
            texts.append(sql[text_start : match.start()])
            text_start = match.end()
    return _Plan(tuple(roles), (*texts, sql[text_start:]))


def _find_role(tokens: list[str], index: int, groups: list[_Group]) -> _Role | None:
    third, second, previous = tokens[index - 3 : index]
    if previous in ("(", ",") and tokens[index + 1] in (")", ","):
        return groups[-1].item_role
    if previous in _COMPARISONS and _ends_expression(second):
        is_assignment = groups[-1].clause == "SET" and len(groups) == 1 and third in ("SET", ",")
        return _Role.ASSIGNED if is_assignment else _Role.COMPARED
    return _Role.COMPARED if (third, second, previous) == ("BETWEEN", "%S", "AND") else None


def _ends_expression(token: str) -> bool:
    """Whether `token` ends a column, a cast to text, or an expression in parentheses."""
    return token in (")", "TEXT") or token.startswith('"')
