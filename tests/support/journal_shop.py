"""A few tools on any kind of journal, and ways to make its saves fail."""

from toolweave import (
    Call,
    Context,
    Orchestrator,
    ToolError,
    tool,
)
from toolweave.lowlevel import derive


class Shop:
    """Each `host()` stands for a new process on the same store."""

    def __init__(self, open_journal):
        self.open = open_journal
        self.done = []
        self.keys = []
        self.hold = None

        async def act(name: str, context: Context, note: str = ""):
            self.done.append(name)
            self.keys.append(context.idempotency_key)
            if self.hold:
                await self.hold.wait()
            if name == "bad":
                raise ToolError("it failed")
            return {"name": name, "number": len(self.done)}

        self.act = act
        self.tools = {
            "look": tool(act, name="look", reads=[]),
            "save": tool(act, name="save", writes="k:{name}", confirm=False),
            "put": tool(act, name="put", writes="k:{name}", confirm=False, idempotent=True),
            "refund": tool(act, name="refund", writes="k:{name}"),
            "names": tool(lambda: ["x", "y", "z"], name="names", reads=[]),
        }

    def host(self, *tools, **options):
        tools = self.tools | {one.name: one for one in tools}
        return Orchestrator(tools.values(), journal=self.open(), **options)

    async def events(self):
        return [(record["event"], record["tool"]) for record in await self.open().audit()]


def call(kind, name, **more):
    return Call("id", kind, {"name": name, **more})


def codes(results):
    return [result.error and result.error.code for result in results]


def failing(host, when):
    """Makes the saves that `when` picks fail, until the returned list is cleared."""
    journal, broken = host.journal, [True]

    class Failing:
        def __getattr__(self, name):
            return getattr(journal, name)

        async def save(self, batch_id, entries, *rest):
            if broken and when(entries):
                raise OSError("the disk is full")
            await journal.save(batch_id, entries, *rest)

    vars(host).update(vars(derive(host, journal=Failing())))
    return broken


def has(kind):
    return lambda entries: any(name.startswith(kind) and entries[name] for name in entries)
