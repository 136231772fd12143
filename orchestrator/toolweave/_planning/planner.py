"""Turns calls into jobs: their tools, their sources, their claims and their order."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from .._base.calls import Call, Error
from .._base.errors import Refusal, as_tool_error, listing, mask, nearest, shorten
from .._base.json import arguments_text, check_depth, parse_arguments
from .._scheduling.claims import ALL_WRITES, ANYTHING, READ, WRITE, Claim
from .._scheduling.scheduler import ITEM_SPACE
from .._tools.coercion import Mismatch
from .job import Job
from .references.syntax import Document, Filler, Reference, Spread, may_refer, scan

if TYPE_CHECKING:
    from .._orchestrator import Orchestrator


class Planner:
    """One batch's jobs. A call that cannot run becomes a job with a `refusal`.

    Attributes:
        jobs: By position.
        offered: The tools that may be called, if not all.
    """

    __slots__ = ("_by_id", "_count", "_host", "_spent", "caller", "deps", "jobs", "offered")

    def __init__(
        self, host: "Orchestrator", caller: Any, deps: Any, offered: Collection[str] | None
    ) -> None:
        self._host = host
        self.caller = caller
        self.deps = deps
        self.offered = offered
        self.jobs: list[Job] = []
        self._by_id: tuple[dict[str, list[Job]], int] | None = None
        self._count = 0
        self._spent = 0

    def whole(self, calls: Sequence[Call]) -> list[Job]:
        """A complete batch's jobs, in the order they are to run."""
        self._count = len(calls)
        referring = []
        for call in calls:
            if (job := self._admit(call)).references:
                referring.append(job)
        if not referring:
            return self.jobs
        for job in referring:
            self._link(job)
        ordered = self.jobs
        if any(source.position >= job.position for job in referring for source in job.sources):
            ordered = self._reorder()
        for job in ordered:
            if job.references:
                self._await_sources(job)
        return ordered

    def next(self, call: Call) -> Job:
        """The job for the next call of a stream."""
        self._count += 1
        job = self._admit(call)
        if job.references:
            self._link(job)
            if job in job.sources:
                self._refuse(job, Error("dependency_cycle", "It uses its own value."))
            self._await_sources(job)
        return job

    @property
    def overfull(self) -> bool:
        return self._count > self._host.sizes.max_calls

    def _admit(self, call: Call) -> Job:
        host = self._host
        job = Job()
        self.jobs.append(job)
        job.position = position = len(self.jobs)
        job.order = position * ITEM_SPACE
        job.call = call
        job.name = call.name
        try:
            if self._count > host.sizes.max_calls:
                message = f"A batch may have at most {host.sizes.max_calls:,} calls."
                raise Refusal("too_large", message, "Send fewer calls at a time.")
            if not isinstance(call.name, str) or call.name not in host.tools:
                raise self._unknown(job)
            job.tool = tool = host.tools[call.name]
            if not tool.read_only:
                job.writes = True
            if tool.confirm or (job.writes and (host.serial_writes or host._policy_asks)):
                job.alone = True
            job.text = text = arguments_text(call.arguments)
            job.given = given = parse_arguments(text, host.sizes, tool.signature.keeps_digits)
            if self.offered is not None and call.name not in self.offered:
                message = f"The tool '{call.name}' is not available here."
                raise Refusal("permission_denied", message, "Use only the tools you were given.")
            if not (may_refer(text) and self._scan(job)):
                job.arguments = tool.signature.validate(given)
                self._declare(job)
        except Refusal as refusal:
            self._refuse(job, refusal.error)
            if len(job.text) > host.sizes.max_argument_size:
                job.text = shorten(job.text, 4096)  # or its audit record would parse it after all
        return job

    def _unknown(self, job: Job) -> Refusal:
        with suppress(Refusal):
            job.text = arguments_text(job.call.arguments)
        names = self._host.tools if self.offered is None else self.offered
        close = nearest(str(job.name), names)
        advice = f"Did you mean {' or '.join(close)}?" if close else f"Tools: {listing(names)}."
        return Refusal("unknown_tool", f"There is no tool '{shorten(str(job.name))}'.", advice)

    def _refuse(self, job: Job, error: Error) -> None:
        job.refusal, job.sources, job.references = error, (), ()
        if not hasattr(job, "tool"):
            job.writes = True
            job.claims = job.keys = [] if self.overfull else [(ANYTHING, WRITE)]
        else:
            job.known = {}
            job.claims = self.claims(job)

    def _scan(self, job: Job) -> bool:
        job.templates, job.references = {}, []
        for name, value in job.given.items():
            found: list[Reference] = []
            marks = job.tool.marks.get(name)
            template = None if name in job.tool.verbatim else scan(value, found, marks)
            if found:
                job.templates[name] = template, found
                job.references += found
        return bool(job.references)

    def _link(self, job: Job) -> None:
        try:
            job.targets = {one: self._target(job, one) for one in job.references}
            lists = {(job.targets[one], _list_path(one)): one for one in _each(job)}
            if len(lists) > 1:
                lists.popitem()[1].fail("every [each] of a call must be over the same list")
            job.sources = sorted(set(job.targets.values()), key=lambda source: source.position)
        except Refusal as refusal:
            self._refuse(job, refusal.error)

    def _target(self, job: Job, reference: Reference) -> Job:
        if isinstance(reference.target, int):
            if not 1 <= reference.target < job.position:
                reference.fail(f"this is call {job.position}; a number must name an earlier call")
            target = self.jobs[reference.target - 1]
        else:
            named = self._with_id(reference.target)
            if len(named) != 1:
                reference.fail(f"{len(named) or 'no'} calls have the id '{reference.target}'")
            target = named[0]
        if reference.tool and _letters(reference.tool) != _letters(str(target.name)):
            reference.fail(
                f"call {target.position} is {shorten(str(target.name))}, not {reference.tool}",
                "Count this turn's calls from 1, in the order written.",
            )
        if reference.path.count(Spread.EACH) > 1:
            reference.fail("a reference may have only one [each]")
        return target

    def _with_id(self, id: str) -> list[Job]:
        index, indexed = self._by_id or ({}, 0)
        for job in self.jobs[indexed:]:
            index.setdefault(job.call.id, []).append(job)
        self._by_id = index, len(self.jobs)
        return index.get(id, [])

    def _reorder(self) -> list[Job]:
        """Move each call that is named before its place up to just before the first to need it."""
        import networkx as nx

        needs: nx.DiGraph[int] = nx.DiGraph()
        needs.add_edges_from((0, job.position) for job in self.jobs)
        needs.add_edges_from((job.position, s.position) for job in self.jobs for s in job.sources)
        for members in list(nx.strongly_connected_components(needs)):
            if len(members) > 1 or needs.has_edge(min(members), min(members)):
                message = f"Calls {listing(sorted(members))} use each other's values in a circle."
                error = Error("dependency_cycle", message, False, "Break the circle.")
                for position in members:
                    needs.remove_edges_from(list(needs.out_edges(position)))
                    self._refuse(self.jobs[position - 1], error)
        ordered = [self.jobs[one - 1] for one in nx.dfs_postorder_nodes(needs, 0) if one]
        for rank, job in enumerate(ordered, 1):
            job.order = rank * ITEM_SPACE
        return ordered

    def _await_sources(self, job: Job) -> None:
        if job.refusal:
            return
        taint = {name: None for source in job.sources for name in untrusted_in(source)}
        job.taint = tuple(taint)
        job.secret = any(holds_secret(source) for source in job.sources)
        job.alone = job.alone or (job.writes and bool(taint))
        job.known = {}
        job.claims = self.narrow(job)

    def narrow(self, job: Job) -> list[Claim]:
        """The job's claims, given the values that have arrived."""
        assert job.templates is not None
        for name in job.tool.declaration.names - job.known.keys():
            # A problem here is reported by `bind`, with the rest.
            with suppress(Refusal, Mismatch):
                if name in job.templates:
                    # Those that have arrived are struck off, so none is looked at twice.
                    awaited = job.templates[name][1]
                    while awaited and _usable(job, awaited[-1]):
                        awaited.pop()
                    if awaited:
                        continue
                    self._fill(job, name)
                job.known[name] = job.tool.signature.validate_one(name, job.given)
        return self.claims(job)

    def claims(self, job: Job) -> list[Claim]:
        """Works the claims out afresh, which for files means looking at the disk again."""
        if hasattr(job, "tool"):
            try:
                values = job.known if job.arguments is None or job.refusal else job.arguments
                job.keys = job.tool.declaration.claims(values, self.caller, self.deps)
            except Exception:  # `bind` reports it
                job.keys = [(ANYTHING, WRITE if job.writes else READ)]
        return self.ordered_among_writes(job)

    def ordered_among_writes(self, job: Job) -> list[Claim]:
        if job.alone:
            return [*job.keys, (ALL_WRITES, WRITE)]
        if job.writes and self._host._orders_writes:
            return [*job.keys, (ALL_WRITES, READ)]
        return list(job.keys)

    def bind(self, job: Job) -> None:
        """Fill in and validate the arguments of a job whose sources have all succeeded."""
        for name in list(job.templates or ()):
            self._fill(job, name)
        check_depth(job.given, self._host.sizes)
        job.arguments = job.tool.signature.validate(job.given)
        self._declare(job)

    def _declare(self, job: Job) -> None:
        tool, arguments = job.tool, job.arguments
        assert arguments is not None
        try:
            keys = tool.declaration.claims(arguments, self.caller, self.deps)
            if tool.needs:
                job.needs = [need(arguments, self.caller, self.deps) for need in tool.needs]
        except Refusal:
            raise
        except Exception as error:
            cause = mask(as_tool_error(error).message)
            raise Refusal("tool_error", f"Not run: its keys or limits failed. {cause}") from None
        job.keys = keys
        if not job.references or job.parent:  # else the scheduler holds its wider claims
            job.claims = self.ordered_among_writes(job) if job.writes or job.alone else keys

    def _fill(self, job: Job, name: str) -> None:
        assert job.templates is not None
        sizes = self._host.sizes
        room = min(sizes.max_resolved_size, sizes.max_batch_size - self._spent + job.filled)
        filler = Filler(partial(_look_up, job), job.tool.marks.get(name, {}), room, job.filled)
        try:
            job.given[name] = filler.fill(job.templates[name][0], name)
        except Refusal:
            raise
        except Exception as error:  # from the user's quoting function
            raise Refusal("tool_error", mask(as_tool_error(error).message)) from None
        del job.templates[name]
        self._spent += filler.size - job.filled
        job.filled = filler.size

    def items(self, job: Job) -> list[Job] | None:
        """One job per element, if this is an `[each]` call."""
        reference = next(iter(_each(job)), None)
        if reference is None or job.parent:
            return None
        document = _document(job.targets[reference])
        elements = document.elements(reference, document.part(reference, _list_path(reference)))
        sizes = self._host.sizes
        room = min(sizes.max_items, sizes.max_calls - self._count)
        if len(elements) > room:
            message = f"[each] would make {len(elements):,} calls; the limit is {room:,}."
            raise Refusal("too_large", message, "Ask for a shorter list.")
        self._count += len(elements)
        return [self._item(job, index, element) for index, element in enumerate(elements)]

    def _item(self, job: Job, index: int, element: Any) -> Job:
        item = Job()
        for name in _INHERITED:
            setattr(item, name, getattr(job, name))
        item.parent, item.item, item.element = job, index, element
        item.borrowed = job.borrowed and list(job.borrowed)
        item.order = job.order + 1 + index
        item.given, item.known = dict(job.given), dict(job.known)
        item.templates = {n: (one, list(left)) for n, (one, left) in (job.templates or {}).items()}
        item.claims = self.narrow(item)
        try:
            self.bind(item)
        except Refusal as refusal:
            item.refusal = refusal.error
        return item


_INHERITED = (
    *("position", "name", "call", "tool", "text", "writes", "alone"),
    *("references", "targets", "taint", "secret", "after"),
)


def untrusted_in(job: Job) -> tuple[str, ...]:
    """The `untrusted` tools that the job's value would come from."""
    if hasattr(job, "tool") and job.tool.untrusted and job.name not in job.taint:
        return (*job.taint, job.name)
    return job.taint


def holds_secret(job: Job) -> bool:
    """Whether the job's value may hold something sensitive."""
    tool = getattr(job, "tool", None)
    return job.secret or (tool is not None and (tool.sensitive or tool.returns_secrets))


def _letters(name: str) -> str:
    """A model writes a tool's name as it was shown, which a provider's rules may have changed."""
    return "".join(filter(str.isalnum, name))


def _each(job: Job) -> list[Reference]:
    return [reference for reference in job.references if Spread.EACH in reference.path]


def _list_path(reference: Reference) -> tuple[Any, ...]:
    return reference.path[: reference.path.index(Spread.EACH)]


def _usable(job: Job, reference: Reference) -> bool:
    result = job.targets[reference].result
    return (
        result is not None
        and result.ok
        and (job.parent is not None or Spread.EACH not in reference.path)
    )


def _document(job: Job) -> Document:
    if job.document is None:
        assert job.result is not None
        job.document = Document(job.result.json, holds_secret(job))
    return job.document


def _look_up(job: Job, reference: Reference) -> Any:
    document, path = _document(job.targets[reference]), reference.path
    if Spread.EACH in path:
        value = document.walk(job.element, path[path.index(Spread.EACH) + 1 :], reference)
    else:
        value = document.part(reference, path)
    if holds_secret(job.targets[reference]):
        job.borrowed = job.borrowed or []
        job.borrowed.append(value)
    return value
