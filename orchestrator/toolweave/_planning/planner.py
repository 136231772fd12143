"""Turns calls into jobs: finds their tools and the calls that they use, and puts them in order."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

from .._base.calls import Call, Error
from .._base.errors import Refusal
from .._base.json import arguments_text, parse_arguments
from .._base.options import RunOptions
from .._base.text import listing, nearest, shorten
from .._scheduling.claims import WRITE, Claim
from .._scheduling.keys import ANYTHING
from .._scheduling.step import ITEM_SPACE
from .._tools.mismatch import Mismatch
from .binding import Binder
from .config import Config
from .job import Job, Links
from .references.syntax import Reference, Spread, Text, may_refer, same_tool, scan

_SETTINGS = frozenset({"only", "untrusted", "references"})
_NONE: frozenset[Job] = frozenset()
_MAX_PRECONDITIONS = 256
"""How many preconditions that have yet to succeed a write may follow. It waits for each."""
_UNGUARDED = Error(
    "too_large",
    f"A write may follow at most {_MAX_PRECONDITIONS} calls that must succeed first.",
    False,
    "Send fewer calls at a time.",
)


class Planner(Binder):
    """Makes the jobs of one batch. A call that cannot run becomes a job with a `refusal`.

    Attributes:
        jobs: By position.
        offered: The names of the tools that may be called, if not all may.
        references: Whether arguments are scanned for references.
        starts: How many jobs there were before each `add`.
        concealing: Later jobs are kept out of every record.
    """

    __slots__ = (
        "_by_id",
        "_preconditions",
        "_referring",
        "_seen",
        "concealing",
        "jobs",
        "offered",
        "references",
        "starts",
    )

    def __init__(self, config: Config, options: RunOptions) -> None:
        self.config = config
        self.jobs: list[Job] = []
        self._referring: list[Job] = []
        self.count = self.spent = 0
        self.concealing = False
        self._by_id: tuple[dict[str, list[Job]], int] | None = None
        self._preconditions: Sequence[Job] = ()
        self._seen: frozenset[Job] = _NONE
        self.starts: list[int] = []
        self.caller = options.get("caller")
        self.deps = options.get("deps")
        self.distrusted, self.references = False, True
        self.offered: Collection[str] | None = None
        if config.read_only or not _SETTINGS.isdisjoint(options):
            self.configure(options)

    def configure(self, options: RunOptions) -> None:
        """Take `only`, `untrusted` and `references`, which a resumed batch has from the journal."""
        only = options.get("only")
        if only is not None and not isinstance(only, str):
            only = options["only"] = list(only)  # a generator would be spent before a pause
        self.distrusted = bool(options.get("untrusted"))
        self.references = options.get("references", True)
        self.offered = None
        if only is not None or self.distrusted or self.config.read_only:
            offered = self.config.offered(only, self.distrusted)
            self.offered = dict.fromkeys(tool.name for tool in offered)

    def distrust(self) -> None:
        """Plan later calls as under `untrusted=True`."""
        only = None if self.offered is None else list(self.offered)
        self.configure({"only": only, "untrusted": True, "references": self.references})

    def conceal(self) -> None:
        """Keep the arguments and values of later calls out of every record."""
        self.concealing = True

    def acknowledge(self, job: Job) -> None:
        """Whoever adds the later calls has seen that this one failed."""
        if job.tool is not None and job.tool.precondition:
            self._seen = self._seen.intersection(self._preconditions) | {job}

    @property
    def overfull(self) -> bool:
        """Whether the batch has more calls than it may."""
        return self.count > self.config.sizes.max_calls

    def add(self, calls: Sequence[Call]) -> list[Job]:
        """The jobs of the batch's next calls, in the order that they are to run.

        A reference may name any earlier call, or by its id a later one among these.
        """
        self.count += len(calls)
        self.starts.append(len(self.jobs))
        jobs = [self._admit(call) for call in calls]
        if self._referring:
            referring, self._referring = self._referring, []
            for job in referring:
                self._link(job)
            if any(source.position >= job.position for job in referring for source in job.sources):
                jobs = self._reorder(jobs)
            for job in jobs:
                if job.links is not None:
                    self._inherit(job, job.links)
        if self.config.has_preconditions:
            for job in jobs:
                self._guard(job)
        return jobs

    def plan_again(self, old: Job) -> Job:
        """A job in this one's place, as its call was written. Its sources have had their turn."""
        job = self._admit(Call(old.call.id, old.name, old.text))
        job.position, job.order, job.preconditions = old.position, old.order, old.preconditions
        self.jobs[old.position - 1] = self.jobs.pop()
        self._by_id = None
        if self._referring:
            self._link(self._referring.pop())
        if job.links is not None:
            self._inherit(job, job.links)
        return job

    def keys_of(self, call: Call, unknown: Collection[str]) -> Sequence[Claim]:
        """The keys of a call on its own. They widen for references and for `unknown` parameters."""
        job = self._admit(call)
        if job.tool is None or (job.arguments is not None and not unknown):
            return job.keys
        job.links = links = job.links or Links([], {}, {})
        job.arguments, job.writes = None, not job.tool.read_only
        for name in job.tool.declaration.names - links.templates.keys() - set(unknown):
            with suppress(Mismatch):
                links.known[name] = job.tool.signature.validate_one(name, job.given)
        self.redeclare(job)
        return job.keys

    def _admit(self, call: Call) -> Job:
        config, name, position = self.config, call.name, len(self.jobs) + 1
        try:
            tool = config.tools[name]
        except (KeyError, TypeError):  # a server may send any JSON as the name
            tool = None
        job = Job(call, name, position, position * ITEM_SPACE, tool, {})
        self.jobs.append(job)
        if self.count > config.sizes.max_calls:
            message = f"A batch may have at most {config.sizes.max_calls:,} calls."
            job.tool = None
            job.refusal = Error("too_large", message, False, "Send fewer calls at a time.")
            return job
        job.concealed = self.concealing
        if tool is None:
            self._refuse_unknown(job)
            return job
        job.writes, job.confirm = not tool.read_only, tool.confirm
        try:
            text = call.arguments
            job.text = text = text if type(text) is str else arguments_text(text)
            job.given = parse_arguments(text, config.sizes, tool.signature.keeps_digits)
            if self.offered is not None and name not in self.offered:
                message = f"The tool '{name}' is not available here."
                raise Refusal("permission_denied", message, "Use only the tools you were given.")
            if not (self.references and may_refer(text) and self._scan(job)):
                job.arguments = tool.signature.validate(job.given)
                self.declare(job)
        except Refusal as refusal:
            self.refuse(job, refusal.error)
            if len(job.text) > config.sizes.max_argument_size:
                job.text = shorten(job.text, 4096)  # or its audit record would parse it after all
        return job

    def _refuse_unknown(self, job: Job) -> None:
        with suppress(Refusal):
            job.text = shorten(
                arguments_text(job.call.arguments), self.config.sizes.max_argument_size
            )
        names = self.config.tools if self.offered is None else self.offered
        close = nearest(str(job.name), names)
        advice = f"Did you mean {' or '.join(close)}?" if close else f"Tools: {listing(names)}."
        message = f"There is no tool '{shorten(str(job.name))}'."
        job.refusal = Error("unknown_tool", message, False, advice)
        job.keys = job.claims = [(ANYTHING, WRITE)]

    def _scan(self, job: Job) -> bool:
        """Undo the job's escapes, and find its references. Returns whether it has any."""
        assert job.tool is not None
        links = Links([], {}, {})
        for name, value in job.given.items():
            if name not in job.tool.verbatim:
                found: list[Reference] = []
                template = scan(value, found, job.tool.marks.get(name))
                if found:
                    links.templates[name] = template, list(found)
                    links.by_parameter[name] = found
                    links.references += found
                else:
                    job.given[name] = template
        if links.references:
            job.links = links
            self._referring.append(job)
        return job.links is not None

    def _link(self, job: Job) -> None:
        links = job.links
        assert links is not None
        try:
            links.targets = {one: self._target(job, one) for one in links.references}
            lists = {(links.targets[one], one.list_path): one for one in links.each}
            if len(lists) > 1:
                lists.popitem()[1].fail("every [each] of a call must be over the same list")
            job.sources = sorted(set(links.targets.values()), key=attrgetter("position"))
        except Refusal as refusal:
            self.refuse(job, refusal.error)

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
        if reference.tool and not same_tool(reference.tool, str(target.name)):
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

    def _reorder(self, jobs: list[Job]) -> list[Job]:
        """Move each call that is named before its place up to just before the first to need it."""
        import networkx as nx

        first = jobs[0].position
        needs: nx.DiGraph[int] = nx.DiGraph()
        needs.add_edges_from((0, job.position) for job in jobs)
        for job in jobs:
            later = (source.position for source in job.sources if source.position >= first)
            needs.add_edges_from((job.position, position) for position in later)
        for members in list(nx.strongly_connected_components(needs)):
            if len(members) > 1 or needs.has_edge(min(members), min(members)):
                circle = f"Calls {listing(sorted(members))} use each other's values in a circle."
                message = circle if len(members) > 1 else "It uses its own value."
                for position in members:
                    needs.remove_edges_from(list(needs.out_edges(position)))
                    error = Error("dependency_cycle", message, False, "Break the circle.")
                    self.refuse(self.jobs[position - 1], error)
        ordered = [self.jobs[one - 1] for one in nx.dfs_postorder_nodes(needs, 0) if one]
        for rank, job in enumerate(ordered, first):
            job.order = rank * ITEM_SPACE
        return ordered

    def _inherit(self, job: Job, links: Links) -> None:
        """Pass on to the job what its sources' values are marked as."""
        assert job.tool is not None
        job.taint = tuple({name: None for source in job.sources for name in source.untrusted})
        job.secret = any(source.holds_secret for source in job.sources)
        if job.secret:
            templates = {name: template for name, (template, _) in links.templates.items()}
            unmarked = _unmarked(templates, job.tool.secrets, "")
            job.exposed = list(
                {name: None for name, one in unmarked if links.targets[one].holds_secret}
            )
        self.order(job)
        self.narrow(job)

    def _guard(self, job: Job) -> None:
        """Give a write the preconditions ahead of it, and note the job if it is one itself."""
        tool, too_many = job.tool, len(self._preconditions) > _MAX_PRECONDITIONS
        if tool is None:
            return
        if job.writes or tool.read_only_if is not None:  # an approver may edit it into a write
            job.preconditions = self._preconditions
        if too_many and job.writes:
            self.refuse(job, _UNGUARDED)
        elif tool.precondition and not too_many:
            unmet = [one for one in self._preconditions if one.json is None]
            # A check that is repeated once its failure has been seen takes that one's place.
            again = [
                one
                for one in unmet
                if one in self._seen and one.tool is tool and one.text == job.text
            ]
            self._preconditions = [*(one for one in unmet if one not in again), job]


def _unmarked(
    template: Any, secrets: Collection[str], name: str
) -> Iterator[tuple[str, Reference]]:
    """The references in a template that are under no key in `secrets`, each with its key."""
    if type(template) is Text:
        yield from ((name, part) for part in template.parts if isinstance(part, Reference))
    elif type(template) is list:
        for inner in template:
            yield from _unmarked(inner, secrets, name)
    elif type(template) is dict:
        for key, inner in template.items():
            if key not in secrets:
                yield from _unmarked(inner, secrets, key)
