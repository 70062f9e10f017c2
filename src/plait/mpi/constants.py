"""MPI's named numbers. Programs may depend on the names only; most values are MPICH's."""

from typing import Final

ANY_SOURCE: Final = -2
ANY_TAG: Final = -1
PROC_NULL: Final = -1
ROOT: Final = -3
UNDEFINED: Final = -32766

IDENT, CONGRUENT, SIMILAR, UNEQUAL = range(4)
GRAPH, CART, DIST_GRAPH = range(1, 4)
THREAD_SINGLE, THREAD_FUNNELED, THREAD_SERIALIZED, THREAD_MULTIPLE = range(4)
COMM_TYPE_SHARED: Final = 1
ORDER_C: Final = 56
ORDER_F = ORDER_FORTRAN = 57
BSEND_OVERHEAD: Final = 96
MAX_PROCESSOR_NAME: Final = 128
VERSION, SUBVERSION = 3, 1

COMBINER_NAMED, COMBINER_DUP, COMBINER_CONTIGUOUS, COMBINER_VECTOR, COMBINER_HVECTOR = range(5)
COMBINER_INDEXED, COMBINER_HINDEXED, COMBINER_INDEXED_BLOCK, COMBINER_HINDEXED_BLOCK = range(5, 9)
COMBINER_STRUCT, COMBINER_SUBARRAY, COMBINER_RESIZED, COMBINER_VALUE_INDEX = range(9, 13)
COMBINER_DARRAY, COMBINER_F90_INTEGER, COMBINER_F90_REAL, COMBINER_F90_COMPLEX = range(13, 17)

KEYVAL_INVALID, TAG_UB, IO, WTIME_IS_GLOBAL, UNIVERSE_SIZE, APPNUM = range(6)

SUCCESS, ERR_BUFFER, ERR_COUNT, ERR_TYPE, ERR_TAG, ERR_COMM, ERR_RANK, ERR_ROOT = range(8)
ERR_GROUP, ERR_OP, ERR_TOPOLOGY, ERR_DIMS, ERR_ARG, ERR_UNKNOWN, ERR_TRUNCATE = range(8, 15)
ERR_OTHER, ERR_INTERN, ERR_IN_STATUS, ERR_PENDING, ERR_REQUEST = range(15, 20)
ERR_INFO: Final = 28
ERR_NOT_SAME: Final = 35
ERR_UNSUPPORTED_OPERATION: Final = 44
ERR_KEYVAL: Final = 48
ERR_PROC_FAILED: Final = 101


class Marker(int):
    """Stands where a buffer or a list of weights would. It is told by its identity."""

    name: str

    def __new__(cls, value: int, name: str) -> "Marker":
        marker = super().__new__(cls, value)
        marker.name = name
        return marker

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name


BOTTOM: Final = Marker(0, "BOTTOM")
IN_PLACE: Final = Marker(-1, "IN_PLACE")
UNWEIGHTED: Final = Marker(-2, "UNWEIGHTED")
WEIGHTS_EMPTY: Final = Marker(-3, "WEIGHTS_EMPTY")
BUFFER_AUTOMATIC: Final = Marker(-4, "BUFFER_AUTOMATIC")
