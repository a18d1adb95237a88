"""Record the files in `data/` with PyTorch, Lightning, OmegaConf and microsoft-aurora.

Run `python -m tests.checkpoints.record` with those installed.
"""

import argparse
import datetime
import enum
import functools
import json
import pathlib
import tempfile

import aurora
import lightning
import numpy as np
import omegaconf
import safetensors.torch
import torch

DATA = pathlib.Path(__file__).parent / "data"
ARGUMENTS = {
    "surf_vars": ("2t", "scaled_tp_1h", "insolation"),
    "static_vars": ("lsm", "z"),
    "atmos_vars": ("t", "q"),
    "output_only_surf_vars": ("scaled_tp_1h",),
    "embed_dim": 8,
    "patch_size": 2,
    "num_heads": 2,
    "encoder_depths": (1, 1),
    "decoder_depths": (1, 1),
    "encoder_num_heads": (1, 2),
    "decoder_num_heads": (2, 1),
}


class Phase(enum.Enum):
    FINE_TUNING = 1


class FineTune(lightning.LightningModule):
    def __init__(self, settings, phase, step, folder, dtype, arguments, rate, optimiser):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.model = aurora.AuroraV1p5Ensemble(**ARGUMENTS)
        for parameter in self.parameters():
            torch.nn.init.normal_(parameter, std=0.2)

    def training_step(self, batch):
        return self.model.encoder.pos_embed.weight.square().sum()

    def configure_optimizers(self):
        optimiser = self.hparams.optimiser(self.parameters())
        return [optimiser], [torch.optim.lr_scheduler.MultiStepLR(optimiser, [5])]


def record_views():
    base = torch.arange(24.0).reshape(4, 6)
    views = {
        "whole": base,
        "transposed": base.T,
        "corner": base[1:, 2::3],
        "scalar": base[2, 3],
        "empty": base[:0],
        "half": (base / 4).half()[1:],
        "bfloat": (base / 4).bfloat16().T,
        "double": base.double(),
        "parameter": torch.nn.Parameter(base[3]),
    }
    torch.save(views, DATA / "views.pt")
    torch.save(views, DATA / "views_protocol_4.pt", pickle_protocol=4)
    torch.save(views, DATA / "views_before_1.6.pt", _use_new_zipfile_serialization=False)
    copies = {name: view.detach().clone().contiguous() for name, view in views.items()}
    safetensors.torch.save_file(copies, DATA / "views.safetensors")


def record_lightning():
    torch.manual_seed(0)
    module = FineTune(
        omegaconf.OmegaConf.create({"data": {"years": [2020, 2021]}}),
        Phase.FINE_TUNING,
        datetime.timedelta(hours=6),
        pathlib.Path("era5"),
        torch.bfloat16,
        argparse.Namespace(device=torch.device("cpu"), levels=np.array([500, 850]), tags={"a"}),
        np.float64(1e-3),
        functools.partial(torch.optim.AdamW, lr=1e-3),
    )
    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(
            max_steps=1, logger=False, enable_checkpointing=False, default_root_dir=folder
        )
        trainer.fit(module, torch.utils.data.DataLoader([0]))
        trainer.save_checkpoint(DATA / "lightning.ckpt")
    safetensors.torch.save_file(module.model.state_dict(), DATA / "weights.safetensors")
    (DATA / "arguments.json").write_text(json.dumps(ARGUMENTS | {"levels": [500, 850]}) + "\n")


if __name__ == "__main__":
    DATA.mkdir(exist_ok=True)
    record_views()
    record_lightning()
