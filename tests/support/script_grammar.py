"""Random scripts over the tools of `script_world`.

Every variable keeps one type, so a script raises only on purpose or because a call failed.
"""

NUMBERS = ("a", "b", "c")
LISTS = ("xs", "ys", "zs")
START = "a, b, c = 1, 2, 3\nxs = [1, 2]\nys = [3]\nzs = xs\nd = {0: xs, 1: [4]}\nt = {}\n"


class Grammar:
    """Args:
    failures: Use `check`, which may fail.
    pauses: Use `pay`, which needs approval.
    """

    def __init__(self, random, failures, pauses):
        self._random, self._failures, self._pauses = random, failures, pauses
        self._helpers = []
        self._locals = []
        self._count = 0

    def scripts(self):
        """One to three scripts for one session."""
        scripts = [START]
        for _ in range(self._random.randint(0, 3)):
            scripts[-1] += "\n".join(self._helper()) + "\n"
        for _ in range(self._random.randint(2, 6)):
            if self._random.random() < 0.1:
                scripts.append("")
            scripts[-1] += "\n".join(self._statement(2, False, False)) + "\n"
        scripts[-1] += "[a, b, c, xs, ys, zs, d[0], d[1], sorted(t.items())]"
        return scripts

    def _pick(self, *makers):
        chosen = self._random.choice(makers)
        return chosen() if callable(chosen) else chosen

    def _name(self, stem):
        self._count += 1
        return f"{stem}{self._count}"

    def _with(self, names, make):
        self._locals += names
        try:
            return make()
        finally:
            del self._locals[-len(names) :]

    def _number(self, depth=2):
        def n():
            return self._number(depth - 1)

        def over(template):
            item, items = self._name("i"), self._list(depth - 1)
            parts = self._with([item], lambda: (n(), self._test(depth - 1)))
            return template.format(*parts, f"for {item} in {items}", item=item, items=items)

        plain = [str(self._random.randint(0, 9)), *NUMBERS, *self._locals * 2]
        if depth <= 0:
            return self._random.choice(plain)
        return self._pick(
            *[lambda: self._random.choice(plain)] * 5,
            *[lambda: f"get({n()} % 10)"] * 5,
            lambda: f"get(key={n()} % 10)",
            lambda: f"row({n()})['n']",
            lambda: f"check({n()})" if self._failures else n(),
            lambda: f"({n()} + {n()})",
            lambda: f"({n()} if {self._test(depth - 1)} else {n()})",
            lambda: f"({n()} {self._pick('and', 'or')} {n()})",
            lambda: f"{self._pick('len', 'sum')}({self._list(depth - 1)})",
            lambda: f"t.get({n()} % 3, 0)",
            lambda: f"len(str({self._pick('d', 't', 'zs')}))",
            lambda: f"len(f'{{{self._pick(*LISTS, *NUMBERS)}}}')",
            lambda: over("sum({0} {2})"),
            lambda: over("next(({0} {2} if {1}), 0)"),
            lambda: over("max({items}, key=lambda {item}: {0}, default=0)"),
            *[lambda: f"{self._random.choice(self._helpers)}({n()})" if self._helpers else n()] * 3,
        )

    def _test(self, depth=2):
        def quantified():
            item, items = self._name("i"), self._list(depth - 1)
            test = self._with([item], lambda: self._test(depth - 1))
            return f"{self._pick('any', 'all')}({test} for {item} in {items})"

        return self._pick(
            *[lambda: f"{self._number(depth)} % 2 == 0"] * 3,
            lambda: f"{self._number(depth)} > {self._number(depth - 1)}",
            lambda: f"{self._number(depth)} in {self._pick(*LISTS)}",
            lambda: f"not {self._pick(*LISTS, 't')}",
            quantified if depth > 0 else "a < b",
        )

    def _list(self, depth=2):
        """A new list of a few numbers, so that loops end."""

        def comprehension():
            item, items = self._pick(self._name("i"), "id"), self._list(depth - 1)
            body = self._with([item], lambda: self._number(depth))
            test = self._with([item], lambda: self._pick("", f" if {self._test(depth - 1)}"))
            return f"[{body} for {item} in {items}{test}]"

        plain = [f"{name}[-3:]" for name in LISTS] + ["[1, 2, 3]", "list(range(2))"]
        if depth <= 0:
            return self._random.choice(plain)
        return self._pick(
            *plain,
            *[comprehension] * 3,
            lambda: f"row({self._number(depth - 1)})['ids']",
            lambda: f"[{self._number(depth)}, *{self._list(depth - 1)}][:3]",
            lambda: f"list(map({self._pick('get', *self._helpers)}, {self._list(0)}))",
            lambda: f"sorted({self._list(depth - 1)})",
        )

    def _alias(self):
        return self._pick(
            *LISTS,
            lambda: f"d[{self._number(1)} % 2]",
            lambda: f"({self._pick(*LISTS)} if {self._test(1)} else {self._pick(*LISTS)})",
        )

    def _block(self, depth, in_loop, in_function):
        statements = range(self._random.randint(1, 3))
        lines = (one for _ in statements for one in self._statement(depth, in_loop, in_function))
        return [f"    {line}" for line in lines]

    def _helper(self):
        name, parameter = self._name("f"), self._name("p")
        body = self._with(
            [parameter], lambda: [*self._block(1, False, True), f"    return {self._number()} % 50"]
        )
        self._helpers.append(name)
        names = ", ".join([*NUMBERS, *LISTS])
        assigns = any(line.split()[0].rstrip(",") in NUMBERS + LISTS for line in body)
        return [f"def {name}({parameter}):", *[f"    global {names}"] * assigns, *body]

    def _statement(self, depth, in_loop, in_function):
        n, variable = self._number, self._pick(*NUMBERS)

        def block(in_loop=in_loop):
            return self._block(depth - 1, in_loop, in_function)

        def for_loop():
            item, index, items = self._name("i"), self._name("i"), self._list()
            head = self._pick(f"{item} in {items}", f"{index}, {item} in enumerate({items})")
            otherwise = self._pick([], [], [], lambda: ["else:", *block()])
            return [f"for {head}:", *self._with([item], lambda: block(True)), *otherwise]

        def while_loop():
            count = self._name("w")
            test = self._pick(f"{count} < 3", lambda: f"{count} < 3 and {self._test(1)}")
            body = self._with([count], lambda: block(True))
            return [f"{count} = 0", f"while {test}:", f"    {count} += 1", *body]

        def attempt():
            caught = self._pick("Exception", "ToolError", "ValueError")
            closing = self._pick([], [], lambda: ["finally:", f"    print({n(1)})"])
            return ["try:", *block(), f"except {caught}:", *block(), *closing]

        def guard():
            jumps = ["raise ValueError('no')", *["break", "continue"] * 2 * in_loop]
            jump = self._pick(*jumps, *[lambda: f"return {n(1)} % 50"] * 4 * in_function)
            return [f"if {self._test()}:", f"    {jump}"]

        def gathered():
            first, second, third = (f"{n(0)} % 10" for _ in range(3))
            return f"a, b, c = await asyncio.gather(get({first}), put({second}, 5), get({third}))"

        simple = [
            *[lambda: [f"{variable} = {n()} % 50"]] * 3,
            *[lambda: [f"print({n()}, {self._pick(n, self._list)})"]] * 3,
            lambda: [f"{variable} += {n()} % 5"],
            lambda: [f"a, b = {n()} % 50, {n()} % 50"],
            lambda: [f"{self._pick(*LISTS)} = {self._pick(self._list, self._alias)}"],
            lambda: [f"{self._pick(*LISTS)} += {self._list(1)}"],
            *[lambda: [f"{self._alias()}.append({n()} % 50)"]] * 2,
            lambda: [f"{self._alias()}.{self._pick('reverse', 'sort', 'clear')}()"],
            lambda: [f"d[{n(1)} % 2] = {self._alias()}"],
            lambda: [f"t[{n(1)} % 3] = {n()} % 50"],
            *[lambda: [f"put({n(1)} % 10, {n()} % 50)"]] * 2,
            lambda: [f"{'pay' if self._pauses else 'put'}({n(1)} % 10, {n(1)} % 50)"],
            lambda: ["pass" if in_function else gathered()],
            *[guard] * (2 if in_loop or in_function else 0),
            lambda: guard() if self._random.random() < 0.3 else ["pass"],
        ]
        compound = [
            lambda: [f"if {self._test()}:", *block()],
            lambda: [f"if {self._test()}:", *block(), "else:", *block()],
            for_loop,
            for_loop,
            while_loop,
            attempt,
        ]
        return self._pick(*simple, *compound * 2 * (depth > 0))
