from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, Final, TypeVar

import numpy as np
from numpy.typing import NDArray

from plait.schedule.steps import UnrolledStep

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Span = tuple[str, int, float, float, int, int, int]

KINDS: tuple[str, ...]
OPERATORS: tuple[str, ...]
NETWORKS: tuple[str, ...]
MAX_FRAME_BYTES: int
DATAGRAM_TAG_BYTES: int
DATAGRAM_HEADER_BYTES: int
KERNELS: str

class CopyMethod(Enum):
    memcpy: Final = 0
    vector_loop: Final = 1
    interleaved: Final = 2
    non_temporal: Final = 3
    interleaved_non_temporal: Final = 4

class TrialPattern(Enum):
    mapped: Final = 0
    peer_read: Final = 1
    staged: Final = 2
    allreduce: Final = 3

def set_cpu_profile(uncached: CopyMethod, cached: CopyMethod, copies_after: bool, /) -> None: ...
def trial_memory_bytes(array_bytes: int, /) -> int: ...
def time_trial(
    memory: NDArray[np.uint8],
    cores: Sequence[int],
    runs: int,
    timeout: float,
    pattern: TrialPattern,
    array_bytes: int,
    slice_bytes: int,
    skew: int,
    staging_copy: CopyMethod,
    output_copy: CopyMethod,
    copies_after_reducing: bool,
    /,
) -> float: ...

class DType:
    @property
    def precision(self) -> int: ...
    def reduces_with(self, op: int, /) -> bool: ...

class Program:
    def __init__(
        self,
        name: str,
        digest: int,
        phases: Sequence[Sequence[Sequence[UnrolledStep]]],
        parts: int,
        scratch_chunks: int,
        slice_bytes: int,
        zero_copy_from_bytes: int,
        shared_from_bytes: int,
        uncached_from_bytes: int,
        rounds_once: bool,
        keeps_scratch: bool,
        divisor: int,
        zero_copy: bool,
        zero_copy_in_place: bool,
        window: int = 1,
    ) -> None: ...
    def with_multicast(self, channel: int, window: int, fallback: Program) -> Program: ...

class TlsSession:
    @staticmethod
    def client(key_name: str, key: bytes, /) -> TlsSession: ...
    @staticmethod
    def server(find_key: Callable[[bytes], bytes | None], /) -> TlsSession: ...
    def decrypt(self, records: bytes, /) -> bytes: ...
    def encrypt(self, plaintext: bytes, /) -> bytes: ...
    @property
    def is_established(self) -> bool: ...
    @property
    def has_failed(self) -> bool: ...

class Door:
    def __init__(
        self, number: int, socket_name: str, ip: str, admits_own_user: bool, /
    ) -> None: ...
    @property
    def port(self) -> int: ...
    def add_key(self, name: str, key: bytes, /) -> None: ...
    def add_job(
        self, key_name: str, key: bytes, directory: bytes, endpoint: Endpoint, /
    ) -> None: ...
    def remove_job(self, key_name: str, /) -> None: ...
    def take_newcomer(self, timeout: float, /) -> tuple[int, TlsSession | None] | None: ...
    def close(self) -> None: ...

class Listeners:
    def __init__(self, socket_name: str, ip: str, /) -> None: ...
    @property
    def port(self) -> int: ...
    def close(self) -> None: ...

class Endpoint:
    def __init__(
        self,
        listeners: Listeners,
        rank: int,
        key: bytes,
        peers: Sequence[tuple[str, str, str, int, bool]],
        peer_memory: bool,
        crowded: bool,
        throttled: bool,
        trace: bool,
        network: str,
        threads: int,
        advice: str,
    ) -> None: ...
    @property
    def inherited_by_fork(self) -> bool: ...
    def leave(self, limit: float, is_normal: bool) -> None: ...
    def close(self) -> None: ...
    def close_at_exit(self) -> None: ...
    def take_trace(self) -> tuple[list[_Span], int]: ...

class Operation:
    def done(self) -> bool: ...
    def wait(self, limit: float | None) -> bool: ...
    def wait_passively(self, limit: float, /) -> bool: ...
    def drop(self) -> None: ...
    def start_timeout(self) -> None: ...
    def awaited_ranks(self) -> list[int]: ...
    def source(self) -> int: ...

class Communicator:
    def __init__(
        self, endpoint: Endpoint, id: int, rank: int, members: Sequence[int], timeout: float, /
    ) -> None: ...
    @property
    def collectives(self) -> int: ...
    @property
    def has_requests(self) -> bool: ...
    def set_timeout(self, seconds: float, /) -> None: ...
    def loosen_receives(self) -> None: ...
    def add_route(
        self,
        kind: int,
        precision: int,
        root: int,
        least: int,
        most: int,
        program: Program,
        name: str,
        takes_uneven: bool,
        /,
    ) -> None: ...
    def route_uneven_alltoall(self, program: Program, /) -> None: ...
    def raise_unreported(self, at_exit: bool) -> None: ...
    def skip_collective(self, reason: str, /) -> None: ...
    def abort(self, ranks: Sequence[int], cause: str, /) -> None: ...
    def close(self, finish: bool, /) -> None: ...
    def departed(self) -> list[int]: ...
    def stats(self, network: str, /) -> tuple[dict[str, Any], dict[str, int], int | None]: ...

def start_collective(
    communicator: Communicator,
    kind: int,
    program: Program,
    inputs: tuple[NDArray[Any], ...],
    outputs: tuple[NDArray[Any], ...],
    dtype: DType,
    count: int,
    shape: Sequence[int] | int,
    op: int,
    root: int,
    detail: str,
    offsets: Sequence[Sequence[int]] | None,
    detail_hash: int,
    balance: int,
    timeout: float | None,
    is_async: bool,
) -> Operation: ...
def start_message(
    communicator: Communicator,
    kind: int,
    arrays: tuple[NDArray[Any], ...],
    dtype: DType,
    count: int,
    shape: Sequence[int] | int,
    peer: int | None,
    tag: int,
    timeout: float | None,
    is_async: bool,
) -> Operation: ...
def start_multicast(
    communicator: Communicator,
    group: int,
    key: bytes | None,
    datagram_bytes: int,
    batch: int,
    sender: int | None,
    receiver: int | None,
    is_source: Sequence[bool],
    required: bool,
) -> None: ...
def prefer_openssl(path: str, /) -> None: ...
def load_openssl() -> str: ...
def seal_once(key: bytes, message: bytes, /) -> bytes: ...
def unseal(key: bytes, sealed: bytes, /) -> bytes | None: ...
def fail_at_exit() -> None: ...
def segment_bytes(ranks_on_host: int, /) -> int: ...
def register_dtype(
    dtype: np.dtype[Any], name: str, field_ranges: Sequence[tuple[int, int]], /
) -> DType: ...
def enable_pins(storage_type: type, storage_at: Callable[..., Any], cpu: object, /) -> None: ...
def is_writable(address: int, /) -> bool: ...
def open_capsule(
    capsule: object, /
) -> tuple[int, tuple[int, int, int], list[int], list[int], bool, object]: ...
def register_tensor(
    tensor_type: type, exchange_api: object, torch_dtype: object, dtype: DType, /
) -> None: ...
def count_terms(counts: Sequence[int], /) -> tuple[str, int]: ...
def map_host_memory(descriptor: int, size: int, /) -> NDArray[np.uint8]: ...
def exchange_terms(
    rank: int, sent: Sequence[int], received: Sequence[int], /
) -> tuple[str, int, int]: ...
def array_at(
    address: int,
    dtype: np.dtype[Any],
    shape: Sequence[int],
    strides: Sequence[int],
    owner: object,
    /,
) -> NDArray[Any]: ...
def make_shared(make: Callable[[], NDArray[Any]], is_scratch: bool = False) -> NDArray[Any]: ...
def wants_shared_result(source: NDArray[Any], nbytes: int, /) -> bool: ...
def advise_huge_pages(array: NDArray[Any], /) -> None: ...
def lie_apart(arrays: tuple[NDArray[Any], ...], /) -> bool: ...
def subclass_of_same_layout(mixin: type, base: type, /) -> Any: ...
def fast_path(kind: int, general: _Function, /) -> _Function: ...
