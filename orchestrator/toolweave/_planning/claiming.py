"""Works out what a job claims: its tool's keys, and its place among the batch's writes."""

from collections.abc import Sequence
from typing import Any

from .._base.calls import Error
from .._base.errors import Refusal, as_tool_error, mask
from .._base.text import listing
from .._scheduling.claims import READ, WRITE, Claim
from .._scheduling.keys import ALL_WRITES, ANYTHING
from .config import Config
from .job import Job


class Claimer:
    """The claims of one batch's jobs.

    Attributes:
        distrusted: The model has read untrusted content, which may have dictated any argument.
    """

    __slots__ = ("caller", "config", "deps", "distrusted")

    config: Config
    caller: Any
    deps: Any
    distrusted: bool

    def declare(self, job: Job) -> None:
        """Fill in the keys and limits of a job whose arguments are final, or raise `Refusal`."""
        tool, arguments = job.tool, job.arguments
        assert tool is not None and arguments is not None
        if tool.read_only_if is not None:
            self._classify(job)
        try:
            job.keys = tool.declaration.claims(arguments, self.caller, self.deps)
            if tool.needs:
                job.needs = [need(arguments, self.caller, self.deps) for need in tool.needs]
        except Refusal:
            raise
        except Exception as error:
            cause = mask(as_tool_error(error).message)
            raise Refusal("tool_error", f"Not run: its keys or limits failed. {cause}") from None
        if job.writes or job.confirm or job.taint or tool.read_only_if is not None:
            self.order(job)
        else:
            job.claims = job.keys

    def _classify(self, job: Job) -> None:
        tool = job.tool
        assert tool is not None and tool.read_only_if is not None and job.arguments is not None
        try:
            job.writes = not tool.read_only_if(job.arguments, self.caller, self.deps)
        except Exception:
            job.writes = True
        job.confirm = tool.confirm if job.writes else tool.confirm_reads
        if job.writes and self.config.read_only:
            message = f"With these arguments '{job.name}' writes, and only reads are allowed here."
            raise Refusal("permission_denied", message, "Do not try again. Tell the user.")

    def redeclare(self, job: Job) -> Sequence[Claim]:
        """Work the claims out afresh from what is known. For files, that looks at the disk."""
        if job.tool is not None:
            known = {} if job.links is None else job.links.known
            values = known if job.arguments is None or job.refusal else job.arguments
            try:
                job.keys = job.tool.declaration.claims(values, self.caller, self.deps)
            except Exception:  # `declare` reports it
                job.keys = [(ANYTHING, WRITE if job.writes else READ)]
        return self._with_order(job)

    def order(self, job: Job, asks: bool | None = None) -> Sequence[Claim]:
        """Settle whether the job keeps its order with every write, and return its claims.

        Args:
            job: Its keys are as narrow as they can be for now.
            asks: Whether the policy, or an earlier run of the batch, asks for its approval. None
                while the policy has not ruled.
        """
        config = self.config
        if job.taint or job.secret or job.exposed or self.distrusted:
            job.risk = self._risk(job)
        if asks is None:
            asks = job.writes and config.policy_asks
        job.alone = bool(asks or job.confirm or job.risk or (job.writes and config.serial_writes))
        return self._with_order(job)

    def _with_order(self, job: Job) -> Sequence[Claim]:
        if not job.writes and job.tool is not None and job.tool.read_only_if is not None:
            job.keys = [(key, READ if mode == WRITE else mode) for key, mode in job.keys]
        if job.alone:
            job.claims = [*job.keys, (ALL_WRITES, WRITE)]
        elif job.writes and (self.config.orders_writes or self.distrusted):
            job.claims = [*job.keys, (ALL_WRITES, READ)]
        else:
            job.claims = job.keys
        return job.claims

    def _risk(self, job: Job) -> str:
        tool = job.tool
        assert tool is not None
        if job.taint and job.writes:
            return f"Its arguments hold untrusted data from {listing(job.taint)}."
        if job.taint and (job.secret or tool.secrets):  # the data may say where the secret goes
            return f"It takes both a secret and untrusted data from {listing(job.taint)}."
        if job.writes and job.exposed:
            return f"It would put a sensitive value into {listing(job.exposed)}."
        if job.concealed and self.distrusted:  # a page can have a URL fetched with the secret in it
            return "The script holds both sensitive and untrusted data, which any call could leak."
        if job.writes and self.distrusted and tool.confirm_untrusted:
            return "The conversation holds untrusted content."
        return ""

    def refuse(self, job: Job, error: Error) -> None:
        """The job cannot run as written. It waits for no other, and claims all that it might."""
        job.refusal, job.sources, job.links = error, (), None
        if job.tool is not None:
            self.redeclare(job)
            self.order(job)

    def excuse(self, job: Job) -> None:
        """The job will be answered without running, and is to stand in no other's way."""
        job.refusal = job.links = None
        job.writes = job.alone = False
        job.keys = job.claims = job.sources = job.preconditions = ()
