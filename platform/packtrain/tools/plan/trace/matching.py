"""Whether the ranks' collectives match, in an order that cannot deadlock. Imports no torch.

Every call is taken to block its rank until all of its partners have made theirs. NCCL promises no more: the kernels of
two groups may be unable to run at once, and a send may have no buffer. What passes here passes with any overlap.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Transfer(NamedTuple):
    source: int
    target: int
    message: str  # its size and type


class CollectiveCall(NamedTuple):
    """A collective, or sends and receives that are started together."""

    axis: str
    ranks: tuple[int, ...]  # of its process group
    what: str  # a collective's kind, size and type
    place: str  # in the code
    transfers: tuple[Transfer, ...] = ()

    def __str__(self) -> str:
        return f"{self.what} on the {self.axis} axis in {self.place}"


def first_mismatch(programs: Mapping[int, Sequence[CollectiveCall]]) -> str | None:
    """Describe the first mismatch or deadlock among the ranks' calls, or return None.

    `programs` has each traced rank's calls. A rank that was not traced is taken to be ready for any call.
    """
    done = dict.fromkeys(programs, 0)
    open_transfers: dict[int, list[Transfer]] = {}

    def current(rank: int) -> CollectiveCall | None:
        return programs[rank][done[rank]] if done[rank] < len(programs[rank]) else None

    def still_open(rank: int) -> list[Transfer]:
        call = current(rank)
        both_traced = (each for each in (call.transfers if call else ()) if {*each[:2]} <= programs.keys())
        return open_transfers.setdefault(rank, list(both_traced))

    def finish(rank: int) -> None:
        done[rank] += 1
        open_transfers.pop(rank, None)

    advanced = True
    while advanced:
        advanced = False
        for rank in programs:
            if (call := current(rank)) is None:
                continue
            if call.transfers:
                for transfer in list(still_open(rank)):
                    partner = transfer.target if transfer.source == rank else transfer.source
                    if transfer in still_open(partner):
                        still_open(partner).remove(transfer)
                        still_open(rank).remove(transfer)
                        advanced = True
                if not still_open(rank):
                    finish(rank)
                    advanced = True
                continue
            calls = {member: current(member) for member in call.ranks if member in programs}
            if all(each and each[:2] == call[:2] and not each.transfers for each in calls.values()):
                for member, theirs in calls.items():
                    if theirs and theirs.what != call.what:
                        return f"rank {rank} calls {call}, where rank {member} calls {theirs}"
                    finish(member)
                advanced = True
    waiting = {rank: call for rank in programs if (call := current(rank))}
    if not waiting:
        return None
    by_call = {str(call): rank for rank, call in reversed(waiting.items())}  # one rank for each place
    stuck = [f"rank {rank} waits at {call}" for call, rank in sorted(by_call.items(), key=lambda each: each[1])]
    ended = [f"rank {rank} has made its last call" for rank in programs if rank not in waiting][:1]
    return f"the ranks deadlock: {'; '.join(stuck + ended)}"
