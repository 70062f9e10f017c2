"""Run many short jobs whose ranks just end, and print their exit statuses.

Ranks are forked, which is cheap, and still leave through the interpreter's own shutdown.
"""

import os
import sys
import threading

import numpy as np

import plait


def end_abruptly(turn):
    g = plait.init(timeout=20)
    g.allreduce(np.ones([1, 300_000][turn % 2]))
    if turn % 3 == 1:
        g.split(0).allreduce(np.ones(300_000), async_op=True)
    if turn % 3 == 2:
        threading.Thread(target=g.recv, args=(np.ones(1), 1 - g.rank), daemon=True).start()
    sys.exit(0)


for turn in range(int(sys.argv[1])):
    children = []
    for rank in range(2):
        if (child := os.fork()) == 0:
            os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
            end_abruptly(turn)
        children.append(child)
    print(*(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children), flush=True)
