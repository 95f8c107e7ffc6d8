"""The private Transformers and Accelerate APIs that `ReLITTrainer` depends on, as no public equivalent exists."""

import torch
from accelerate import Accelerator
from transformers import TrainingArguments

from relit_hf import ReLITTrainer
from tests.tiny import create_quick_arguments, create_tiny_model, make_lookup_rows


def test_private_n_gpu_disables_data_parallel():
    args = TrainingArguments("out", use_cpu=True, per_device_train_batch_size=4)
    args._n_gpu = 2
    assert (args.n_gpu, args.train_batch_size) == (2, 8)
    trainer = ReLITTrainer(create_tiny_model(), args)
    assert (trainer.args.n_gpu, trainer.args.train_batch_size) == (1, 4)


def test_private_prepared_flag_decides_whether_accelerate_prepares_model_again(monkeypatch):
    accelerator, prepared_models = Accelerator(cpu=True), []
    model = accelerator.prepare(torch.nn.Linear(2, 2))
    monkeypatch.setattr(accelerator, "prepare_model", lambda model, **_: prepared_models.append(model) or model)
    assert model._is_accelerate_prepared
    model._is_accelerate_prepared = False
    accelerator.prepare(model)
    assert prepared_models == [model]


def test_private_train_sampler_hook_is_used_and_receives_each_epoch():
    args = create_quick_arguments("out", max_steps=-1, num_train_epochs=2, validation_share=0)
    trainer, epochs = ReLITTrainer(create_tiny_model(), args, train_dataset=make_lookup_rows(2)), []
    trainer.train_dataset.augment = lambda tree, epoch: epochs.append(epoch) or tree
    trainer.train()
    assert epochs == [0, 0, 1, 1]
