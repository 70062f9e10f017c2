"""Generating with a model that transformers splits over the ranks. Nothing here names plait.

    PLAIT_REPLACE=gloo torchrun --nproc-per-node 3 examples/frameworks/with_tp_plan.py

The number of ranks must divide the model's key-value heads, of which SmolLM2-135M has three.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(options.model, tp_plan="auto", dtype=torch.float32)
    prompt, length = torch.arange(10, 18)[None], options.tokens
    rates = []
    for _ in range(options.repeats):
        start = time.perf_counter()
        tokens = model.generate(
            prompt, min_new_tokens=length, max_new_tokens=length, do_sample=False
        )
        rates.append(length / (time.perf_counter() - start))
    with torch.no_grad():
        logits = model(tokens).logits.double().abs().sum().item()
    if dist.get_rank() == 0:
        print("result:", logits, *tokens[0].tolist())
        print(f"{statistics.median(rates):.2f} tokens a second")
    dist.destroy_process_group()
