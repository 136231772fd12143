"""The tables and rows that a SQL statement touches, as sqlglot parses it."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from toolweave.lowlevel import fold

from ..touches import TableTouch

try:
    import sqlglot
    from sqlglot import exp
except ImportError as error:
    cure = "pip install 'toolweave[check]'"
    raise ImportError(f"{error.msg}. To read SQL: {cure}", name=error.name) from error

# From the names that spans give to database systems, where sqlglot's differ.
_DIALECTS = {
    "postgresql": "postgres",
    "cockroachdb": "postgres",
    "mariadb": "mysql",
    "mssql": "tsql",
    "microsoft.sql_server": "tsql",
    "oracle.db": "oracle",
}
# These act on the connection or the transaction, and on no data.
_NO_DATA = re.compile(
    r"\s*(begin|start|commit|end|rollback|savepoint|release|set|reset|show|use"
    r"|explain(?![\s(]+analy[sz]e)|pragma(?!.*(user_version|application_id)\s*[=(]))\b",
    re.IGNORECASE,
)
_REPLACE = re.compile(r"^\s*replace\b", re.IGNORECASE)
_DRIVER_PLACEHOLDER = re.compile(r"%(\(\w+\))?s")
_ROW_CHANGES = (exp.Insert, exp.Update, exp.Delete, exp.Merge)
_TABLE_CHANGES = (exp.Create, exp.Drop, exp.Alter, exp.TruncateTable, exp.Into)


class SqlReader:
    """Reads the statements of one call.

    Args:
        values: The call's arguments by name. A span has no bound values, so in `where id = ?` on
            `orders`, the value is taken to be the argument `order_id`, or else `id`.
    """

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = values
        self._temporary: set[str] = set()

    def touches(self, text: str, system: str, database: str) -> list[TableTouch] | None:
        """What the statements in `text` touch, or None if that cannot be told."""
        if _NO_DATA.match(text) and ";" not in text.strip().rstrip(";"):
            return []
        text = _REPLACE.sub("INSERT", _DRIVER_PLACEHOLDER.sub("?", text))
        dialect = _DIALECTS.get(system, system)
        try:
            with _quietly():
                trees = sqlglot.parse(text, dialect if sqlglot.Dialect.get(dialect) else None)
        except (sqlglot.errors.SqlglotError, RecursionError):
            return None
        if any(_is_opaque(tree) for tree in trees):
            return None
        return [touch for tree in trees if tree for touch in self._of(tree, database)]

    def _of(self, tree: exp.Expr, database: str) -> Iterator[TableTouch]:
        aliases = {one.alias.lower() for one in tree.find_all(exp.CTE)}
        for table in tree.find_all(exp.Table):
            name = table.name.lower()
            owner = table.find_ancestor(exp.Select, *_ROW_CHANGES, *_TABLE_CHANGES)
            source = table.find_ancestor(exp.From, exp.Join, exp.Reference, *_ROW_CHANGES)
            target = source in (owner, None) and table.arg_key != "using"
            writes = target and owner is not None and not isinstance(owner, exp.Select)
            if writes and isinstance(owner, exp.Create) and owner.find(exp.TemporaryProperty):
                self._temporary.add(name)
            if not name or owner is None or name in aliases or name in self._temporary:
                continue
            verb = owner.key.upper()
            if not writes or isinstance(owner, exp.Update | exp.Delete):
                rows, exact = self._filter(owner, table)
                columns = _columns(owner, writes)
                yield TableTouch(name, verb, writes, database, rows, exact, columns)
                if isinstance(owner, exp.Update) and writes:  # `set a = b` also reads
                    yield TableTouch(
                        name, verb, False, database, rows, exact, _columns(owner, False)
                    )
            elif isinstance(owner, exp.Insert):
                for rows in self._inserted(owner, name):
                    yield TableTouch(name, verb, True, database, rows)
            elif not (isinstance(owner, exp.Create) and owner.args.get("exists")):
                # `create table if not exists` is how many reads begin, and mostly does nothing.
                yield TableTouch(name, verb, True, database, {}, not isinstance(owner, exp.Merge))

    def _filter(self, owner: exp.Expr, table: exp.Table) -> tuple[dict[str, str | None], bool]:
        """The equalities of the `where` on this table, and whether they alone choose its rows."""
        rows: dict[str, str | None] = {}
        where = owner.args.get("where")
        exact = len(list(owner.find_all(exp.Table))) == 1
        condition = where and where.this.unnest()
        tests = condition.flatten() if isinstance(condition, exp.And) else filter(None, [condition])
        for test in tests:
            sides = [test.this, test.expression] if isinstance(test, exp.EQ) else []
            columns = [one for one in sides if isinstance(one, exp.Column)]
            if len(columns) == 1 and columns[0].table in ("", table.alias_or_name):
                name, value = columns[0].name.lower(), sides[sides[0] is columns[0]]
                rows[name] = self._value(value, table.name.lower(), name)
            else:
                exact = False
        return rows, exact

    def _inserted(self, insert: exp.Insert, table: str) -> list[dict[str, str | None]]:
        if not isinstance(insert.expression, exp.Values):
            return [{}]
        names = [one.name.lower() for one in insert.this.expressions]
        return [
            {n: self._value(v, table, n) for n, v in zip(names, row.expressions, strict=False)}
            for row in insert.expression.expressions
        ]

    def _value(self, value: exp.Expr, table: str, column: str) -> str | None:
        value = value.this if isinstance(value, exp.Cast) else value
        if isinstance(value, exp.Literal):
            return fold(value.name)
        if not isinstance(value, exp.Placeholder | exp.Parameter):
            return None
        names = (f"{table.removesuffix('s')}_{column}", column)
        return next((fold(self._values[name]) for name in names if name in self._values), None)


def _is_opaque(tree: exp.Expr | None) -> bool:
    return isinstance(tree, exp.Command | exp.Pragma) and not _NO_DATA.match(tree.sql())


def _columns(owner: exp.Expr, writes: bool) -> frozenset[str] | None:
    if not writes:
        if any(not isinstance(star.parent, exp.Count) for star in owner.find_all(exp.Star)):
            return None
        return frozenset(one.name.lower() for one in owner.find_all(exp.Column))
    if isinstance(owner, exp.Update):
        assigned = (one for pair in owner.expressions for one in pair.this.find_all(exp.Column))
        return frozenset(one.name.lower() for one in assigned)
    return None


@contextmanager
def _quietly() -> Iterator[None]:
    """sqlglot logs the whole of a statement that it does not know, values included."""
    log = logging.getLogger("sqlglot")
    was, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was
