"""Follows a job's references as the values that they name arrive."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from .._base.errors import MASK, Refusal, as_tool_error, mask
from .._base.json import arguments_text, check_depth, leaves, parse_arguments
from .._scheduling.claims import Claim
from .._tools.mismatch import Mismatch
from .claiming import Claimer
from .job import Job, Links
from .references.evaluate import Document
from .references.fill import Filler
from .references.splicing import kind_of
from .references.syntax import Reference, Spread


class Binder(Claimer):
    """Makes the arguments of one batch's jobs final.

    Attributes:
        count: How many calls the batch has, with the items of its `[each]` calls.
        spent: How many characters references have put into its calls.
    """

    __slots__ = ("count", "spent")

    count: int
    spent: int

    def provide(self, job: Job, json: str) -> None:
        """The job has succeeded, and references may now use its value."""
        job.json = json

    def narrow(self, job: Job) -> Sequence[Claim]:
        """The claims of a job with references, given the values that have arrived."""
        tool, links = job.tool, job.links
        assert tool is not None and links is not None
        for name in tool.declaration.names - links.known.keys():
            # A problem here is reported by `bind`, with the rest.
            with suppress(Refusal, Mismatch):
                if name in links.templates:
                    # Those that have arrived are struck off, so none is looked at twice.
                    awaited = links.templates[name][1]
                    while awaited and _usable(job, links, awaited[-1]):
                        awaited.pop()
                    if awaited:
                        continue
                    self._fill(job, links, name)
                links.known[name] = tool.signature.validate_one(name, job.given)
        return self.redeclare(job)

    def bind(self, job: Job) -> list[Job] | None:
        """Fill in and validate the arguments of a job whose sources have all succeeded.

        If that fails, the job has a `refusal`. An `[each]` call instead returns one bound job for
        each element.
        """
        links = job.links
        assert job.tool is not None and links is not None
        try:
            if job.parent is None and (each := links.each):
                return self._items(job, links, each[0])
            for name in list(links.templates):
                self._fill(job, links, name)
            check_depth(job.given, self.config.sizes)
            job.arguments = job.tool.signature.validate(job.given)
            self.declare(job)
        except Refusal as refusal:
            job.refusal = refusal.error
        return None

    def replace_arguments(self, job: Job, changed: Mapping[str, Any], kept: Sequence[str]) -> None:
        """Give a bound job other arguments. If they are invalid, it has a `refusal`.

        Args:
            job: The job.
            changed: The new values, in JSON form.
            kept: The parameters whose validated values stay as they are.
        """
        assert job.tool is not None and job.arguments is not None
        signature, staying = job.tool.signature, {name: job.arguments[name] for name in kept}
        try:
            text = arguments_text({job.given_as(n) or n: value for n, value in changed.items()})
            given = parse_arguments(text, self.config.sizes, signature.keeps_digits)
            if any(type(leaf) is str and MASK in leaf for leaf in leaves(given)):
                raise Refusal("invalid_arguments", "The approved arguments hold a masked secret.")
            given |= {key: job.given[key] for name in kept if (key := job.given_as(name))}
            job.arguments, job.given = signature.validate(given) | staying, given
            self.declare(job)
        except Refusal as refusal:
            job.refusal = refusal.error

    def _fill(self, job: Job, links: Links, name: str) -> None:
        tool, sizes = job.tool, self.config.sizes
        assert tool is not None
        room = min(sizes.max_resolved_size, sizes.max_batch_size - self.spent + links.filled)
        marks = tool.marks.get(name, {})
        filler = Filler(partial(look_up, links), tool.schema, marks, room, links.filled)
        try:
            job.given[name] = filler.fill(links.templates[name][0], name, kind_of(name))
        except Refusal:
            raise
        except Exception as error:  # from the user's quoting function
            raise Refusal("tool_error", mask(as_tool_error(error).message)) from None
        del links.templates[name]
        self.spent += filler.size - links.filled
        links.filled = filler.size

    def _items(self, job: Job, links: Links, each: Reference) -> list[Job]:
        document = _document(links.targets[each])
        elements = document.elements(each, document.part(each, each.list_path))
        sizes = self.config.sizes
        room = min(sizes.max_items, sizes.max_calls - self.count)
        if len(elements) > room:
            message = f"[each] would make {len(elements):,} calls; the limit is {room:,}."
            raise Refusal("too_large", message, "Ask for a shorter list.")
        self.count += len(elements)
        return [self._item(job, links, index, element) for index, element in enumerate(elements)]

    def _item(self, job: Job, links: Links, index: int, element: Any) -> Job:
        own = Links(
            links.references,
            links.by_parameter,
            {name: (one, list(left)) for name, (one, left) in links.templates.items()},
            links.targets,
            dict(links.known),
            element,
            borrowed=list(links.borrowed),
        )
        order, given = job.order + 1 + index, dict(job.given)
        item = replace(job, order=order, given=given, sources=(), links=own, parent=job, item=index)
        self.bind(item)
        if item.refusal is not None:  # it still claims as little as its valid arguments allow
            self.narrow(item)
        return item


def look_up(links: Links, reference: Reference) -> tuple[Any, bool]:
    """The value that one of a job's references stands for, and whether it is untrusted."""
    source, path = links.targets[reference], reference.path
    document = _document(source)
    if Spread.EACH in path:
        value = document.walk(links.element, path[path.index(Spread.EACH) + 1 :], reference)
    else:
        value = document.part(reference, path)
    if source.holds_secret:
        links.borrowed.append(value)
    return value, bool(source.untrusted)


def _usable(job: Job, links: Links, reference: Reference) -> bool:
    arrived = links.targets[reference].json is not None
    return arrived and (job.parent is not None or Spread.EACH not in reference.path)


def _document(job: Job) -> Document:
    if job.document is None:
        assert job.json is not None
        tool, is_list = job.tool, job.links is not None and bool(job.links.each)
        job.document = Document(
            job.json,
            job.holds_secret,
            lambda: {"type": "array"} if is_list else tool and tool.returns,
        )
    return job.document
