"""Works out what the log adds up to. Everything here is pure."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpufleet.checkpoint import entries
from gpufleet.checkpoint.entries import Checkpoint, Entry, Part, Prune, Round, Takeover, Void
from gpufleet.checkpoint.errors import Damaged, Fenced


class History(NamedTuple):
    slot: int = 0
    """The last one that is taken. The first is 1."""
    attempts: tuple[str, ...] = ()
    lineage: str = ""
    checkpoints: tuple[Checkpoint, ...] = ()
    rounds: tuple[Round, ...] = ()
    abandoned: tuple[str, ...] = ()
    unreadable: Mapping[int, str] = {}
    """The slots of damaged entries, each with the lineage that was in force."""
    taken_over: int = 0
    """The slot of the last takeover."""
    lineages: Mapping[str, int] = {"": 0}
    """The slot at which each began."""
    commits: int = 0
    """How many checkpoints there have been, the pruned ones included."""

    def after(self, entry: Entry | None) -> "History":
        """Returns the history with one more slot, whose entry is None if it is damaged."""
        now = self._replace(slot=self.slot + 1)
        match entry:
            case Takeover(attempt, lineage):
                return now._replace(
                    attempts=(*now.attempts, attempt),
                    lineage=lineage,
                    rounds=(),
                    taken_over=now.slot,
                    lineages={lineage: now.slot, **now.lineages},
                )
            case Round():
                rounds = {each.id: each for each in (*now.rounds, entry)}
                return now._replace(rounds=tuple(rounds.values()))
            case Checkpoint():
                # Each rank saves in order, so it has passed over any earlier round.
                later = tuple(each for each in now.rounds if each.id > entry.round)
                return now._replace(
                    checkpoints=(*now.checkpoints, entry), rounds=later, commits=now.commits + 1
                )
            case Void(voided):
                return now._replace(rounds=tuple(each for each in now.rounds if each.id != voided))
            case Prune(checkpoints, uploads):
                dropped = set(checkpoints)
                kept = tuple(each for each in now.checkpoints if each.id not in dropped)
                now = now._replace(checkpoints=kept, abandoned=(*now.abandoned, *uploads))
                return now._forgetting_damage(before=max(dropped, default=0))
        return now._replace(unreadable={**now.unreadable, now.slot: now.lineage})

    def _forgetting_damage(self, before: int) -> "History":
        """Returns the history without the old damaged entries that no longer matter.

        One still matters if it may be a lineage's only checkpoint, or the last fence.
        """
        resumable = {each.lineage for each in self.checkpoints}
        if self.attempts:
            before = min(before, self._last_seen_in_force())
        return self._replace(
            unreadable={
                slot: lineage
                for slot, lineage in self.unreadable.items()
                if slot > before or lineage not in resumable
            }
        )

    def _last_seen_in_force(self) -> int:
        proofs = (each.id for each in self.checkpoints if each.attempt == self.attempts[-1])
        return max([self.taken_over, *proofs])

    def check_in_force(self, attempt: str) -> None:
        if attempt not in self.attempts:
            raise Fenced(f"attempt {attempt} has not taken over this checkpoint store")
        if attempt != self.attempts[-1]:
            raise Fenced(f"attempt {attempt} was replaced by attempt {self.attempts[-1]}")
        if (slot := max(self.unreadable, default=0)) > self._last_seen_in_force():
            raise Damaged(
                f"entry {slot} of the checkpoint log is damaged, "
                f"and may have replaced attempt {attempt}"
            )

    def checkpoints_of(self, lineage: str | None) -> list[Checkpoint]:
        found = [each for each in self.checkpoints if lineage in (None, each.lineage)]
        began = self.lineages.get(lineage or "", self.slot)
        # An empty answer tells the caller to start from zero.
        if not found and (slot := max(self.unreadable, default=0)) > began:
            raise Damaged(
                f"entry {slot} of the checkpoint log is damaged, "
                "and may have been the only checkpoint"
            )
        return found

    def round_for(self, step: int, rank: int, repeat: int | None) -> Round:
        """Returns the round that a rank's save joins.

        Unnumbered saves of one step pair up in order.
        """
        for each in self.rounds:
            has_room = repeat is not None or all(part.rank != rank for part in each.parts)
            if (each.step, each.repeat) == (step, repeat) and has_room:
                return each
        return Round(self.slot + 1, step, repeat, ())

    def live_parts(self) -> list[Part]:
        """Returns the parts whose chunks must stay, newest first."""
        holders: tuple[Checkpoint | Round, ...] = (*self.checkpoints, *self.rounds)
        return [part for holder in reversed(holders) for part in holder.parts]

    def surplus(self, keep: int, is_sound: Callable[[Checkpoint], bool]) -> tuple[int, ...]:
        """Returns the checkpoints that have `keep` sound ones after them in their lineage."""
        sound: Counter[str] = Counter()
        surplus = []
        for each in reversed(self.checkpoints):
            if sound[each.lineage] >= keep:
                surplus.append(each.id)
            elif not each.final and is_sound(each):
                sound[each.lineage] += 1
        return tuple(reversed(surplus))


def summarise(history: History) -> bytes:
    fields = history._asdict()
    for name in ("checkpoints", "rounds"):
        fields[name] = [entries.to_fields(each) for each in fields[name]]
    return entries.seal(fields)


def from_summary(data: bytes) -> History:
    """Returns the history in a summary. If that is damaged, the log is read from its start."""
    try:
        fields = entries.unseal(data)
        return History(
            fields["slot"],
            tuple(fields["attempts"]),
            fields["lineage"],
            tuple(entries.from_fields(Checkpoint, each) for each in fields["checkpoints"]),
            tuple(entries.from_fields(Round, each) for each in fields["rounds"]),
            tuple(fields["abandoned"]),
            {int(slot): lineage for slot, lineage in fields["unreadable"].items()},
            fields["taken_over"],
            fields["lineages"],
            fields["commits"],
        )
    except entries.MALFORMED:
        return History()
