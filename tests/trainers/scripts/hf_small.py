"""A Trainer script that knows nothing of gpufleet. $OPTIONS changes its arguments."""

import json
import os

import torch
from transformers import EarlyStoppingCallback, Trainer, TrainingArguments, set_seed


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = [torch.nn.Linear(4, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 1)]
        self.net = torch.nn.Sequential(*layers)

    def forward(self, x, labels):
        logits = self.net(x).squeeze(-1)
        return {"loss": ((logits - labels) ** 2).mean(), "logits": logits}


def rows(count, slope):
    return [{"x": x, "labels": slope * x.sum()} for x in torch.randn(count, 4)]


options = json.loads(os.environ.get("OPTIONS", "{}"))
patience, results = options.pop("patience", None), []
for fold in range(options.pop("folds", 1)):
    set_seed(fold)
    usual = {"output_dir": "model", "num_train_epochs": 3, "learning_rate": 0.03, "use_cpu": True}
    quiet = {"logging_steps": 3, "disable_tqdm": True, "report_to": "none"}
    trainer = Trainer(
        model=Regressor(),
        args=TrainingArguments(**usual | quiet | options),
        train_dataset=rows(32, 1.0),
        eval_dataset=rows(8, 0.4),  # so the best model is an early one
        callbacks=[EarlyStoppingCallback(patience)] if patience else [],
    )
    trainer.train()
    history = [
        {key: value for key, value in row.items() if "runtime" not in key and "second" not in key}
        for row in trainer.state.log_history
    ]
    results.append([history, [each.tolist() for each in trainer.model.parameters()]])
    trainer.save_model()
with open("result.json", "w") as file:  # noqa: PTH123
    json.dump(results, file, sort_keys=True)  # the Trainer sorts the history that it saves
