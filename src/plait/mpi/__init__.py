"""The interface of `mpi4py.MPI`, on plait. Importing it joins the job."""

# ruff: noqa: F401, F403 (it only gathers names)

from typing import TYPE_CHECKING

from plait.mpi import datatypes, environment, errors
from plait.mpi.buffers import Alloc_mem, Free_mem, Get_address, buffer
from plait.mpi.comm import COMM_NULL, Comm, lock_of, private_of
from plait.mpi.constants import *
from plait.mpi.datatypes import *
from plait.mpi.environment import (
    Attach_buffer,
    Detach_buffer,
    Finalize,
    Get_library_version,
    Get_processor_name,
    Get_version,
    Init,
    Init_thread,
    Is_finalized,
    Is_initialized,
    Is_thread_main,
    Query_thread,
    Wtick,
    Wtime,
    get_vendor,
)
from plait.mpi.errors import Get_error_class, Get_error_string
from plait.mpi.graphs import Compute_dims
from plait.mpi.groups import GROUP_EMPTY, GROUP_NULL, Group
from plait.mpi.info import (
    ERRHANDLER_NULL,
    ERRORS_ABORT,
    ERRORS_ARE_FATAL,
    ERRORS_RETURN,
    INFO_ENV,
    INFO_NULL,
    Errhandler,
    Info,
)
from plait.mpi.intracomm import COMM_SELF, COMM_WORLD, Intercomm, Intracomm, private_sides_of
from plait.mpi.messages import MESSAGE_NO_PROC, MESSAGE_NULL, Message
from plait.mpi.operators import (
    BAND,
    BOR,
    BXOR,
    LAND,
    LOR,
    LXOR,
    MAX,
    MAXLOC,
    MIN,
    MINLOC,
    NO_OP,
    OP_NULL,
    PROD,
    REPLACE,
    SUM,
    Op,
)
from plait.mpi.pickling import Pickle, pickle
from plait.mpi.requests import REQUEST_NULL, Prequest, Request
from plait.mpi.status import Status
from plait.mpi.topologies import Cartcomm, Distgraphcomm, Graphcomm, Topocomm

Exception = errors.MPIError
memory = buffer

# Private in mpi4py, but its own `util` and `run`, and many programs, use them.
_typedict = datatypes.BY_CODE
_typecode = datatypes.code_of
_typealign = datatypes.alignment_of
_comm_lock = lock_of
_commctx_intra = private_of
_commctx_inter = private_sides_of
_set_abort_status = environment.abort_at_exit

if not TYPE_CHECKING:
    __all__ = [name for name in dir() if name[0].isupper()] + ["buffer", "get_vendor", "pickle"]

    def __getattr__(name):
        raise errors.Absent(name)


environment.start_unless_put_off()
