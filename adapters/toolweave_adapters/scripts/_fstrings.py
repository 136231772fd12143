"""Parse, on Python 3.11, the f-strings that 3.12 allows, such as `f"{row["id"]}"`.

Monty takes them and models write them, but a script must also pass this process's own parser. Each
field's expression is lifted out of the text and parsed alone, and the f-string becomes a call of
`str.format`, which 3.11 can also write back.
"""

import ast
import re

_TOKEN = re.compile(r"""#.*|(?:\b([A-Za-z]{1,2}))?('''|\"\"\"|'|")|!=|[][(){}!:]""")
_PLACEHOLDER = "_tw_field"


def parse(code: str) -> ast.Module:
    """Raises `SyntaxError`."""
    scanner = _Scanner(code)
    tree: ast.Module = _Restore(scanner.fields).visit(ast.parse(scanner.code(in_field=False)))
    return tree


class _Scanner:
    """Copies source, with a placeholder for the expression of each field."""

    def __init__(self, source: str) -> None:
        self._source, self._at = source, 0
        self.fields: list[str] = []

    def _take(self, end: int) -> str:
        start, self._at = self._at, min(end, len(self._source))
        return self._source[start:end]

    def code(self, in_field: bool) -> str:
        """Up to the end, or to the end of a field's expression."""
        parts: list[str] = []
        depth = 0
        while token := _TOKEN.search(self._source, self._at):
            if in_field and not depth and token[0] in ("}", "!", ":"):
                return "".join([*parts, self._take(token.start())])
            parts.append(self._take(token.end()))
            if token[2]:
                parts.append(self._text(token[2], "f" in (token[1] or "").lower()))
            depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        return "".join([*parts, self._take(len(self._source))])

    def _text(self, end: str, has_fields: bool) -> str:
        """The rest of a string, or of a field's format if `end` is "}"."""
        special = r"\\N\{.*?\}|\\[^{]|\{\{|\{" if has_fields else r"\\[\s\S]"
        pattern, parts = re.compile(f"{re.escape(end)}|{special}"), []
        while found := pattern.search(self._source, self._at):
            parts.append(self._take(found.end()))
            if found[0] == end:
                break
            if found[0] == "{":
                parts.append(self._field())
        return "".join(parts)

    def _field(self) -> str:
        start, expression = self._at, self.code(in_field=True)
        if expression.rstrip().endswith("="):  # it prints its own text, so that must stay
            return self._source[start : self._at] + self._text("}", True)
        self.fields.append(expression)
        return f"{_PLACEHOLDER}{len(self.fields) - 1}{self._text('}', True)}"


class _Restore(ast.NodeTransformer):
    def __init__(self, fields: list[str]) -> None:
        self._fields = fields

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        values: list[ast.expr] = []
        template = ast.Constant(self._template(node, values))
        call = ast.Call(ast.Attribute(template, "format", ast.Load()), values, [])
        for inner in ast.walk(call):
            ast.copy_location(inner, node)
        return call

    def _template(self, node: ast.expr, values: list[ast.expr]) -> str:
        match node:
            case ast.JoinedStr(parts):
                return "".join(self._template(part, values) for part in parts)
            case ast.FormattedValue(value, conversion, spec):
                if isinstance(value, ast.Name) and value.id.startswith(_PLACEHOLDER):
                    text = self._fields[int(value.id.removeprefix(_PLACEHOLDER))]
                    value = self.visit(ast.parse(f"({text}\n)", mode="eval").body)
                values.append(value)
                converted = f"!{chr(conversion)}" if conversion > 0 else ""
                return f"{{{converted}:{self._template(spec, values) if spec else ''}}}"
        return str(ast.literal_eval(node)).replace("{", "{{").replace("}", "}}")
