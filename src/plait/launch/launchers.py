"""The launchers that plait knows by their variables, and which of them started this process."""

from __future__ import annotations

import os
from typing import NamedTuple

ALONE = "RANK=0 and WORLD_SIZE=1 to run each process alone"
MAX_SIZE = 1 << 16  # as in a topology


class Launcher(NamedTuple):
    """Its name, and those of its variables. Where it sets no size, MPI or the user must give it."""

    name: str
    rank: str
    size: str = ""
    local_size: str = ""
    step: str = ""
    """What tells one start from another within a job."""


PLAIN = Launcher("", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
# The step's count: SLURM_NTASKS is also set for a batch script that runs alone.
SLURM = Launcher(
    "srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE", "SLURM_STEP_ID"
)
_OPEN_MPI = Launcher(
    "mpiexec",
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "PMIX_NAMESPACE",
)
_MVAPICH = Launcher(
    "mpirun_rsh", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"
)
_PMI = Launcher("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
_PMI_PORT = Launcher("mpiexec -pmi-port", "PMI_ID", "", "MPI_LOCALNRANKS")
_PMIX = Launcher("a PMIx launcher", "PMIX_RANK", step="PMIX_NAMESPACE")
_PALS = Launcher("PALS", "PALS_RANKID", "", "PALS_LOCAL_SIZE", "PALS_APID")
_ALPS = Launcher("aprun", "ALPS_APP_PE", step="ALPS_APP_ID")

# Each list has the inner ones first.
_OF_MPI = (
    _OPEN_MPI,
    _MVAPICH,
    Launcher("poe", "MP_CHILD", "MP_PROCS"),
    Launcher("Platform MPI", "MPI_RANKID", "MPI_NRANKS", "MPI_LOCALNRANKS"),
)
_OF_SCHEDULERS = (
    Launcher("jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_SIZE"),
    Launcher("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    SLURM,
    Launcher("HTCondor", "_CONDOR_PROCNO", "_CONDOR_NPROCS"),
)
# A scheduler's launcher may set these too, for the MPI library's sake.
_IMITATED = (
    _PMI,
    Launcher("mpirun_rsh", "MPIRUN_RANK", "MPIRUN_NPROCS"),
    _PMI_PORT,
    _PALS,
    _PMIX,
    _ALPS,
)


def text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _count(variable: str) -> int:
    return int(value) if (value := text(variable)).isdecimal() else 0


def present() -> list[Launcher]:
    """Those whose variables are set, the innermost first: mpiexec may run under Slurm."""
    own, schedulers, imitated = (
        [each for each in kind if _is_present(each)]
        for kind in (_OF_MPI, _OF_SCHEDULERS, _IMITATED)
    )
    inner = [each for each in imitated if schedulers and _runs_within(each, schedulers[0])]
    return [*own, *inner, *schedulers, *(each for each in imitated if each not in inner)]


def _is_present(launcher: Launcher) -> bool:
    if launcher is SLURM:  # a batch script is task 0 of no step
        return bool(text(SLURM.size) or _count(SLURM.rank))
    # Some sizes are also settings, which a batch script exports before it starts any rank.
    return bool(text(launcher.rank) or (launcher in (_OPEN_MPI, _PMI) and text(launcher.size)))


def _runs_within(launcher: Launcher, scheduler: Launcher) -> bool:
    """Whether it is a launcher in its own right, of which the scheduler started the daemons."""
    if launcher in (_PMI, _PMI_PORT) and text(launcher.local_size):
        return True  # only Hydra sets this one
    if launcher is _PMIX and scheduler is SLURM and text(_PMIX.step):
        return not text(_PMIX.step).startswith("slurm.")
    if max(_count(launcher.size), _count(launcher.local_size)) > _count(scheduler.size) > 0:
        return True
    return not launcher.size and text(launcher.rank) != text(scheduler.rank)


def remote_shell() -> str:
    """Name the tool, if one started copies of this program without giving them ranks."""
    if text("LSF_PM_TASKID"):
        return "blaunch"
    return "pbsdsh" if text("PBS_TASKNUM") not in ("", "1") else ""  # 1 is the batch script


_JOB_VARIABLES = (
    "SLURM_JOB_ID",
    "PBS_JOBID",
    "LSB_JOBID",
    "LSB_JOBINDEX",
    "FLUX_JOB_ID",
    "COBALT_JOBID",
    "OAR_JOB_ID",
    "TORCHELASTIC_RUN_ID",
)


def job_ids() -> dict[str, str]:
    """The variables that name the job to which this process belongs."""
    # Grid Engine's name is too common to mean anything elsewhere.
    names = _JOB_VARIABLES + (("JOB_ID", "SGE_TASK_ID") if text("SGE_TASK_ID") else ())
    ids = {name: text(name) for name in names if text(name)}
    if "SLURM_JOB_ID" in ids:
        ids["SLURM_JOB_ID"] = slurm_job(ids["SLURM_JOB_ID"])
    return ids


def slurm_job(own: str) -> str:
    """Each part of a heterogeneous job has an id of its own. The first part's stands for all."""
    prefix = "SLURM_JOB_ID_HET_GROUP_"
    parts = [text(name) for name in os.environ if name.startswith(prefix)]
    # A job that was submitted from within such a job inherits its list.
    return (own in parts and text(f"{prefix}0")) or own


def step_ids(rank: int, size: int) -> dict[str, str]:
    """The variables that name the step, where that step is the whole group."""
    return {
        each.step: text(each.step)
        for each in present()
        if text(each.step) and text(each.rank) == str(rank) and text(each.size) in ("", str(size))
    }
