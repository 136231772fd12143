"""What a piece of a script might do if it ran, read from its text and erring on the side of more.

The scout needs this for code that it cannot run, such as the body of an `if` whose condition is
not known yet: which variables to forget, which writes to allow for, and whether it may go on.
"""

import ast
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from ._desugar import FLAG
from ._functions import BUILTINS, PREDEFINED, Function
from ._nodes import HELPERS
from ._syntax import names_bound_by, walk

CHANGING_METHODS = frozenset(
    "append appendleft extend extendleft insert add update setdefault subtract pop popleft popitem "  # noqa: SIM905
    "remove discard clear sort reverse rotate move_to_end difference_update intersection_update "
    "symmetric_difference_update shuffle insort insort_left insort_right".split()
)
# They run other code, change their arguments, or mark a time before which nothing may be read.
_OPAQUE = frozenset({"eval", "exec", "setattr", "sleep", "shuffle", "insort"})
_SCOPES = (ast.Lambda, ast.ListComp, ast.DictComp, ast.SetComp, ast.GeneratorExp)
_NEW_CONTAINERS = (ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp)


@dataclass(slots=True)
class Effects:
    """Attributes:
    read: The variables that it reads.
    assigned: The variables that it may bind to another value.
    updated: The variables that it may apply `+=` or the like to.
    changed: The variables whose values it may change in place.
    changes_anything: It may change, in place, any part of what it reads.
    writes: The tools that it may call with any arguments, other than those that only read.
    write_calls: Its other calls of such tools, whose arguments are in its own scope.
    calls_tools: It may call any tool at all.
    calls_unknown: It may call a function whose text is not at hand.
    jumps: Which of "continue", "break" and "return" may leave it.
    opaque: It may raise on purpose, or do what cannot be told from its text.
    """

    read: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)
    updated: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)
    changes_anything: bool = False
    writes: set[str] = field(default_factory=set)
    write_calls: set[ast.Call] = field(default_factory=set)
    calls_tools: bool = False
    calls_unknown: bool = False
    jumps: set[str] = field(default_factory=set)
    opaque: bool = False
    # Of `assigned`, those that may be given an object that exists already.
    aliases: set[str] = field(default_factory=set)

    def add(self, other: "Effects") -> None:
        self.read |= other.read
        self.assigned |= other.assigned
        self.updated |= other.updated
        self.changed |= other.changed
        self.aliases |= other.aliases
        self.writes |= other.writes
        self.write_calls |= other.write_calls
        self.jumps |= other.jumps
        self.changes_anything |= other.changes_anything
        self.calls_tools |= other.calls_tools
        self.calls_unknown |= other.calls_unknown
        self.opaque |= other.opaque

    @property
    def all_writes(self) -> set[str]:
        return self.writes | {ast.unparse(call.func) for call in self.write_calls}

    @property
    def changes_others(self) -> bool:
        """Whether it may change an object that none of `changed` names before it runs."""
        return self.changes_anything or bool((self.changed | self.updated) & self.aliases)


class Analysis:
    """Knows what each name of a script stands for, and gives the effects of its parts.

    Args:
        statements: The script, after the definitions that it uses from earlier scripts.
        earlier: The other names that earlier scripts bound.
        methods: The attributes and classes behind which there may be code of the script's own.

    Attributes:
        tools: The tools whose names the script never binds to anything else.
        writes: The names of those that do not always only read.
    """

    def __init__(
        self,
        statements: Iterable[ast.stmt],
        functions: Mapping[str, Function],
        earlier: Collection[str],
        methods: Collection[str],
    ) -> None:
        nodes = walk(*statements)
        bindings = Counter(name for node in nodes for name in names_bound_by(node))
        imports = Counter(names_bound_by(n)[0] for n in nodes if isinstance(n, ast.alias))
        self.methods = methods
        self.tools = {n: f for n, f in functions.items() if n not in bindings and n not in earlier}
        self.writes = {name for name, one in self.tools.items() if not one.always_reads}
        self._helpers = {
            node.name: node
            for node in nodes
            if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))
            if bindings[node.name] == 1 and not node.decorator_list
        }
        classes = {n.name for n in nodes if isinstance(n, ast.ClassDef) and n.name not in methods}
        self._variables = {*earlier, *(bindings - imports)} - self._helpers.keys() - classes
        self._harmless = {*BUILTINS, *PREDEFINED, HELPERS, *imports, *classes} - self._variables
        self._found: dict[ast.AST, Effects] = {}
        self._of_helper: dict[str, Effects] = {}

    def of(self, *nodes: ast.AST) -> Effects:
        total = Effects()
        for node in nodes:
            if (found := self._found.get(node)) is None:
                found = self._found[node] = self._find(node)
            total.add(found)
        return total

    def may_write_inside(self, calls: Iterable[ast.Call]) -> bool:
        """Whether any of these calls is of a function of the script's own that may write."""
        functions = (call.func for call in calls if ast.unparse(call.func) not in self.tools)
        effects = self.of(*(ast.Call(function, [], []) for function in functions))
        return bool(effects.all_writes) or effects.calls_unknown

    def _find(self, node: ast.AST) -> Effects:
        match node:
            case ast.Name(name, ast.Store()):
                return Effects(assigned={name}, aliases={name})
            case ast.Name(name):
                return self._mention(name)
            case ast.Assign([ast.Name(name)], value) if isinstance(value, _NEW_CONTAINERS):
                effects = self.of(value)
                effects.assigned.add(name)
                return effects
            case ast.AugAssign(ast.Name(name), _, value):
                effects = self.of(value)
                effects.updated.add(name)
                return effects
            case ast.For() | ast.While():
                effects = self.of(*(n for n in ast.iter_child_nodes(node) if n not in node.orelse))
                effects.jumps -= {"break", "continue"}
                effects.add(self.of(*node.orelse))
                return effects
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                return Effects(assigned={node.name})
            case ast.Call(ast.Name(name), args, keywords) if name in self.writes:
                effects = self.of(*args, *keywords)
                effects.add(Effects(write_calls={node}, calls_tools=True))
                return effects
        effects = self.of(*ast.iter_child_nodes(node))
        if isinstance(node, _SCOPES):
            effects.writes, effects.write_calls = effects.all_writes, set()
        match node:
            case ast.Continue() | ast.Break() | ast.Return():
                effects.jumps.add(type(node).__name__.lower())
            case ast.Raise() | ast.Assert() | ast.With() | ast.Global() | ast.Nonlocal():
                effects.opaque = True
            case ast.Subscript(target, _, ast.Store()) | ast.Attribute(target, _, ast.Store()):
                self._change(effects, target)
            case ast.AugAssign():  # `rows[0] += [x]` changes the row too
                effects.changes_anything |= not isinstance(node.value, ast.Constant)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                own = self.of(*(generator.target for generator in node.generators)).assigned
                # `desugar` keeps a flag in a list of the comprehension's own.
                changed = {name for name in effects.changed & own if not name.startswith(FLAG)}
                effects.changes_anything |= bool(changed)
                for names in (effects.assigned, effects.aliases, effects.changed):
                    names.difference_update(own)
            case ast.Call(function):
                self._call(effects, function)
            case ast.ExceptHandler() | ast.MatchAs() | ast.MatchStar() | ast.MatchMapping():
                effects.assigned.update(names_bound_by(node))
                effects.aliases.update(names_bound_by(node))
        return effects

    def _mention(self, name: str) -> Effects:
        """A function that is mentioned may be called, by whatever it is handed to."""
        if name in self.tools:
            return Effects(writes={name} & self.writes, calls_tools=True)
        if name in self._helpers:
            return self._helper(name)
        return Effects(read={name} & self._variables)

    def _helper(self, name: str) -> Effects:
        if name not in self._of_helper:
            self._of_helper[name] = Effects(opaque=True)  # as seen from its own recursion
            node = self._helpers[name]
            inner = self.of(*node.body)
            parameters = {one.arg for one in ast.walk(node.args) if isinstance(one, ast.arg)}
            made_here = inner.assigned - inner.aliases - parameters
            # A variable that the helper reads may go by a name that its caller has shadowed.
            changes_outside = inner.changes_others or bool(inner.changed - made_here)
            self._of_helper[name] = Effects(
                read=inner.read - inner.assigned - parameters,
                writes=inner.all_writes,
                calls_tools=inner.calls_tools,
                calls_unknown=inner.calls_unknown,
                changes_anything=bool(inner.updated & parameters),
                opaque=inner.opaque or changes_outside,
            )
        return self._of_helper[name]

    def _call(self, effects: Effects, function: ast.expr) -> None:
        match function:
            case ast.Attribute(target, name):
                unknown = name in self.methods
                if name in CHANGING_METHODS:
                    self._change(effects, target)
            case ast.Name(name):
                unknown = not any(
                    name in one for one in (self.tools, self._helpers, self._harmless)
                )
            case _:
                name, unknown = "", not isinstance(function, ast.Lambda)
        effects.calls_unknown |= unknown
        effects.opaque |= unknown or name in _OPAQUE

    def _change(self, effects: Effects, target: ast.expr) -> None:
        if isinstance(target, ast.Name):
            effects.changed.add(target.id)
        else:
            effects.changes_anything = True
