"""Generate text from a GPT-2 model whose layers are split over the ranks.

    torchrun --nproc-per-node 2 examples/generate_on_two_ranks.py --backend plait

Each rank keeps its share of the attention heads, of the MLP's width and of the vocabulary, so a
token costs two allreduces a layer and one allgather. It needs `pip install transformers`.
"""

import argparse
import copy
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoTokenizer, GPT2LMHeadModel


def share(tensor: Tensor, dim: int) -> Tensor:
    return tensor.detach().tensor_split(dist.get_world_size(), dim)[dist.get_rank()].contiguous()


def summed(partial: Tensor) -> Tensor:
    dist.all_reduce(partial)
    return partial


class SplitLayer:
    """One rank's part of a decoder layer, with its cache of keys and values."""

    def __init__(self, layer: nn.Module) -> None:
        attention, mlp = layer.attn, layer.mlp
        self.first_norm, self.second_norm, self.activation = layer.ln_1, layer.ln_2, mlp.act
        self.head_width = attention.head_dim
        self.qkv = share(attention.c_attn.weight.unflatten(1, (3, -1)), 2).flatten(1)
        self.qkv_bias = share(attention.c_attn.bias.unflatten(0, (3, -1)), 1).flatten()
        self.mix, self.mix_bias = share(attention.c_proj.weight, 0), attention.c_proj.bias
        self.up, self.up_bias = share(mlp.c_fc.weight, 1), share(mlp.c_fc.bias, 0)
        self.down, self.down_bias = share(mlp.c_proj.weight, 0), mlp.c_proj.bias
        self.cache: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        qkv = torch.addmm(self.qkv_bias, self.first_norm(x), self.qkv)
        qkv = qkv.view(len(x), 3, -1, self.head_width).permute(1, 2, 0, 3)
        is_prompt = self.cache is None
        self.cache = qkv[1:] if self.cache is None else torch.cat([self.cache, qkv[1:]], 2)
        heads = F.scaled_dot_product_attention(qkv[0], *self.cache, is_causal=is_prompt)
        x = x + summed(heads.transpose(0, 1).flatten(1) @ self.mix) + self.mix_bias
        hidden = self.activation(torch.addmm(self.up_bias, self.second_norm(x), self.up))
        return x + summed(hidden @ self.down) + self.down_bias


class SplitModel:
    def __init__(self, model: GPT2LMHeadModel) -> None:
        self.trunk = model.transformer
        self.layers = [SplitLayer(layer) for layer in self.trunk.h]
        self.words = share(model.lm_head.weight, 0)
        self.word_numbers = share(torch.arange(model.config.vocab_size), 0)

    def generate(self, prompt: Tensor, length: int) -> list[int]:
        layers = [copy.copy(layer) for layer in self.layers]  # with empty caches
        tokens, unseen = prompt.tolist(), prompt
        for _ in range(length):
            positions = torch.arange(len(tokens) - len(unseen), len(tokens))
            x = self.trunk.wte(unseen) + self.trunk.wpe(positions)
            for layer in layers:
                x = layer(x)
            tokens.append(self.likeliest(self.trunk.ln_f(x[-1])))
            unseen = torch.tensor(tokens[-1:])
        return tokens

    def likeliest(self, state: Tensor) -> int:
        score, index = (self.words @ state).max(0)
        own = torch.tensor([[score, self.word_numbers[index]]], dtype=torch.float64)
        offers = own.new_empty(dist.get_world_size(), 2)
        dist.all_gather(list(offers.split(1)), own)
        return int(offers[offers[:, 0].argmax(), 1])


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="plait", help="plait or gloo")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--prompt", default="The two processes agreed that")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()

    dist.init_process_group(options.backend)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = GPT2LMHeadModel.from_pretrained(options.model).eval()
    if model.config.n_head % dist.get_world_size():
        sys.exit(f"{dist.get_world_size()} ranks cannot share {model.config.n_head} heads")
    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids
    split = SplitModel(model)

    rates = []
    for _ in range(options.repeats):
        dist.barrier()
        start = time.perf_counter()
        tokens = split.generate(prompt[0], options.tokens)
        rates.append(options.tokens / (time.perf_counter() - start))

    if dist.get_rank() == 0:
        print(tokenizer.decode(tokens))
        print(f"{options.backend}: {statistics.median(rates):.1f} tokens a second")
        model.generation_config.eos_token_id = None
        alone = model.generate(prompt, max_new_tokens=options.tokens, do_sample=False)[0].tolist()
        if tokens != alone:
            sys.exit(f"one process gives other tokens: {tokenizer.decode(alone)}")
        print("one process gives the same tokens")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
