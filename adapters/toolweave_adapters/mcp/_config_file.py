"""A host's configuration file as people save it: comments, variables and `.env` files."""

import io
import json
import os
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jsonc  # type: ignore[import-untyped]
from dotenv.parser import parse_stream

_EDITOR_FOLDERS = (".vscode", ".cursor", ".gemini", ".github", ".claude", ".roo")
_VARIABLE = re.compile(
    r"""\$\{ (?P<name>/|[A-Za-z_]\w*) (?: :-(?P<default>[^}]*) )? \}
      | \$\{ (?P<source>[A-Za-z_]\w*) : (?P<key>[A-Za-z_][^}]*?) (?: :-(?P<fallback>[^}]*) )? \}
      | (?<!\$) \$ (?P<bare>[A-Za-z_]\w*)""",
    re.VERBOSE | re.ASCII,
)


def read_config(path: Path) -> Any:
    """The JSON in a file, which may have comments and trailing commas."""
    text = _read_text(path)
    if not text.strip():
        raise ValueError("is empty; expected JSON")
    try:
        return jsonc.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        # Comments are cut out with their line ends, and then a line number would mislead.
        same_lines = error.doc.rstrip().count("\n") == text.rstrip().count("\n")
        keys = re.findall(r'("[\w.$*-]{1,64}")\s*:', error.doc[: error.pos])
        where = f" on line {error.lineno}" if same_lines else ""
        where += f" after the key {keys[-1]}" if keys else ""
        raise ValueError(f"not valid JSON{where}: {error.msg.removesuffix(' at')}") from None
    except RecursionError:
        raise ValueError("JSON nested too deeply") from None


def read_env_file(path: Path) -> dict[str, str]:
    """The variables that a `.env` file sets."""
    variables = {}
    for line in parse_stream(io.StringIO(_read_text(path))):
        if line.error or (line.key is not None and line.value is None):
            # An entry starts with the blank lines before it.
            blank = line.original.string.removesuffix(line.original.string.lstrip()).count("\n")
            raise ValueError(f"line {line.original.line + blank} is not NAME=VALUE")
        if line.key is not None and line.value is not None:
            variables[line.key] = line.value
    return variables


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError("not UTF-8 text; save it as UTF-8") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice in one object")
    return found


@dataclass(frozen=True, slots=True)
class Workspace:
    """The project that a configuration belongs to.

    Attributes:
        folder: What `${workspaceFolder}` stands for.
        is_editors: The file is in an editor's own folder, so its servers start in `folder`.
    """

    folder: Path
    is_editors: bool = False

    @classmethod
    def of(cls, file: Path) -> "Workspace":
        parent = Path(os.path.abspath(file)).parent
        if parent.name not in _EDITOR_FOLDERS:
            return cls(parent)
        # A user's own settings apply to whichever project is open.
        return cls(Path.cwd()) if parent.parent == Path.home() else cls(parent.parent, True)

    def expand(self, text: str, *, shell_names: Collection[str] | None = None) -> str:
        """`text` with its variables filled in.

        Args:
            shell_names: Given if the text may be a shell's. `$NAME` without braces is then left
                for that shell if it is one of these, or is not set here.
        """

        def look_up(found: re.Match[str]) -> str:
            if name := found["bare"]:
                if name in os.environ and name not in (shell_names or ()):
                    return os.environ[name]
                # As in the password "pa$word", or the query "?$top=5".
                alone = name.isupper() and not text[: found.start()][-1:].strip()
                return _from_environment(name, None) if alone and shell_names is None else found[0]
            if found["source"] == "env":
                return _from_environment(found["key"], found["fallback"])
            if found["source"]:
                raise ValueError(
                    f"only an editor can fill in {found[0]}; "
                    "use an environment variable, as in ${NAME}"
                )
            return self._predefined(found["name"]) or _from_environment(
                found["name"], found["default"]
            )

        return _VARIABLE.sub(look_up, text)

    def _predefined(self, name: str) -> str | None:
        match name:
            case "workspaceFolder" | "workspaceRoot":
                return str(self.folder)
            case "workspaceFolderBasename":
                return self.folder.name
            case "userHome":
                return str(Path.home())
            case "pathSeparator" | "/":
                return os.sep
        return None


def _from_environment(name: str, default: str | None) -> str:
    value = os.environ.get(name)
    if default is not None:
        return value or default
    if value is None:
        raise ValueError(f"the environment variable {name} is not set")
    return value
