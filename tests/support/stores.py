"""Stand-ins for the two sides of a rendezvous."""

import fcntl
import os
import time

from plait.launch.roster import Hello


class Rank:
    def __init__(self, rank, size, *, secret="", timeout=20.0, master=None, whose=(), **terms):
        self.rank, self.size, self.secret, self.terms = rank, size, secret, terms
        self.whose = dict(whose)  # its job, place and user
        self.deadline, self.master = time.monotonic() + timeout, master

    def hello(self, master):
        patience = max(0.0, self.deadline - time.monotonic())
        who = self.rank, self.size, "here", os.getpid(), self.terms
        card = b"card %d" % self.rank
        return Hello(*who, self.master or master, patience, card, **self.whose)


class FolderStore:
    """A store that has no address, and counts the operations that change it."""

    def __init__(self, folder):
        self._folder, self.writes = folder, 0

    def _path(self, key):
        return self._folder / key.replace("/", "-")

    def set(self, key, value):
        self.writes += 1
        (draft := self._folder / str(os.getpid())).write_bytes(value)
        draft.replace(self._path(key))

    def get(self, key):
        return self._path(key).read_bytes()

    def add(self, key, amount):
        self.writes += amount != 0
        with self._path(key).open("ab") as tally:
            fcntl.flock(tally, fcntl.LOCK_EX)
            tally.write(b"." * amount)
            return tally.seek(0, os.SEEK_END)

    def check(self, keys):
        return all(self._path(key).exists() for key in keys)
