"""An engine that runs elsewhere: all that is the same for Slurm, PBS, LSF, Kubernetes and Nomad."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from msgspec.structs import replace

from gpurail.base.errors import GpurailError, InputError
from gpurail.base.host import user_name
from gpurail.base.text import plural, printable, storable
from gpurail.broker.messages import JobState, Listed
from gpurail.launch.engines import TICKET
from gpurail.schedulers import tickets
from gpurail.schedulers.adapter import Adapter, Cursor, Seen, ending
from gpurail.schedulers.commands import LostReplyError, OutageError, SchedulerError, with_mend
from gpurail.schedulers.engine import Say, has_ended
from gpurail.schedulers.order import Order
from gpurail.schedulers.profiles import BATCH_ENGINES, TITLES, Profile
from gpurail.schedulers.spec import JobSpec
from gpurail.schedulers.tickets import Site, Ticket

T = TypeVar("T")

_MOST_SENT = 1000
_FORGOTTEN = "no longer knows it, and it left no exit status"
_NEVER_SEEN_S = 3600  # after which a submission without a reply counts as lost


def pauses() -> Iterator[float]:
    """Brief at first, and then a tenth of the time waited so far, to spare the controller."""
    start = time.monotonic()
    while True:
        yield min(30.0, 0.5 + (time.monotonic() - start) / 10)


class Remote:
    """`known` are the user's tickets. `wanted` is the site of the jobs that it is asked about."""

    def __init__(
        self,
        adapter: Adapter,
        profile: Profile,
        seconds: float,
        known: Sequence[Ticket] | None = None,
        wanted: Site | None = None,
    ) -> None:
        self._adapter, self._profile, self._seconds = adapter, profile, seconds
        self._title, self._known, self._wanted = TITLES[profile.engine], known, wanted
        self._is_batch = profile.engine in BATCH_ENGINES
        self._held: list[Ticket] | None = None

    def describe(self, spec: JobSpec, say: Say) -> str:
        after = [each.rpartition(":")[2] for each in spec.after]
        try:
            self._adapter.study()
        except SchedulerError as error:
            say(f"{error}. So this goes by the profile alone")
        orders = [Order(spec, command, self._profile) for command in self._commands(spec)]
        texts = [self._adapter.write(order, after, os.urandom(6).hex()) for order in orders]
        for note in orders[0].closing_notes():
            say(note)
        return "\n".join(texts)

    def submit(self, spec: JobSpec, say: Say) -> Sequence[str]:
        ids: list[str] = []
        try:
            site = self._patiently(self._adapter.site, say)
            self._patiently(self._adapter.study, say)
            after = self._still_to_succeed(spec.after, site) if self._is_batch else spec.after
            for command in self._commands(spec):
                order, token = Order(spec, command, self._profile), os.urandom(6).hex()
                text = self._adapter.write(order, after, token)
                for note in () if ids else order.closing_notes():
                    say(note)
                ids.append(self._send(text, order, _ticket(order, site, token), say))
        except GpurailError as error:
            sent = f" {plural(len(ids), 'job')} went before it, up to {ids[-1]}." if ids else ""
            kind = InputError if isinstance(error, InputError) else GpurailError
            if not sent and not isinstance(error, SchedulerError):
                raise
            raise kind(with_mend(error) + sent) from None
        return ids

    def jobs(self, ids: Sequence[str] = ()) -> Sequence[Listed]:
        try:
            return self._look(ids, and_own=not ids)
        except SchedulerError as error:
            rows = [(each, self._ticket_of(each)) for each in ids]
            if not ids and not self._tickets:
                raise GpurailError(with_mend(error)) from None
            return [
                (ticket and ticket.last) or self._unknown(ticket, native, str(error))
                for native, ticket in rows or [(each.native, each) for each in self._tickets]
            ]

    def logs(self, job: str, say: Say, *, follow: bool) -> Iterator[bytes]:
        (found,), ticket, cursor = self.jobs([job]), self._ticket_of(job), Cursor()
        if self._is_batch and not ticket:
            raise GpurailError(
                f"job {found.id} was not sent by `gpurail submit`, so its output is where its own "
                "script puts it."
            )
        if found.state in ("queued", "unknown"):
            say(f"job {found.id} is {found.state}: {found.reason}")
        states = self._watch([job], say)
        due, backoff = 0.0, pauses()
        while True:
            try:
                yield from self._output(job, ticket, cursor)
            except SchedulerError as error:
                if not (follow and isinstance(error, OutageError)):
                    raise GpurailError(f"cannot read the output of {found.id}: {error}.") from None
            else:
                if not follow or has_ended(found):
                    return
            time.sleep(0.2 if self._is_batch else 1.0)
            if time.monotonic() >= due:
                (found,), due = next(states) or (found,), time.monotonic() + next(backoff)

    def wait(self, ids: Sequence[str], say: Say) -> Sequence[Listed]:
        if not (ids := ids or self._open()):
            return ()
        for found, pause in zip(self._watch(ids, say), pauses(), strict=True):
            if found and all(map(has_ended, found)):
                break
            time.sleep(pause)
        return found

    def cancel(self, ids: Sequence[str], say: Say) -> Sequence[str]:
        if not (wanted := ids or self._open()):
            return ()
        try:
            jobs = self._patiently(lambda: self._look(wanted), say)
            for job in filter(has_ended, jobs if ids else ()):
                say(f"job {job.id} had ended already")
            left = [job for job in jobs if not has_ended(job)]
            held = [self._ticket_of(_native(job)) for job in left]
            if not self._is_batch:
                for ticket in filter(None, held):
                    self._keep_output(ticket)
            if natives := [_native(job) for job in left if ":unsent-" not in job.id]:
                self._patiently(lambda: self._adapter.cancel(natives), say)
        except SchedulerError as error:
            raise GpurailError(f"cannot cancel: {with_mend(error)}") from None
        for ticket in filter(None, held):
            ticket.is_cancelled = True
            with contextlib.suppress(GpurailError):
                ticket.save()
        return [job.id for job in left]

    @property
    def _tickets(self) -> list[Ticket]:
        if self._held is None:
            site = self._wanted or self._adapter.site()
            known = tickets.load_all() if self._known is None else self._known
            self._held = [each for each in known if each.site == site]
        return self._held

    def _ticket_of(self, native: str) -> Ticket | None:
        """The newest, since an engine may give an id out again."""
        return next((t for t in reversed(self._tickets) if t.id.endswith(f":{native}")), None)

    def _open(self) -> list[str]:
        """Never the job that this process is part of."""
        own = os.environ.get(TICKET)
        return [_native(t) for t in self._tickets if not t.last and t.folder != own]

    def _commands(self, spec: JobSpec) -> Sequence[Sequence[str]]:
        if len(spec.commands) > _MOST_SENT:
            raise InputError(f"{self._title} is sent {_MOST_SENT:,} jobs at most. Split the file.")
        return spec.commands

    def _still_to_succeed(self, ids: Sequence[str], site: Site) -> list[str]:
        """An engine soon forgets a job that has ended, and then refuses to wait for it."""
        for each in ids:
            if each.partition(":")[0] not in (site.engine, each):
                raise InputError(
                    f"--after {printable(each[:80])}: {self._title} waits only for its own jobs. "
                    "Run `gpurail wait` on that one first."
                )
        jobs = self._look([each.rpartition(":")[2] for each in ids]) if ids else []
        if lost := next((j for j in jobs if j.state in ("failed", "cancelled")), None):
            raise InputError(f"--after: job {lost.id} did not succeed, so this would never start.")
        return [_native(job) for job in jobs if not has_ended(job)]

    def _send(self, text: str, order: Order, ticket: Ticket, say: Say) -> str:
        ticket.put("sent", os.fsencode(text))
        ticket.save()
        try:
            ticket.native = self._patiently(lambda: self._adapter.send(text, order, ticket), say)
        except LostReplyError as error:
            say(f"{error}. It is not sent again, but looked for")
            ticket.native = self._find(ticket)
        except GpurailError:
            ticket.discard()
            raise
        with contextlib.suppress(GpurailError):  # its token would still find it
            ticket.save()
        return ticket.id

    def _find(self, ticket: Ticket) -> str:
        deadline = time.monotonic() + self._seconds
        for pause in pauses():
            with contextlib.suppress(SchedulerError):
                for seen in self._adapter.look((), and_own=True):
                    if seen.token == ticket.token:
                        return seen.native
            if time.monotonic() > deadline:
                break
            time.sleep(pause)
        raise GpurailError(
            f"{self._title} does not list the job, but may still take it. Look at `gpurail jobs` "
            "before you submit it again."
        )

    def _patiently(self, call: Callable[[], T], say: Say) -> T:
        deadline, backoff, has_said = time.monotonic() + self._seconds, pauses(), False
        while True:
            try:
                return call()
            except OutageError as error:
                if time.monotonic() > deadline:
                    raise SchedulerError(
                        f"{error}. To wait longer than {self._seconds:g} s, set scheduler_seconds"
                    ) from None
                if not has_said:
                    say(f"{error}. Waiting for {self._title}")
                has_said = True
                time.sleep(next(backoff))

    def _watch(self, ids: Sequence[str], say: Say) -> Iterator[Sequence[Listed]]:
        """One look for each step. It gives nothing during an outage, however long."""
        said, lost_since = "", None
        while True:
            try:
                jobs = self._look(ids)
            except OutageError as error:
                jobs, news = [], f"{error}. Waiting for {self._title}"
            except SchedulerError as error:
                raise GpurailError(with_mend(error)) from None
            else:
                held = next((job for job in jobs if job.warnings and not has_ended(job)), None)
                news = f"job {held.id}: {held.warnings[0]}" if held else ""
            if news and news != said:
                say(news)
            said, left = news, [job for job in jobs if not has_ended(job)]
            is_lost = left and all(job.reason.endswith(_FORGOTTEN) for job in left)
            lost_since = (lost_since or time.monotonic()) if is_lost else None
            if lost_since and time.monotonic() - lost_since > self._seconds:
                raise GpurailError(f"cannot tell how job {left[0].id} ended: {left[0].reason}.")
            yield jobs

    def _look(self, ids: Sequence[str], *, and_own: bool = False) -> list[Listed]:
        by_native = {_native(each): each for each in self._tickets}
        wanted = list(ids or by_native)
        asked = [each for each in wanted if not (each in by_native and by_native[each].last)]
        unsent = {t.token: t for t in self._tickets if not t.native and _native(t) in asked}
        seen: dict[str, Seen] = {}
        if asked or and_own:
            self._check_site()
            sent = [each for each in asked if not each.startswith("unsent-")]
            for each in self._adapter.look(sent, and_own=and_own or bool(unsent)):
                if ticket := unsent.get(each.token):
                    seen[_native(ticket)], ticket.native = each, each.native
                    ticket.save()
                else:
                    seen[each.native] = each
        jobs = [self._merged(each, by_native.get(each), seen.pop(each, None)) for each in wanted]
        return jobs + [each.job for each in seen.values() if and_own]

    def _check_site(self) -> None:
        """Clusters may share a home folder, and give out the same numbers."""
        here = self._adapter.site().cluster
        if self._is_batch and self._wanted and self._wanted.cluster != here:
            raise SchedulerError(f"it is on cluster {self._wanted.cluster}, and this is {here}")

    def _merged(self, native: str, ticket: Ticket | None, seen: Seen | None) -> Listed:
        if not ticket:
            if not seen:
                raise InputError(
                    f"{self._title} knows no job '{printable(native[:80])}'. `gpurail jobs` lists "
                    "yours."
                )
            return seen.job
        if ticket.last:
            return ticket.last
        is_its_own = seen and seen.token in ("", ticket.token)
        job = seen.job if seen and is_its_own else self._by_itself(ticket)
        log = ticket.path("log") if self._is_batch else None
        job = replace(job, id=ticket.id, name=ticket.name, asks=ticket.asks, log=log)
        job = replace(job, submit=ticket.submit, account=job.account or ticket.account)
        if job.state == "failed" and ticket.is_cancelled:
            job = replace(job, state="cancelled", reason="it was cancelled")
        elif job.state == "failed" and job.reason == ending(job.status):
            # A launcher gives the status of whichever rank ended last, or highest.
            status, _ = ticket.number("failure") or (job.status, 0)
            job = replace(job, status=status, reason=ending(status))
        if has_ended(job):
            ticket.close(job := replace(job, end=job.end or time.time()))
        return job

    def _by_itself(self, ticket: Ticket) -> Listed:
        """A job that the engine does not list."""
        job = self._unknown(ticket, "", f"{self._title} {_FORGOTTEN}")
        status, end = ticket.number("status") or (None, None)
        if status is not None:
            state: JobState = "failed" if status else "succeeded"
            reason = ending(status) if status else ""
            return replace(job, state=state, reason=reason, status=status, end=end)
        if ticket.is_cancelled:
            return replace(job, state="failed")
        if not ticket.native and time.time() - ticket.submit > _NEVER_SEEN_S:
            return replace(job, state="failed", reason=f"{self._title} never took it")
        return job if ticket.native else replace(job, reason="its submission got no reply")

    def _unknown(self, ticket: Ticket | None, native: str, reason: str) -> Listed:
        site = self._wanted or Site(self._profile.engine, "")
        return Listed(
            id=ticket.id if ticket else site.id_of(native),
            name=ticket.name if ticket else "",
            user=user_name() if ticket else "",
            account=ticket.account if ticket else None,
            state="unknown",
            reason=reason,
            asks=ticket.asks if ticket else "",
            submit=ticket.submit if ticket else None,
        )

    def _output(self, native: str, ticket: Ticket | None, cursor: Cursor) -> Iterator[bytes]:
        path = ticket.path("log") if ticket else ""
        if not self._is_batch and (cursor.keys() - {path} or not os.path.exists(path)):
            yield from self._adapter.output(native, cursor)
            return
        try:
            with open(path, "rb") as file:
                file.seek(cursor.get(path, 0))
                yield from iter(lambda: file.read(1 << 16), b"")
                cursor[path] = file.tell()
        except FileNotFoundError:
            pass
        except OSError as error:
            raise GpurailError(f"cannot read {path}: {error.strerror}.") from None

    def _keep_output(self, ticket: Ticket) -> None:
        """Kubernetes deletes it with the job."""
        if ticket.site.engine == "kubernetes" and not ticket.is_cancelled:
            with contextlib.suppress(GpurailError):
                ticket.put("log", b"".join(self._adapter.output(ticket.native, {})))


def _ticket(order: Order, site: Site, token: str) -> Ticket:
    each = f"{order.fraction or order.gpus:g}"
    return Ticket(
        token=token,
        site=site,
        name=storable(order.name)[:200],
        account=order.spec.account and storable(order.spec.account),
        asks=each if order.spec.nodes == 1 else f"{order.spec.nodes} x {each}",
        submit=time.time(),
    )


def _native(job: Listed | Ticket) -> str:
    return job.id.split(":", 2)[2]
