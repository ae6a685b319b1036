"""Lightning's `gradient_clip_val` clips the true gradients for mfuse.AdamW, as it does for PyTorch's."""

import functools

import pytest
import torch

import mfuse

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore")


def weight_after_training(device, make_optimizer, precision, clip):
    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.linspace(-1, 1, 8))

        def training_step(self, batch, _index):
            return (batch @ self.weight).float().square().mean()

        def configure_optimizers(self):
            return make_optimizer(self.parameters(), lr=0.1, eps=1.0)  # so the update grows with the gradient

    # On a CPU, Lightning makes no scaler by itself.
    scaler = torch.amp.GradScaler(device, 64) if precision == "16-mixed" else None
    trainer = lightning.Trainer(
        accelerator=device,
        devices=1,
        max_steps=3,
        plugins=lightning.pytorch.plugins.MixedPrecision(precision, device, scaler),
        gradient_clip_val=clip,
        barebones=True,
    )
    module, rows = Regression(), 2 * torch.randn(12, 8, generator=torch.Generator().manual_seed(0))
    trainer.fit(module, torch.utils.data.DataLoader(rows, batch_size=4))
    return module.weight.detach()


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize(("trainers", "ours"), [(0.5, None), (None, 0.5), (0.5, 2.0), (2.0, 0.5)])
def test_whoever_clips_the_result_is_pytorchs(device, precision, trainers, ours):
    expected = weight_after_training(device, torch.optim.AdamW, precision, 0.5)

    found = weight_after_training(device, functools.partial(mfuse.AdamW, max_grad_norm=ours), precision, trainers)

    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    assert (found - weight_after_training(device, torch.optim.AdamW, precision, None)).abs().max() > 0.02
