"""Keeps data from becoming code: which values a reference may put into which parameters.

A model that writes `"ls {{call:1.name}}"` has not seen the name, so nobody has checked it. All
that tells a command from a comment is the parameter's name, which is read word by word.
"""

import re
from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache

from .syntax import Reference


class Kind(Enum):
    """What a tool is likely to do with a parameter's text."""

    DATA = auto()
    CODE = auto()
    ADDRESS = auto()
    QUERY = auto()
    PATH = auto()


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_KINDS = {
    Kind.CODE: _words(
        "command commandline cmd cmdline script code sql statement stmt bash sh shell powershell "
        "arg argv argument html js javascript python cypher graphql sparql xpath eval exec"
    ),
    Kind.ADDRESS: _words("url uri endpoint href"),
    Kind.QUERY: _words("query querie q filter where jql expression expr"),
    Kind.PATH: _words("path filepath file filename dir directory directorie folder cwd"),
}
_ABOUT = _words("id name title type kind date count number version language description")
"""A name that ends in one of these, as `script_id` does, says something about code."""
_LABELS = _words(
    "zip postal post country area currency language locale promo coupon discount product error "
    "status airport state region color colour bank sort tax dress verification tracking"
)
"""What `code` follows in the name of a label, as in `postal_code`."""

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PLURAL = re.compile(r"(?<=\w[^su])s$")
_PLAIN = re.compile(r"\w+(?:[.-]\w+)*|-[0-9]+(?:\.[0-9]+)?")
_QUOTE = re.compile(r"""['"`\\]""")
_APOSTROPHE = re.compile(r"(?<=[^\W_])'(?=[^\W_])")
_CLOSED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*"|`[^`]*`|(['"`].*)""", re.DOTALL)
_OPEN = re.compile(r"""['"`\\]|<<|\$\Z|(?<!\S)#[^\n]*\Z""")
"""An open quote, an escape, a here-document or a comment, in text whose closed quotes are gone."""
_SQL = re.compile(
    r"\s*(?:select\s.*\bfrom|insert\s+into|update\s+\S+\s+set|delete\s+from|with\s+\w+\s+as)\b",
    re.IGNORECASE | re.DOTALL,
)
_UPWARD = re.compile(r"(?<![^/\\])\.\.(?![^/\\])")
_WRITE_IT_OUT = "Read the value first, then write the text yourself in a later turn."


@lru_cache(maxsize=1024)
def kind_of(name: str) -> Kind:
    """The kind of the parameter, or of the key inside one, that has this name."""
    words = [_PLURAL.sub("", word.lower()) for word in _WORD.findall(name[:200])]
    if words[-1:] == ["code"] and not _LABELS.isdisjoint(words[-2:-1]):
        return Kind.DATA
    if words and (words[-1] in _ABOUT or words[-1] in _KINDS[Kind.PATH]):
        return Kind.DATA if _KINDS[Kind.PATH].isdisjoint(words) else Kind.PATH
    return next((kind for kind in _KINDS if not _KINDS[kind].isdisjoint(words)), Kind.DATA)


def check_quoted(name: str, pieces: Sequence[tuple[str, Reference | None, bool]]) -> None:
    """Refuse a value that brings quotes of its own if it stands where they mean nothing.

    In `echo "{{call:1}}"`, a shell takes those of `shlex.quote` for text and runs what they hold.
    """
    written = ""
    for text, reference, _ in pieces:
        if reference is None:
            written += text
            continue
        if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
            if _OPEN.search(_CLOSED.sub(lambda found: found[1] or "_", written)):
                problem = f"its value is quoted for '{name}', so it cannot stand inside quotes"
                reference.fail(problem, "Write the reference with no quotes around it.")
            written = ""
        written += "_"


def check(name: str, kind: Kind, pieces: Sequence[tuple[str, Reference | None, bool]]) -> None:
    """Refuse the call if its references make this text mean what the model did not write.

    Args:
        name: The parameter or key that holds the text.
        kind: What the text is for.
        pieces: Each part of the text, the reference that it came from, and whether it is untrusted.
    """
    whole = len(pieces) == 1
    written = "".join("_" if reference else text for text, reference, _ in pieces)
    has_quotes = bool(_QUOTE.search(_APOSTROPHE.sub("", written)))
    is_sql = kind is Kind.QUERY and bool(_SQL.match(written[:1000]))
    quoted = False
    for text, reference, untrusted in pieces:
        if reference is None:
            quoted ^= text.count("'") % 2 == 1
        # A whole address is a value like any other; a whole command is still a command.
        elif kind is Kind.CODE or (kind is Kind.ADDRESS and not whole):
            if not _PLAIN.fullmatch(text):
                problem = f"only a plain word or number can be put into '{name}'"
                reference.fail(problem, _WRITE_IT_OUT)
        elif kind is Kind.QUERY and untrusted and not whole:
            # "Ann's" ends nothing where nothing is quoted. Outside quotes, SQL needs none.
            ends_quote = _QUOTE.search(text if has_quotes or quoted else _APOSTROPHE.sub("", text))
            if ends_quote or (is_sql and not quoted and not _PLAIN.fullmatch(text)):
                problem = f"this untrusted text could change the meaning of '{name}'"
                reference.fail(problem, _WRITE_IT_OUT)
        elif kind is Kind.PATH and untrusted:
            # Two pieces may make one `..` between them, so the whole path is looked at, once.
            joined = "".join(piece for piece, _, _ in pieces)
            if len(_UPWARD.findall(joined)) > len(_UPWARD.findall(written)):
                reference.fail(f"untrusted text cannot put '..' into '{name}'", _WRITE_IT_OUT)
            return
