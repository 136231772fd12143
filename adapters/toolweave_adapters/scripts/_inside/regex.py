r"""The module that a script knows as `re`: Monty's, corrected where it differs from CPython's.

Monty matches with a Rust engine, and on its own:

* In a replacement, it reads `\1_` as a group named "1_", and leaves `\n` as two characters.
* Its `$` does not match before the newline that ends a text.
* It never starts a match where another ended if either of them is empty.
* It ignores `ASCII`, and lacks `VERBOSE`, `subn` and functions as replacements.
"""

import re
from typing import Any

import _tw_helpers as helpers  # type: ignore[import-not-found]

NOFLAG = 0
I = IGNORECASE = 2  # noqa: E741
M = MULTILINE = 8
S = DOTALL = 16
U = UNICODE = 32
X = VERBOSE = 64
A = ASCII = 256
error = PatternError = re.error
Match = re.Match
escape = re.escape

_MOST_CACHED = 100
# Enough text before a position for a lookbehind, and after it to tell if a match may start there.
_BEFORE, _AFTER = 32, 4096
_TOKEN = (
    r"(?s)\\[1-9][0-9]?|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]"
    r"|\(\?(?:<?[=!]|P<[^>]*>|(?:P=|#|\()[^)]*\)|[a-z-]*[:)]|>)|."
)
_TEMPLATE_TOKEN = r"(?s)\\g<[^>]*>|\\[0-3][0-7][0-7]|\\0[0-7]?|\\[0-9][0-9]?|\\.?|[^\\]+"
_INLINE_FLAGS = {"i": I, "m": M, "s": S, "u": U, "x": X, "a": A}
_ESCAPES = {"a": "\a", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v", "\\": "\\"}
_ASCII_RANGES = {
    r"\d": "0-9",
    r"\w": "0-9A-Z_a-z",
    r"\s": r"\x09-\x0d\x20",
    r"\D": r"\x00-\x2f\x3a-\U0010ffff",
    r"\W": r"\x00-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\U0010ffff",
    r"\S": r"\x00-\x08\x0e-\x1f\x21-\U0010ffff",
}
_ASCII_BOUNDARY = "(?<=[0-9A-Z_a-z])(?![0-9A-Z_a-z])|(?<![0-9A-Z_a-z])(?=[0-9A-Z_a-z])"
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_cache: dict[Any, Any] = {}


class _MissedMatch:
    """A match that Monty passed over, found in the part of `string` that begins at `offset`."""

    def __init__(self, found: Any, string: str, start: int, offset: int, names: Any) -> None:
        self.string, self._names = string, names
        spans = [found.span(number) for number in range(len(found.groups()) + 1)]
        self._spans = [(a + offset, b + offset) if a >= 0 else (a, b) for a, b in spans]
        self._spans[0] = (start, found.end() + offset)

    def span(self, group: Any = 0) -> Any:
        return self._spans[self._names.get(group, group)]

    def start(self, group: Any = 0) -> Any:
        return self.span(group)[0]

    def end(self, group: Any = 0) -> Any:
        return self.span(group)[1]

    def __getitem__(self, group: Any) -> Any:
        start, end = self.span(group)
        return self.string[start:end] if start >= 0 else None

    def group(self, first: Any = 0, *others: Any) -> Any:
        return tuple([self[one] for one in (first, *others)]) if others else self[first]

    def groups(self) -> Any:
        return tuple([self[number] for number in range(1, len(self._spans))])

    def groupdict(self) -> Any:
        return {name: self[name] for name in self._names}

    def __repr__(self) -> str:
        return f"<re.Match object; span={self.span()}, match={self[0]!r}>"


class Pattern:
    """As `re.Pattern`. Whatever Monty gets right is left to it, since that is much faster."""

    def __init__(self, pattern: str, flags: int) -> None:
        self.pattern = pattern
        tokens = re.findall(_TOKEN, pattern)
        while tokens and tokens[0][:2] + tokens[0][2:].lstrip("imsuxa") == "(?)":
            for letter in tokens.pop(0)[2:-1]:
                flags |= _INLINE_FLAGS[letter]
        tokens = _without_layout(tokens) if flags & X else tokens
        self._tokens = [_for_ascii(token) for token in tokens] if flags & A else tokens
        self.flags = flags if flags & A else flags | U
        opened = [token for token in tokens if token == "(" or token.startswith("(?P<")]
        self.groups = len(opened)
        self.groupindex = {one[4:-1]: number for number, one in enumerate(opened, 1) if one != "("}
        self._has_dollar = "$" in tokens and not flags & M
        self._compiled: dict[Any, Any] = {}
        self._plain = self._variant(False, "", "")
        relaxed = [_without_condition(token) for token in tokens]
        unconditional = self._plain if relaxed == tokens else re.compile("".join(relaxed))
        self._may_be_empty = unconditional.search("") is not None

    def __repr__(self) -> str:
        names = {I: "IGNORECASE", M: "MULTILINE", S: "DOTALL", X: "VERBOSE", A: "ASCII"}
        flags = "|".join([f"re.{name}" for flag, name in names.items() if self.flags & flag])
        return f"re.compile({self.pattern!r}{flags and ', '}{flags})"

    def search(self, string: str) -> Any:
        return self._native(string).search(string)

    def match(self, string: str) -> Any:
        return self._native(string).match(string)

    def fullmatch(self, string: str) -> Any:
        return self._native(string).fullmatch(string)

    def finditer(self, string: str) -> Any:
        return iter(self._matches(string))

    def findall(self, string: str) -> Any:
        if not self._may_be_empty:
            return self._native(string).findall(string)
        if self.groups < 2:
            return [found.group(self.groups) or "" for found in self._matches(string)]
        return [tuple([one or "" for one in found.groups()]) for found in self._matches(string)]

    def split(self, string: str, maxsplit: int = 0) -> Any:
        if not self._may_be_empty:
            return self._native(string).split(string, maxsplit)
        parts, end = [], 0
        for found in self._matches(string, maxsplit):
            parts += [string[end : found.start()], *found.groups()]
            end = found.end()
        return [*parts, string[end:]]

    def sub(self, repl: Any, string: str, count: int = 0) -> Any:
        if self._may_be_empty or not isinstance(repl, str):
            return self.subn(repl, string, count)[0]
        if "\\" in repl:
            repl = "".join(
                [
                    part.replace("\\", "\\\\") if isinstance(part, str) else f"\\g<{part}>"
                    for part in self._template(repl)
                ]
            )
        return self._native(string).sub(repl, string, count)

    def subn(self, repl: Any, string: str, count: int = 0) -> Any:
        template = self._template(repl) if isinstance(repl, str) else None
        matches, parts, end = self._matches(string, count), [], 0
        for found in matches:
            parts.append(string[end : found.start()])
            if template is None:
                text = repl(found)
                parts.append("" if text is None else text)
            else:
                parts += [one if type(one) is str else found.group(one) or "" for one in template]
            end = found.end()
        return "".join([*parts, string[end:]]), len(matches)

    def _native(self, string: Any, before: str = "", after: str = "") -> Any:
        """Monty's own pattern for this text. One with a lookahead is slower, so few get one."""
        widened = self._has_dollar and type(string) is str and string.endswith("\n")
        return self._variant(widened, before, after) if widened or before else self._plain

    def _variant(self, widened: bool, before: str, after: str) -> Any:
        key = (widened, before, after)
        if key not in self._compiled:
            dollar = r"(?:$|(?=\n\Z))" if "m:" in self.pattern else r"(?=\n?\Z)"  # as in (?m:a$)
            text = "".join([dollar if widened and one == "$" else one for one in self._tokens])
            text = f"{before}(?:{text}){after}" if before or after else text
            self._compiled[key] = re.compile(text, self.flags & (I | M | S))
        return self._compiled[key]

    def _template(self, repl: str) -> Any:
        """A replacement as its texts and the numbers of its groups."""
        parts: list[Any] = []
        for token in re.findall(_TEMPLATE_TOKEN, repl):
            code = token[1:]
            if token[0] != "\\":
                parts.append(token)
            elif code.isdigit() and (code[0] == "0" or len(code) == 3):
                parts.append(chr(int(code, 8)))
            elif code.isdigit() or code.startswith("g<"):
                name = code if code.isdigit() else code[2:-1]
                if not (name.isdigit() or name in self.groupindex):
                    raise IndexError(f"unknown group name '{name}'")
                if name.isdigit() and int(name) > self.groups:
                    raise error(f"invalid group reference {name}")
                parts.append(self.groupindex.get(name) or int(name))
            elif code not in _ESCAPES and (not code or (code.isascii() and code.isalpha())):
                raise error(f"bad escape {token}")
            else:
                parts.append(_ESCAPES.get(code, token))
        return parts

    def _matches(self, string: str, most: int = 0) -> Any:
        matches = list(self._native(string).finditer(string))
        if self._may_be_empty:
            matches = self._completed(matches, string)
        return matches[: max(most, 0) if most else None]

    def _completed(self, given: Any, string: str) -> Any:
        """CPython's matches. Monty's are right where they start, so only the gaps are tried."""
        spans = [found.span() for found in given]
        matches, size = [], len(string)
        at, after_empty, index = 0, False, 0
        untried_until = 0  # Monty has not looked inside a match of its own
        while at <= size:
            while index < len(spans) and spans[index] < (at, at + after_empty):
                untried_until = spans[index][1]
                index += 1
            following = spans[index][0] if index < len(spans) else size + 1
            found = given[index] if following == at else self._match_at(string, at, after_empty)
            if found is None:
                at, after_empty = at + 1 if at < untried_until else following, False
            else:
                matches.append(found)
                at, after_empty = found.end(), found.end() == at
        return matches

    def _match_at(self, string: str, at: int, must_advance: bool) -> Any:
        """Monty cannot match from a position, so it is given a piece with some text to skip."""
        skipped = min(at, _BEFORE if "(?<" in self.pattern else 1)
        before = f"(?s:.{{{skipped}}})"
        after = f"(?<=(?s:.{{{skipped + 1}}}))" if must_advance else ""
        native, offset = self._native(string, before, after), at - skipped
        found = native.match(string[offset : at + _AFTER])
        if found and found.end() > skipped:
            found = native.match(string[offset:])
        return found and _MissedMatch(found, string, at, offset, self.groupindex)


def _without_layout(tokens: Any) -> Any:
    kept, in_comment = [], False
    for token in tokens:
        in_comment = token == "#" or (in_comment and "\n" not in token)
        if not in_comment and not token.isspace():
            kept.append(token)
    return kept


def _for_ascii(token: str) -> str:
    if token[0] == "[":
        return "".join([_ASCII_RANGES.get(one, one) for one in re.findall(r"(?s)\\.|.", token)])
    if token in _ASCII_RANGES:
        return f"[{_ASCII_RANGES[token]}]"
    return {r"\b": f"(?:{_ASCII_BOUNDARY})", r"\B": f"(?!{_ASCII_BOUNDARY})"}.get(token, token)


def _without_condition(token: str) -> str:
    """Such that a pattern matches the empty text if it can match nothing anywhere."""
    if token in _LOOKAROUNDS:
        return "(?:|"
    return "x?" if token in (r"\b", r"\B") else token


def compile(pattern: Any, flags: int = 0) -> Any:
    if type(pattern) is str and (known := _cache.get((pattern, flags))):
        return known
    if isinstance(pattern, Pattern):
        if flags:
            raise ValueError("cannot process flags argument with a compiled pattern")
        return pattern
    if not isinstance(pattern, str):
        raise TypeError("first argument must be string or compiled pattern")
    if len(_cache) >= _MOST_CACHED:
        _cache.clear()
    _cache[pattern, flags] = Pattern(pattern, flags)
    return _cache[pattern, flags]


def search(pattern: Any, string: str, flags: int = 0) -> Any:
    return compile(pattern, flags).search(string)


def match(pattern: Any, string: str, flags: int = 0) -> Any:
    return compile(pattern, flags).match(string)


def fullmatch(pattern: Any, string: str, flags: int = 0) -> Any:
    return compile(pattern, flags).fullmatch(string)


def finditer(pattern: Any, string: str, flags: int = 0) -> Any:
    return compile(pattern, flags).finditer(string)


def findall(pattern: Any, string: str, flags: int = 0) -> Any:
    return compile(pattern, flags).findall(string)


def split(pattern: Any, string: str, maxsplit: int = 0, flags: int = 0) -> Any:
    return compile(pattern, flags).split(string, maxsplit)


def sub(pattern: Any, repl: Any, string: str, count: int = 0, flags: int = 0) -> Any:
    return compile(pattern, flags).sub(repl, string, count)


def subn(pattern: Any, repl: Any, string: str, count: int = 0, flags: int = 0) -> Any:
    return compile(pattern, flags).subn(repl, string, count)


helpers.PURE.extend([compile, search, match, fullmatch, finditer, findall, split, sub, subn])
