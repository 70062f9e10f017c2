"""Train a small network on 16 ranks at one worker's learning rate: by sum, average and Adasum.

    python examples/adasum_digits.py --plot digits.png

It needs scikit-learn and Matplotlib. The digits are those of Alpaydin and Kaynak, from the UCI
repository, as scikit-learn ships them.
"""

import argparse

import numpy as np

import plait

OPS = ("sum", "avg", "adasum")
TRAINING_IMAGES, BATCH, EPOCHS, RATE = 1280, 8, 10, 0.1


def forward(weights: list[np.ndarray], x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    hidden = np.maximum(x @ weights[0] + weights[1], 0)
    return hidden, hidden @ weights[2] + weights[3]


def gradients(weights: list[np.ndarray], x: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Of the mean cross-entropy."""
    hidden, scores = forward(weights, x)
    error = np.exp(scores - scores.max(1, keepdims=True))
    error /= error.sum(1, keepdims=True)
    error[np.arange(len(x)), labels] -= 1
    error /= len(x)
    back = error @ weights[2].T * (hidden > 0)
    return [x.T @ back, back.sum(0), hidden.T @ error, error.sum(0)]


def train(
    g: plait.Group, op: str, seed: int, images: np.ndarray, labels: np.ndarray
) -> list[float]:
    """The test accuracy in percent after each epoch."""
    rng = np.random.default_rng(seed)
    weights = [rng.uniform(-1 / 8, 1 / 8, s).astype("f4") for s in ((64, 64), 64, (64, 10), 10)]
    accuracies = []
    for _ in range(EPOCHS):
        order = rng.permutation(TRAINING_IMAGES)
        batches = order[: len(order) - len(order) % (g.size * BATCH)].reshape(-1, g.size, BATCH)
        for own in batches[:, g.rank]:
            combined = g.allreduce(gradients(weights, images[own], labels[own]), op=op)
            for weight, gradient in zip(weights, combined, strict=True):
                weight -= RATE * gradient
        guesses = forward(weights, images[TRAINING_IMAGES:])[1].argmax(1)
        accuracies.append(100 * float(np.mean(guesses == labels[TRAINING_IMAGES:])))
    return accuracies


def work(
    g: plait.Group, seeds: int, images: np.ndarray, labels: np.ndarray
) -> dict[str, np.ndarray]:
    with np.errstate(all="ignore"):  # the sum may diverge
        return {op: np.array([train(g, op, s, images, labels) for s in range(seeds)]) for op in OPS}


def main() -> None:
    from matplotlib.figure import Figure
    from sklearn.datasets import load_digits

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=16)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--plot", default="digits.png")
    options = parser.parse_args()

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.data))
    data = (digits.data[order] / 16).astype("f4"), digits.target[order]
    curves = plait.spawn(work, options.ranks, options.seeds, *data)[0]

    figure = Figure(figsize=(6, 4), layout="constrained")
    panel, epochs = figure.subplots(), range(1, EPOCHS + 1)
    for op, runs in curves.items():
        print(f"{op}: {runs[:, -1].mean():.1f} ± {runs[:, -1].std():.1f} %")
        panel.plot(epochs, runs.mean(0), label=op)
        panel.fill_between(epochs, runs.min(0), runs.max(0), alpha=0.15)
    title = f"{options.ranks} ranks at the rate {RATE}: mean and range of {options.seeds} seeds"
    panel.set(xlabel="epoch", ylabel="test accuracy, %", title=title)
    panel.legend()
    figure.savefig(options.plot)


if __name__ == "__main__":
    main()
