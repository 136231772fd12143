"""Reviews tool definitions for what makes a model misuse them, and for wrong declarations.

Every rule reads only what a model would read, and the declarations. A rule should stay quiet when
in doubt: a finding fails a build.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from string import Formatter
from typing import Any

from toolweave import Tool
from toolweave.lowlevel import applicable
from toolweave_adapters.sandbox import Sandbox

RULES = (
    "vague-name",
    "missing-description",
    "thin-description",
    "undescribed-parameter",
    "wants-enum",
    "undeclared-effects",
    "write-declared-as-read",
    "missing-braces",
    "similar-keys",
    "do-anything",
    "too-many-tools",
)


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_VAGUE = _set(
    "action api bar call create data delete do exec execute fetch fn foo func function get go "
    "handle handler helper info input it main make manage misc my object op operation perform "
    "process request result run set something stuff task test thing things tool update util utils "
    "value work"
)
_FILLER = _set("a an and by for from function given is it of on or that the this to tool with")
_CHOICES = _set(
    "direction level mode operation operator priority severity status unit units visibility"
)
_WRITING = _set(
    "approve archive cancel commit delete deploy destroy disable drop enable erase grant insert "
    "kill pay publish purge push refund rename restart revoke send submit terminate transfer "
    "truncate update upload upsert write"
)
# Tools that only compute have these too, as in add_numbers and remove_duplicates.
_MAYBE_WRITING = _set(
    "add append assign book charge clear close create edit mark merge modify move patch place post "
    "put remove reset save set"
)
_READING = _set(
    "calculate can check compute count describe draft dry estimate explain fetch find get has is "
    "list load lookup preview query read search should show simulate validate view"
)
# After these, as in refund_policy or create_summary, the name is of something to read.
_INFORMATION = _set(
    "chart details diff eligibility history info log logs numbers options plan policy quote report "
    "status summary"
)
_TEXT_KEYWORDS = ("enum", "const", "pattern", "format")

_VALUE = r"""(?:'[^']{1,30}'|"[^"]{1,30}"|`[^`]{1,30}`)"""
_LISTED = re.compile(
    rf"""\b(?:one\ of|either)(?:\ the\ following)?:?\ (?:{_VALUE}|[\w-]{{1,30}})(?:,|\ or\ |/|\ ?\|)
       | \b(?:allowed|valid|possible|supported)\ (?:values|options)\ ?(?::|are\b)
       | {_VALUE},?\ (?:or|\|)\ {_VALUE}""",
    re.IGNORECASE | re.VERBOSE,
)
_EXAMPLES = re.compile(r"\be\.?g\b|\betc\b|such as|example|for instance|\blike\b", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Finding:
    """One thing to fix.

    Attributes:
        rule: One of `RULES`.
        tool: The tool's name, or None for a finding about the whole set.
        parameter: A dotted path, if it is about one parameter.
        problem: What is wrong.
        fix: What to do about it.
    """

    rule: str
    tool: str | None
    parameter: str | None
    problem: str
    fix: str


@dataclass(frozen=True, slots=True)
class _Parameter:
    path: str
    description: str
    free_text: bool
    has_fields: bool

    @property
    def words(self) -> list[str]:
        return _words(self.path.rpartition(".")[2]) or [""]


def review(tools: Sequence[Tool[..., Any]], *, max_tools: int = 20) -> list[Finding]:
    """The findings about `tools`, none of which is run.

    Args:
        tools: All that are offered together.
        max_tools: More tools than this is a finding.
    """
    findings = [
        Finding(rule, tool.name, parameter, problem, fix)
        for tool in tools
        for check in (_name, _description, _arguments, _effects, _braces, _reach)
        for rule, parameter, problem, fix in check(tool)
    ]
    findings += _similar_keys(tools)
    if len(tools) > max_tools:
        problem = (
            f"There are {len(tools)} tools, and more than {max_tools} are hard to choose from."
        )
        fix = "Merge tools that overlap, or tag them and offer each turn a subset with only=."
        findings.append(Finding("too-many-tools", None, None, problem, fix))
    return findings


_Found = Iterator[tuple[str, str | None, str, str]]


def _name(tool: Tool[..., Any]) -> _Found:
    if len(tool.name) == 1 or all(word in _VAGUE or word.isdigit() for word in _words(tool.name)):
        yield (
            "vague-name",
            None,
            "The name does not say what the tool acts on.",
            "Name the action and its object, as in get_order or refund_payment.",
        )


def _description(tool: Tool[..., Any]) -> _Found:
    fix = "In the docstring or description=, say what it does, when to use it and what it returns."
    text = (tool.description or "").strip()
    named = {word.removesuffix("s") for word in _words(tool.name)}
    added = [w for w in _words(text) if w not in _FILLER and w.removesuffix("s") not in named]
    if not text:
        yield "missing-description", None, "The model has only the name to go by.", fix
    # By letters too, since some scripts put no spaces between words.
    elif len(added) < 2 and sum(not letter.isascii() for letter in text) < 8:
        yield "thin-description", None, "The description adds little to the name.", fix


def _arguments(tool: Tool[..., Any]) -> _Found:
    for parameter in _parameters(tool.schema):
        text = parameter.description
        if not text and not parameter.has_fields:
            yield (
                "undescribed-parameter",
                parameter.path,
                "The model must guess its meaning and form.",
                "Describe it under Args: in the docstring, or with Field(description=...).",
            )
        if not parameter.free_text or _EXAMPLES.search(text):
            continue
        fix = 'Type it Literal["a", "b"] or as an Enum, so that another value is refused.'
        if _LISTED.search(text):
            problem = "Its description lists the choices, but any string is accepted."
            yield "wants-enum", parameter.path, problem, fix
        elif parameter.words[-1] in _CHOICES or parameter.words == ["sort", "order"]:
            problem = "Its name suggests a few choices, but any string is accepted."
            yield "wants-enum", parameter.path, problem, fix


def _effects(tool: Tool[..., Any]) -> _Found:
    if not tool.declared:
        yield (
            "undeclared-effects",
            None,
            "It counts as a write of anything, so other calls cannot run beside it.",
            "Declare reads=, writes= or read_only=True; reads=[] if it touches nothing shared.",
        )
    elif tool.read_only and (verb := _writing_verb(tool)):
        yield (
            "write-declared-as-read",
            None,
            f"Its name says '{verb}', but it is declared a read: its calls run without approval, "
            "overlap, and are retried.",
            "Declare writes=, or rename it if it changes nothing.",
        )


def _writing_verb(tool: Tool[..., Any]) -> str | None:
    """The word by which a tool's name says that it changes something."""
    computes = tool.options.get("reads") in ([], ())
    for clause in re.split(r" (?:and|or|then) ", " ".join(_words(tool.name))):
        words = clause.split()
        if not words or not _READING.isdisjoint(words):
            continue
        verbs = _WRITING if computes or len(words) == 1 else _WRITING | _MAYBE_WRITING
        verb = next((word for word in words if word in verbs), None)
        # "update_status" is a write, although "refund_status" is not.
        if verb and (words[-1] not in _INFORMATION or verb in ("delete", "set", "update", "send")):
            return verb
    return None


def _templates(tool: Tool[..., Any]) -> Iterator[tuple[str, list[str]]]:
    """Each key template of a tool, and its segments with `{}` for every field."""
    for keys in (tool.options.get("reads"), tool.options.get("writes"), tool.options.get("uses")):
        for key in [keys] if isinstance(keys, str) else () if callable(keys) else keys or ():
            pieces = Formatter().parse(key)
            shape = "".join(text + "{}" * (field is not None) for text, field, _, _ in pieces)
            yield key, [segment for segment in re.split("[:/]", shape) if segment]


def _braces(tool: Tool[..., Any]) -> _Found:
    for key, segments in _templates(tool):
        for segment in segments[1:]:
            name = re.sub(r"^(?:[$<{]+|%\()|(?:[>}]+|\)s)$", "", segment)
            named = name.partition(".")[0] in tool.parameters or name.startswith(
                ("caller.", "deps.")
            )
            if not named or re.search(rf"(?<!{{){{{re.escape(name)}[}}:]", key):
                continue
            # A plain word may be a part of the thing, as in set_status with "order:{id}/status".
            plain = name == segment and name.isalpha() and name != "id"
            if plain and ("{" in key or (name in _words(tool.name) and segments[0] != name)):
                continue
            yield (
                "missing-braces",
                name,
                f"The key '{key}' holds the word '{name}' and not its value, so it does not "
                "conflict with other tools' keys for the same thing.",
                f"Write {{{name}}}.",
            )


def _similar_keys(tools: Sequence[Tool[..., Any]]) -> Iterator[Finding]:
    """Keys that differ in one segment only by its spelling, and so never conflict."""
    # By the segments before it, each segment and the tools whose keys have it.
    users: dict[tuple[str, ...], dict[str, dict[str, str]]] = {}
    for tool in tools:
        for key, segments in _templates(tool):
            folded = [segment.casefold() for segment in segments]
            for index, segment in enumerate(folded[:1] if folded[:1] == ["file"] else folded):
                siblings = users.setdefault(tuple(folded[:index]), {})
                siblings.setdefault(segment, {}).setdefault(tool.name, key)
    for siblings in users.values():
        # The rarer spelling is the one to report.
        spellings = sorted(siblings, key=lambda segment: -len(siblings[segment]))
        for index, rare in enumerate(spellings):
            for usual in spellings[:index]:
                # A tool that names both knows that they differ.
                if _alike(usual, rare) and siblings[usual].keys().isdisjoint(siblings[rare]):
                    other, other_key = next(iter(siblings[usual].items()))
                    for name, key in siblings[rare].items():
                        problem = (
                            f"Its key '{key}' never conflicts with '{other_key}' of {other}, so "
                            "their calls may run in any order."
                        )
                        fix = "Spell both keys the same way, if they name the same thing."
                        yield Finding("similar-keys", name, None, problem, fix)
                    break


def _alike(one: str, other: str) -> bool:
    """Whether two segments differ only in a plural, in punctuation or by a slip of the finger."""
    one, other = (re.sub(r"[\W_]", "", segment) for segment in (one, other))
    short, long = sorted((one, other), key=len)
    if not short or re.findall(r"\d+", one) != re.findall(r"\d+", other):
        return False
    if long in (short, f"{short}s", f"{short}es", f"{short.removesuffix('y')}ies"):
        return True
    if len(short) < 5 or len(long) > len(short) + 1 or one[0] != other[0] or one[-1] != other[-1]:
        return False
    return sorted(one) == sorted(other) or SequenceMatcher(None, one, other).ratio() > 0.92


def _reach(tool: Tool[..., Any]) -> _Found:
    about = {*_words(tool.name), *_words(tool.description or "")}
    runs = about & _set("eval evaluate evaluates exec execute executes run runs")
    language = about & _set("bash javascript program python script shell snippet")
    fetches = about & _set("browse curl download downloads fetch fetches http request scrape")
    fetches |= set(_words(tool.name)) & _set("call get load open post read send visit")
    for parameter in _parameters(tool.schema):
        if not parameter.free_text:
            continue
        last, said = parameter.words[-1], set(_words(parameter.description))
        if "sql" in parameter.words or (last in ("query", "statement") and "sql" in about | said):
            problem = "It takes any SQL."
            fix = "Offer one tool for each query, with typed parameters bound to fixed SQL."
        elif last in ("url", "uri") and len(parameter.words) == 1 and fetches:
            problem = "It takes any URL, so it can reach internal hosts or carry data out."
            fix = "Take an id or a path on a fixed host, or list the hosts in Field(pattern=...)."
        elif isinstance(tool.options.get("sandbox"), Sandbox):
            continue
        elif last in ("argv", "cmd", "command", "commands") or (
            last in ("code", "script", "source") and runs and (language or last in about)
        ):
            problem = "It runs any command or code, with all the rights of the application."
            fix = "Offer one narrow tool for each job, or confine it with sandbox=Sandbox(...)."
        else:
            continue
        yield "do-anything", parameter.path, problem, fix


def _words(text: str) -> list[str]:
    return re.findall(r"\d+|[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())


def _parameters(root: Mapping[str, Any]) -> Iterator[_Parameter]:
    """Every parameter and nested field. A shared definition is visited once."""
    visited: set[int] = set()
    queue = [("", root)]  # whose `properties` lists those of its branches too
    for prefix, owner in queue:
        if id(owner) in visited:
            continue
        visited.add(id(owner))
        for name, schema in owner.get("properties", {}).items():
            forms = _forms(schema, root)
            objects = [form for form in forms if form.get("properties")]
            queue += [(f"{prefix}{name}.", form) for form in objects]
            descriptions = (str(form.get("description", "")).strip() for form in forms)
            yield _Parameter(
                prefix + name,
                next(filter(None, descriptions), ""),
                any(map(_is_free_text, forms)),
                bool(objects),
            )


def _forms(schema: Any, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A schema with those that it refers to, chooses among, or is a list of."""
    forms: dict[int, Mapping[str, Any]] = {}
    queue = [schema]
    for part in queue:
        for form in applicable(part, root):
            if id(form) not in forms:
                forms[id(form)] = form
                queue += [*form.get("prefixItems", ()), form.get("items")]
    return list(forms.values())


def _is_free_text(form: Mapping[str, Any]) -> bool:
    kind = form.get("type")
    if "string" not in (kind if isinstance(kind, list) else [kind]):
        return False
    # Any URL is still any URL.
    limits = _TEXT_KEYWORDS[:-1] if form.get("format") in ("uri", "url") else _TEXT_KEYWORDS
    return not any(keyword in form for keyword in limits)
