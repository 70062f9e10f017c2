"""The measurements of docs/speed.md, the most important first.

A command's $WORDS are filled in by measure.py. Its minutes are for two cores.
"""

from typing import Any, NamedTuple


class Step(NamedTuple):
    command: str
    quick: str = ""  # options that come last, and make it tiny
    labels: dict[str, Any] | None = None  # added to each of its records


class Measurement(NamedTuple):
    minutes: float
    steps: list[Step]


def bench(options: str, variables: str = "", sizes: str = "8,1K,32K,1M,16M,64M") -> list[Step]:
    ops = "allreduce allgather reduce_scatter broadcast alltoall"
    command = f"{variables} plait bench {ops} --sizes {sizes} --rounds 3 {options} --json"
    return [Step(command.strip(), f"--sizes {sizes.split(',')[0]},1M --rounds 1 --iters 2")]


def lab(hosts: str, script: str) -> str:
    return f"python benchmarks/netlab.py --hosts {hosts} -- python benchmarks/{script}"


def line_rate(hosts: str, options: str, variables: str = "", **labels: int) -> Step:
    command = f"{variables} {lab(f'{hosts} --mbit 1000', f'line_rate.py {options}')}"
    return Step(command.strip(), "--bytes 256K --rounds 1", labels)


def multicast(options: str, loss: int) -> Step:
    return line_rate(f"8 --loss {loss}", options, "PLAIT_MULTICAST=auto", loss=loss)


def accuracy(command: str, job: str) -> Step:
    return Step(command, "--ops allgather -b 4K -e 1M -f 256", {"job": job})


def autosharding(command: str, options: str) -> Step:
    command = f"GLIBC_TUNABLES=glibc.malloc.hugetlb=1 {command} {options}"
    return Step(command, "--batch 4x4 --turns 1 --rivals ^TP$")


TWO_RANKS = "plait run -n 2 --bind benchmarks/"
BOTH_ARRAYS = "--arrays ordinary,shared --against $MPIS"
GPT2, LLAMA = "--model distilbert/distilgpt2", "--model HuggingFaceTB/SmolLM2-135M-Instruct"
TOPOLOGIES = "fattree:4x8x2 rails:8x8 mesh:10x10 rails:128x8"

MEASUREMENTS = {
    "two_ranks": Measurement(1.5, bench(f"--limit {BOTH_ARRAYS}")),
    "four_ranks": Measurement(2, bench(f"--ranks 4 {BOTH_ARRAYS}")),
    "tcp": Measurement(2, bench("--against $MPIS", "PLAIT_TRANSPORT=tcp")),
    "torch_calls": Measurement(3, bench("--torch --against gloo")),
    "mpi_calls": Measurement(
        0.5, [Step("$MPIEXEC python benchmarks/mpi_objects.py", "--rounds 1")]
    ),
    "between": Measurement(1.5, bench(BOTH_ARRAYS, sizes="128,4K,128K,384K,4M,8M,32M")),
    "line_rate": Measurement(
        0.7,
        [
            line_rate("4", "--runners plait,clear,gloo", nics=1),
            line_rate(
                "4 --cards 2",
                "--ops allreduce --runners plait,clear",
                "PLAIT_INTERFACE=lab0,lab1",
                nics=2,
            ),
        ],
    ),
    "torch_steps": Measurement(
        4.5,
        [
            Step(
                "python benchmarks/torch_steps.py --ceiling --rounds 5",
                "--rounds 1 --steps 1 --only moe_all_to_all,p2p_ring",
            )
        ],
    ),
    "footprint": Measurement(0.3, [Step(f"{TWO_RANKS}footprint.py", "--calls 100 --groups 10")]),
    "resharding": Measurement(
        1.5,
        [Step(f"python benchmarks/resharding.py --mesh {m}", "--turns 1") for m in ("2", "2x2")],
    ),
    "adasum": Measurement(
        0.4,
        [
            Step(f"python benchmarks/adasum.py --ranks {ranks} --arrays shared", "--mib 1")
            for ranks in (2, 4)
        ],
    ),
    "synthesis": Measurement(
        1,
        [
            Step("python benchmarks/synthesis.py"),
            Step(
                f"python benchmarks/synthesis.py --op allgather --tables {TOPOLOGIES}",
                "--tables fattree:4x8x2",
            ),
        ],
    ),
    "no_peer_memory": Measurement(1.3, bench("--against $MPIS", "PLAIT_PEER_MEMORY=off")),
    "libfabric": Measurement(
        1.5,
        bench("--against $FABRIC_MPIS", "$LIBFABRIC PLAIT_TRANSPORT=tcp PLAIT_NETWORK=libfabric"),
    ),
    "encryption": Measurement(
        0.8, [Step(lab("2", "encryption.py --sizes 1K,1M,64M"), "--sizes 1M --rounds 1")]
    ),
    "multicast": Measurement(
        0.8,
        [
            multicast("--ops broadcast --runners multicast,chain", 0),
            multicast("--ops allgather --runners multicast,ring", 0),
            multicast("--ops broadcast,allgather --runners multicast", 1),
            multicast("--ops broadcast,allgather --runners multicast", 10),
        ],
    ),
    "start_up": Measurement(0.2, [Step("python benchmarks/start_up.py", "--ranks 4")]),
    "growing": Measurement(0.7, [Step("python benchmarks/growing.py", "--ranks 2 --rounds 1")]),
    "threads": Measurement(0.3, [Step("build/release/kernels_benchmark")]),
    "free_threading": Measurement(
        0.3, [Step("$FREE_THREADED benchmarks/free_threading.py --json", "--calls 100")]
    ),
    "torch_small_call": Measurement(0.3, [Step(f"{TWO_RANKS}torch_small_call.py", "--turns 1")]),
    "cost_model": Measurement(
        5,
        [
            accuracy(f"{TWO_RANKS}model_accuracy.py", "2 ranks, shared memory"),
            accuracy(lab("4 --mbit 1000", "model_accuracy.py -e 8M -f 4"), "4 hosts, 1 Gbit/s"),
            accuracy(lab("8 --links $DGX1", "model_accuracy.py -e 2M -f 4"), "8 hosts as a DGX-1"),
        ],
    ),
    "shaped_synthesis": Measurement(
        4,
        [
            Step(
                "python benchmarks/shaped_synthesis.py --networks cube_mesh,islands --bytes 4M "
                "--rounds 3",
                "--networks islands --ops allgather --bytes 64K --rounds 1",
            )
        ],
    ),
    "autosharding": Measurement(
        7,
        [
            autosharding(f"{TWO_RANKS}autosharding.py", f"{GPT2} --batch 8x64 --optimizer sgd"),
            autosharding(
                f"{TWO_RANKS}autosharding.py", f"{LLAMA} --batch 4x128 --optimizer sgd --turns 3"
            ),
            autosharding(
                lab("2 --ranks-per-host 2 --mbit 1000", "autosharding.py --mesh 2x2"),
                f"{GPT2} --batch 4x64 --optimizer adamw --turns 3 --rivals 'TP|HSDP'",
            ),
        ],
    ),
}
