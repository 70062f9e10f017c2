"""JAX's arrays in plait's calls."""

import numpy as np
import pytest

import plait


def test_jax_arrays_are_read_but_never_written(launch):
    def work(g):
        import jax.numpy as jnp

        half = jnp.ones(3, jnp.bfloat16)
        for array in jnp.ones(3), half:
            with pytest.raises(plait.UsageError, match="out="):
                g.allreduce(array)
        total = g.allreduce(half, out=np.empty(3, half.dtype))
        sent = g.broadcast_object({"half": half})["half"]
        return total.tolist(), sent.tolist(), g.allgather(jnp.ones(8)).shape

    assert launch(2).run(work) == [([2] * 3, [1] * 3, (16,))] * 2
