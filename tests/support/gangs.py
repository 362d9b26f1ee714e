"""A stand-in for a gang of several workers."""


class ThreadGang:
    """A `Gang` whose workers are threads, since a process can join only one real one."""

    def __init__(self, rank, peers, barrier, store):
        self.rank, self.peers, self.size = rank, peers, len(peers)
        self.ranks = {rank: rank for rank in range(len(peers))}
        self._barrier, self._store = barrier, store

    def barrier(self, name):
        self._barrier.wait(timeout=30)

    def set_key(self, key, value="yes"):
        self._store[key] = value

    def values_under(self, folder):
        return [value for key, value in self._store.copy().items() if key.startswith(f"{folder}/")]
