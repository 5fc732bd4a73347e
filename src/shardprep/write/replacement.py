"""Replaces finished shards, which stay loadable until their successor is whole.

The successor is written as a folder of its own, in SUCCESSOR. Then comes the switch:

1. The old manifest goes. From here on, `open_location` gives readers the successor.
2. The other old files go, all before any new one comes, so the top never holds two splits.
3. The new files are linked or copied to the top, and their manifest last. Readers are back there.
4. The successor's folder goes.

A record in that folder lets any later run finish the switch, whatever its own job.
"""

import os
from contextlib import suppress
from functools import cached_property

import msgspec

from shardprep.base import limits
from shardprep.base.file_names import JOURNAL, MANIFEST, SUCCESSOR
from shardprep.base.messages import byte_progress, say
from shardprep.base.workers import Workers
from shardprep.storage.destination import Destination
from shardprep.storage.location import is_inside
from shardprep.write.job import Job
from shardprep.write.journal import Claim, read_claim, read_record, require_claim, taken_over
from shardprep.write.takeover import replaceable, room_for, staged_files

_SWITCH = f"{JOURNAL}.switch"
_CONFIG = "config.json"  # without it, no engine that reads the top by itself will start
_COPIES_AT_ONCE = 8


class _Switch(msgspec.Struct, frozen=True):
    claim: str  # its checksum
    old: list[str]  # empty once they are gone
    new: list[str]
    closing: str
    turn: str = ""  # new with each run, so that where there are no locks the earlier one stops


class Successor:
    def __init__(self, destination: Destination) -> None:
        self._top, self._was_there = destination, bool(staged_files(destination))
        self._record = b""  # as this run last wrote it

    @cached_property
    def folder(self) -> Destination:
        return self._top.subfolder(SUCCESSOR)

    def earlier_claim(self) -> Claim | None:
        return read_claim(self.folder) if self._was_there else None

    def begin(self, job: Job, force: bool) -> bool:
        """Make room for the job beside the old files. True if an earlier attempt is resumed."""
        old, earlier = replaceable(job, self._top, force), read_claim(self.folder)
        staged = staged_files(self._top)
        self._top.require_room(room_for(job, self._top), reclaimed=staged, replaced=old)
        say(f"The new files go to {self.folder.label}, and replace the old ones once whole.")
        if earlier:
            self.folder.drop_uploads(earlier.files)
        if earlier == job.claim:
            return True
        if staged:
            # Its writer records a switch and then looks at the claim, so one of the two stops.
            self.folder.put(JOURNAL, Claim.to_remove(earlier.files if earlier else []).to_bytes())
            if self._read_switch():
                raise taken_over(self._top)
            self._clear(but=JOURNAL)
        self.folder.put(JOURNAL, job.claim.to_bytes())
        return False

    def switch(self, job: Job) -> None:
        """Once the job's files are whole."""
        old = replaceable(job, self._top, force=True)  # again, since hours may have passed
        new = [*job.layout.file_names(job.plan), *job.side_files]
        switch = _Switch(job.claim.checksum(), [MANIFEST, *old], new, job.closing_name)
        self._take_turn(switch)
        require_claim(self.folder, job.claim)
        self._carry_out(switch)

    def finish_switch(self) -> str | None:
        """One that was interrupted. Returns the checksum of the claim whose files are now there."""
        if not self._was_there or (switch := self._read_switch()) is None:
            return None
        names = [*switch.new, switch.closing]
        if not switch.old and self._top.has(switch.closing):
            self._take_turn(switch)
            self._tidy()
        elif self._top.has(MANIFEST) or not {*names} <= {*self.folder.every_name()}:
            self.folder.remove([_SWITCH])  # it had not begun, or can't go on
            return None
        else:
            say(f"Finishing the interrupted replacement of the files in {self._top.label}.")
            self._take_turn(switch)
            self._top.drop_uploads(names)
            self._carry_out(switch)
        return switch.claim

    def _carry_out(self, switch: _Switch) -> None:
        if switch.old:
            owned = [*switch.old, *switch.new, switch.closing]
            self._top.put(JOURNAL, Claim.to_remove(owned).to_bytes())
            for names in ([MANIFEST], {_CONFIG} & {*switch.old}, switch.old):
                self._require_turn()
                self._top.remove(names)
            self._require_turn()
            self._take_turn(msgspec.structs.replace(switch, old=[]))
        self._bring_up(switch.new)
        closing = self.folder.read(switch.closing, limits.JSON_BYTES)
        self._require_turn()
        self._top.put(switch.closing, closing)
        self._tidy()

    def _bring_up(self, names: list[str]) -> None:
        top, present = self._top, {*self._top.every_name()}
        sizes = {name: self.folder.size(name) for name in names}

        def copy(name: str) -> None:
            self._require_turn()
            if name not in present or top.size(name) != sizes[name]:
                top.copy(f"{SUCCESSOR}/{name}", name)
            advance(sizes[name])

        with byte_progress("Replacing", sum(sizes.values())) as advance:
            Workers[str](_COPIES_AT_ONCE).run(copy, [name for name in names if name != _CONFIG])
            copy(_CONFIG)

    def _tidy(self) -> None:
        """The record goes last: till then no run writes to these files, which may be links."""
        self._require_turn()
        self._top.remove([JOURNAL])
        self._clear(but=_SWITCH)
        self._top.remove([f"{SUCCESSOR}/{_SWITCH}"])

    def _clear(self, but: str) -> None:
        self.folder.remove([MANIFEST])
        self.folder.remove({*self.folder.every_name()} - {but})

    def _read_switch(self) -> _Switch | None:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            switch = msgspec.json.decode(read_record(self.folder, _SWITCH), type=_Switch)
            if all(map(is_inside, [*switch.old, *switch.new, switch.closing])):
                return switch if _CONFIG in switch.new else None
        return None

    def _take_turn(self, switch: _Switch) -> None:
        turn = os.urandom(8).hex()
        self._record = msgspec.json.encode(msgspec.structs.replace(switch, turn=turn))
        self.folder.put(_SWITCH, self._record)

    def _require_turn(self) -> None:
        if read_record(self.folder, _SWITCH) != self._record:
            raise taken_over(self._top)
