"""`fuse`, `explain` and `unfuse`."""

from typing import TypeVar

from torch import nn

from mfuse import _torch
from mfuse._runtime import log
from mfuse.fusion import forward, regions
from mfuse.fusion.explain.fusion_log import FusionError
from mfuse.fusion.explain.report import Explanation
from mfuse.fusion.install import plan
from mfuse.fusion.precision import model_class

__all__ = ["Explanation", "FusionError", "explain", "fuse", "unfuse"]

Model = TypeVar("Model", bound=nn.Module)


def _check(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _outermost(model: nn.Module) -> forward.FusedForward | None:
    return next(filter(None, map(forward.find, model.modules())), None)


def fuse(model: Model, strict: bool = False, *, precision: str | None = None) -> Model:
    """Makes the model run through fused kernels, in place, and returns it.

    The model is read during its first step. With `strict`, that step raises `FusionError` at anything it must skip.
    With `precision="fp8"`, the blocks' large linear layers compute in FP8, which changes the results.
    """
    _check(model)
    kind = model_class(precision, (parameter.device for parameter in model.parameters()))
    log.configure()
    regions.is_turned_on()  # a wrong setting is refused now
    inner = getattr(model, _torch.modules.COMPILED_INNER, model)  # what torch.compile wrapped
    if (fused := forward.find(inner)) is not None and not fused.path and type(fused.model) is kind:
        fused.model.fusion_log.strict = strict
        for module in inner.modules():
            if (each := forward.find(module)) is not None:
                each.scope.forget()
        return model
    unfuse(model)
    tables = [module for module in inner.modules() if isinstance(module, nn.Embedding)]
    sizes = (table.weight.shape[0] if table.weight.dim() == 2 else table.num_embeddings for table in tables)  # FSDP1
    shared = kind(strict, frozenset(sizes))
    if not shared.install(plan.assign_roles(inner, "", in_block=False)):
        raise ValueError(f"model is a {type(model).__name__} that has no forward, and holds no module with one")
    return model


def unfuse(model: Model) -> Model:
    """Undoes `fuse`, in place, and returns the model."""
    _check(model)
    for module in model.modules():
        forward.uninstall(module)
    return model


def explain(model: nn.Module) -> Explanation:
    """What has run fused so far, what was skipped and why, and the graph breaks. It prints as a table."""
    _check(model)
    fused = _outermost(model)
    if fused is None:
        raise ValueError("model is not fused; call mfuse.fuse(model) first")
    return fused.model.fusion_log.explain(fused.path if fused.module is model else "")
