"""Transformers of diffusers and timm, with and without those libraries' own activation checkpointing."""

import pytest
import torch
import torch.nn.functional as F
from library_runs import ADAM_EPS, LEARNING_RATE, ROWS, STEPS, assert_really_fused, assert_runs_agree, recorded

import mfuse
from zoo.batch import LAYERS
from zoo.specimen import build_randomised, expect

CLASSES = 10


def make_dit(checkpointing):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "sample_size": 8, "num_embeds_ada_norm": CLASSES}
    model = diffusers.DiTTransformer2DModel(num_layers=LAYERS, **sizes)
    if checkpointing:
        model.enable_gradient_checkpointing()
    return model


def dit_loss(model, device):
    latents, noise = torch.randn(2, ROWS, 4, 8, 8, device=device)
    timesteps, labels = torch.randint(1000, (ROWS,), device=device), torch.randint(CLASSES, (ROWS,), device=device)
    return F.mse_loss(model(latents, timesteps, labels).sample, noise)


def make_vit(checkpointing):
    timm = pytest.importorskip("timm")
    sizes = {"img_size": 48, "embed_dim": 48, "depth": LAYERS, "num_classes": CLASSES}
    model = timm.create_model("vit_tiny_patch16_224", drop_path_rate=0.3, **sizes)
    model.set_grad_checkpointing(checkpointing)
    return model


def vit_loss(model, device):
    images = torch.randn(ROWS, 3, 48, 48, device=device)
    return F.cross_entropy(model(images), torch.randint(CLASSES, (ROWS,), device=device))


MODELS = {
    "diffusers-dit": (
        make_dit,
        dit_loss,
        expect("norm", "transformer_blocks.{}.norm1", "transformer_blocks.{}.norm3", "norm_out")
        + expect("attention", "transformer_blocks.{}.attn1")
        + expect("mlp", "transformer_blocks.{}.ff"),
    ),
    "timm-vit": (
        make_vit,
        vit_loss,
        expect("norm", "blocks.{}.norm1", "blocks.{}.norm2", "norm")
        + expect("attention", "blocks.{}.attn")
        + expect("mlp", "blocks.{}.mlp"),
    ),
}


def train(model, loss_of, device):
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, eps=ADAM_EPS)
    with recorded(model) as run:
        for step in range(STEPS):
            torch.manual_seed(step)
            loss = loss_of(model, device)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.losses.append(loss.item())
    return run


@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "checkpointed"])
@pytest.mark.parametrize("name", MODELS)
def test_it_trains_as_unfused(name, checkpointing, device):
    make, loss_of, expected = MODELS[name]
    fused, unfused = (build_randomised(make, device, checkpointing=checkpointing) for _ in range(2))

    assert_runs_agree(train(mfuse.fuse(fused), loss_of, device), train(unfused, loss_of, device))
    assert_really_fused(fused, expected, device, compiled=[] if "dit" in name else ["compiled"])
