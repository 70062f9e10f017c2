"""The example that fine-tunes a model, on a tiny one."""

import contextlib
import io
import math
import re
import runpy
import string
import sys
from pathlib import Path

import pytest
import torch
from support.job import Job

EXAMPLE = Path(__file__).parents[2] / "examples" / "adasum_fine_tuning.py"


@pytest.mark.processes
def test_fine_tuning(tmp_path):
    import matplotlib.figure  # noqa: F401  (once, for all forked ranks)
    from transformers import BertConfig, BertModel, BertTokenizer

    pieces = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces]
    BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    torch.manual_seed(0)
    config = BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    BertModel(config).save_pretrained(tmp_path)
    main, plot = runpy.run_path(str(EXAMPLE))["main"], tmp_path / "plot.png"
    main.__globals__.update(MODULES=["bisect", "heapq", "queue"], RATES={"SGD": [math.inf, 1]})
    main.__globals__.update(HELD_OUT=5, BATCH=1)

    def work(_):
        torch.set_num_threads(1)
        sys.argv = ["", "--model", str(tmp_path), "--steps", "2", "--plot", str(plot)]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            main()
        return output.getvalue()

    with Job(2, start="fork", join=False) as job:
        output = "".join(job.run(work))
    # The sweep passes over the rate that diverges.
    curves = {n: c.split(", ") for n, c in re.findall(r"^SGD at 1, (.*): (.*)$", output, re.M)}
    assert list(curves) == ["sum", "avg", "adasum", "one worker"], output
    starts, _, ends = zip(*curves.values(), strict=True)
    assert len(set(starts)) == 1 and len(set(ends)) == 4 and "nan" not in ends, output
    assert plot.read_bytes().startswith(b"\x89PNG")
