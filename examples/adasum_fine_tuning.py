"""Fine-tune a pretrained model at one worker's learning rate: by sum, average and Adasum.

    plait run -n 8 examples/adasum_fine_tuning.py --plot fine-tuning.png

The top two layers of all-MiniLM-L6-v2 learn which module of Python's standard library a docstring
is from. For each optimizer, a sweep on one worker first picks the rate. It needs transformers and
Matplotlib. The docstrings are those of the running Python, by its authors, under the PSF License.
"""

import argparse
import ast
import copy
import math
import sysconfig
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import plait.torch

MODULES = [
    *("asyncio", "email", "http", "importlib", "inspect", "ipaddress", "logging", "mailbox"),
    *("multiprocessing", "tarfile", "tkinter", "turtle", "typing", "unittest", "urllib", "xml"),
]
RATES = {"SGD": [0.0125 * 2**k for k in range(8)], "AdamW": [5e-5 * 2**k for k in range(8)]}
BATCH, TOKENS, HELD_OUT, TRAINED_LAYERS, EVALUATIONS = 8, 24, 384, 2, 5
DOCUMENTED = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def docstrings() -> dict[str, int]:
    """Each first paragraph, with its module's number."""
    library, found = Path(sysconfig.get_path("stdlib")), {}
    for label, module in enumerate(MODULES):
        files = [*library.glob(f"{module}.py"), *library.glob(f"{module}/**/*.py")]
        for file in sorted(f for f in files if "test" not in f.relative_to(library).parts):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, DOCUMENTED) and (text := ast.get_docstring(node)):
                    found.setdefault(text.split("\n\n")[0], label)
    return found


class Task:
    def __init__(self, name: str, steps: int) -> None:
        self.steps = steps
        self.evaluated = sorted({steps * k // EVALUATIONS for k in range(EVALUATIONS + 1)})
        torch.manual_seed(0)
        self.model = AutoModelForSequenceClassification.from_pretrained(
            name, num_labels=len(MODULES)
        )
        self.model.base_model.embeddings.requires_grad_(False)
        self.model.base_model.encoder.layer[:-TRAINED_LAYERS].requires_grad_(False)
        labels = docstrings()
        tokens = AutoTokenizer.from_pretrained(name)(
            list(labels), max_length=TOKENS, truncation=True, padding=True
        )
        # Texts that are cut to the same tokens count once, so that none is trained on and held out.
        rows = torch.tensor(list({tuple(t): i for i, t in enumerate(tokens.input_ids)}.values()))
        self.data = {
            k: torch.tensor(v) for k, v in {**tokens, "labels": [*labels.values()]}.items()
        }
        shuffled = rows[torch.randperm(len(rows))]
        self.held_out, self.training = shuffled[:HELD_OUT], shuffled[HELD_OUT:]

    def loss(self, model: torch.nn.Module, rows: torch.Tensor) -> torch.Tensor:
        return model(**{name: column[rows] for name, column in self.data.items()}).loss

    @torch.no_grad()
    def held_out_loss(self, model: torch.nn.Module, *, together: bool) -> float:
        rank, size = (dist.get_rank(), dist.get_world_size()) if together else (0, 1)
        own = self.held_out[rank::size]
        total = sum(self.loss(model.eval(), rows) * len(rows) for rows in own.split(16))
        if together:
            dist.all_reduce(total)
        return total.item() / len(self.held_out)

    def train(self, kind: str, rate: float, op: str | None, evaluated: list[int]) -> list[float]:
        """The held-out loss after the steps `evaluated`. Without an `op`, this rank is alone."""
        model = copy.deepcopy(self.model)
        parameters = [p for p in model.parameters() if p.requires_grad]
        optimizer = getattr(torch.optim, kind)(parameters, lr=rate)
        if op == "adasum":
            optimizer = plait.torch.AdasumOptimizer(optimizer)
        torch.manual_seed(1 + (dist.get_rank() if op else 0))  # for batches and dropout
        losses = []
        for step in range(self.steps + 1):
            if step > 0:
                optimizer.zero_grad()
                rows = self.training[torch.randint(len(self.training), [BATCH])]
                self.loss(model.train(), rows).backward()
                for parameter in parameters if op in ("sum", "avg") else ():
                    dist.all_reduce(parameter.grad, getattr(dist.ReduceOp, op.upper()))
                optimizer.step()
            if step in evaluated:
                losses.append(self.held_out_loss(model, together=op is not None))
        return losses

    def best_rate(self, kind: str) -> float:
        """The ranks share out the rates, and each trains alone."""
        rates, losses = RATES[kind], torch.zeros(len(RATES[kind]))
        for at in range(dist.get_rank(), len(rates), dist.get_world_size()):
            [losses[at]] = self.train(kind, rates[at], None, [self.steps])
        dist.all_reduce(losses)
        report(f"{kind}, sweep", *map("{:g}: {:.3f}".format, rates, losses))
        return rates[losses.nan_to_num(math.inf).argmin()]


def report(title: str, *figures: str) -> None:
    if dist.get_rank() == 0:
        print(f"{title}: {', '.join(figures)}", flush=True)


def plot(steps: list[int], results: dict[str, dict[str, list[float]]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for panel, (title, curves) in zip(panels, results.items(), strict=True):
        for (name, losses), style in zip(curves.items(), ("o--", ".-", ".-", "k:"), strict=True):
            panel.plot(steps, losses, style, label=f"{name}, ends at {losses[-1]:.2f}")
        # A run that diverges leaves the panel, so that the others can still be told apart.
        panel.set(xlabel="step", title=title, ylim=(0, 1.5 * math.log(len(MODULES))))
        panel.legend(loc="upper right")
    panels[0].set(ylabel="held-out loss")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--plot", default="fine-tuning.png")
    options = parser.parse_args()

    dist.init_process_group("plait")
    task, results = Task(options.model, options.steps), {}
    report("docstrings", f"{len(task.training)} for training", f"{len(task.held_out)} held out")
    for kind in RATES:
        rate = task.best_rate(kind)
        curves = {op: task.train(kind, rate, op, task.evaluated) for op in ("sum", "avg", "adasum")}
        if dist.get_rank() == 0:
            curves["one worker"] = task.train(kind, rate, None, task.evaluated)
        for name, losses in curves.items():
            report(f"{kind} at {rate:g}, {name}", *map("{:.3f}".format, losses))
        results[f"{kind} at the rate {rate:g}, {dist.get_world_size()} ranks"] = curves
    if dist.get_rank() == 0:
        plot(task.evaluated, results, options.plot)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
