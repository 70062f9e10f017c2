"""A tiny GPT-2 under the Trainer of transformers. Nothing here names plait.

PLAIT_REPLACE=gloo torchrun --nproc-per-node 2 examples/frameworks/with_trainer.py
"""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

if __name__ == "__main__":
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=1000, n_positions=16, n_embd=64, n_layer=2, n_head=2)
    texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, (30, 16))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            ddp_backend="gloo",
            max_steps=5,
            per_device_train_batch_size=4,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=texts)
        training_loss = trainer.train().training_loss
        loss = trainer.evaluate(texts)["eval_loss"]
    if trainer.is_world_process_zero():
        weights = sum(p.double().abs().sum().item() for p in trainer.model.parameters())
        print("result:", training_loss, loss, weights)
