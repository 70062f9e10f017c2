"""Form a plait group among Ray actors, and average a gradient in it.

    python examples/ray_actors.py --address auto   # on a node of a running Ray cluster

plait needs a rank, a size, and a key-value store that all ranks reach. Here the store is an actor.
Ray's own calls are in the clear, so a secret does not belong in their arguments. None is needed.
"""

import argparse

import numpy as np
import ray

import plait


@ray.remote(num_cpus=0)
class Keys:
    def __init__(self) -> None:
        self._values: dict[str, bytes | int] = {}

    def host(self) -> str:
        return ray.util.get_node_ip_address()

    def set(self, key: str, value: bytes) -> None:
        self._values[key] = value

    def get(self, key: str) -> bytes:
        return self._values[key]

    def add(self, key: str, amount: int) -> int:
        self._values[key] = self._values.get(key, 0) + amount
        return self._values[key]

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)


class Store:
    """The actor's methods as plain calls."""

    def __init__(self, keys: ray.actor.ActorHandle) -> None:
        self._keys = keys
        # Each rank listens on the address by which it reaches this one.
        self.host = ray.get(keys.host.remote())

    def __getattr__(self, name: str):
        method = getattr(self._keys, name)
        return lambda *arguments: ray.get(method.remote(*arguments))


@ray.remote(num_cpus=0)
class Worker:
    def join(self, keys: ray.actor.ActorHandle, rank: int, size: int) -> None:
        self._group = plait.init(store=Store(keys), rank=rank, size=size)

    def step(self) -> list[float]:
        gradient = np.full(3, float(self._group.rank))
        return self._group.allreduce(gradient, op="avg").tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--address", required=True, help="of the Ray cluster, or auto")
    parser.add_argument("--workers", type=int, default=3)
    options = parser.parse_args()

    ray.init(address=options.address)
    keys, size = Keys.remote(), options.workers
    workers = [Worker.remote() for _ in range(size)]
    ray.get([worker.join.remote(keys, rank, size) for rank, worker in enumerate(workers)])
    for rank, average in enumerate(ray.get([worker.step.remote() for worker in workers])):
        print(f"rank {rank} has {average}")


if __name__ == "__main__":
    main()
