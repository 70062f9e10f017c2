"""An eager loop takes its first gradient before the optimizer has made the variables equal."""

import keras
from support.job import Job

from plait.keras import AdasumOptimizer


def first_step(g, starts):
    variable = keras.Variable([starts[g.rank], 1.0])
    gradient = keras.ops.convert_to_tensor([1.0 - g.rank, float(g.rank)])
    AdasumOptimizer(keras.optimizers.SGD(1.0), g).apply([gradient], [variable])
    return keras.ops.convert_to_numpy(variable).tolist()


with Job(2, start="fork") as job:
    print(job.run(first_step, [5.0, 5.0]), job.run(first_step, [5.0, 9.0]))
