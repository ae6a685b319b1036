"""What reaches returned logits past PyTorch's ops, or comes late, finds them as it would find the unfused model's."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import from_dlpack, to_dlpack

import mfuse
from mfuse.fusion.logits import lazy_group
from mfuse.fusion.logits.lazy import LazyTensor
from zoo.agreement import assert_gradients_agree, assert_tensors_agree, gradients_of
from zoo.records import kinds_within

pytestmark = pytest.mark.filterwarnings("ignore:mfuse found nothing to fuse")

VOCAB, WIDTH = 96, 16


class Model(nn.Module):
    """Its head is watched, as in a model with blocks."""

    def __init__(self, classes=VOCAB, *, tied=False):
        super().__init__()
        self.tokens, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, classes)
        self.blocks = nn.ModuleList(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3))) for _ in range(2))
        if tied:
            self.head.weight = self.tokens.weight

    def forward(self, tokens, labels=None):
        logits = self.head(self.tokens(tokens).tanh())
        return logits if labels is None else token_loss(logits, labels)


def token_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def pair(device, **options):
    torch.manual_seed(0)
    plain = Model(**options).to(device)
    return mfuse.fuse(copy.deepcopy(plain)), plain


def batch(device, rows=2):
    return torch.arange(rows * 8, device=device).view(rows, 8) * 7 % 40


def assert_same(script, device, **options):
    """`script(model, tokens)` gives the same tensor and the same gradients. Returns the fused model."""
    fused, plain = pair(device, **options)
    assert_tensors_agree(script(fused, batch(device)), script(plain, batch(device)))
    if expected := gradients_of(plain):
        assert_gradients_agree(gradients_of(fused), expected)
    return fused


def is_loss_fused(model):
    return "loss" in kinds_within(mfuse.explain(model).to_dict()["fused"])


def as_data(logits):
    holder = nn.Parameter(torch.empty(0, device=logits.device))
    holder.data = logits
    return holder


def as_gradient(logits):
    holder = torch.zeros(logits.shape, device=logits.device)
    holder.grad = logits
    return from_dlpack(to_dlpack(holder.grad))


def with_an_attribute(duplicate):
    def run(logits):
        logits.offset = 1.0
        twin = duplicate(logits)
        assert type(twin) is torch.Tensor and twin.requires_grad and vars(twin) == {"offset": 1.0}
        return twin

    return run


def as_parameter(logits):
    weight = nn.Parameter(logits)
    assert isinstance(weight, nn.Parameter) and not isinstance(weight, LazyTensor) and weight.is_leaf
    return weight


class Marked(torch.Tensor):
    pass


def with_a_subclass(logits):
    total = logits + torch.ones(VOCAB, device=logits.device).as_subclass(Marked)
    assert type(total) is Marked
    return total.as_subclass(torch.Tensor)


ESCAPES = {
    "to_dlpack": lambda logits: from_dlpack(to_dlpack(logits)),
    "to_dlpack of a view": lambda logits: from_dlpack(to_dlpack(logits[:, -1])),
    "data": as_data,
    "data, from a copy": lambda logits: as_data(logits.flatten(0, 1).clone()),
    "grad": as_gradient,
    "Parameter": as_parameter,
    "pickle": with_an_attribute(lambda logits: pickle.loads(pickle.dumps(logits))),
    "copy": with_an_attribute(copy.copy),
    "as_subclass": lambda logits: logits.as_subclass(Marked).as_subclass(torch.Tensor),
    "beside a subclass": with_a_subclass,
    "vmap": lambda logits: torch.vmap(lambda row: row.exp().sum())(logits),
    "closure of grad": lambda logits: torch.func.grad(lambda x: (x * logits).sum())(torch.ones_like(as_data(logits))),
    "inference mode": lambda logits: torch.inference_mode()(lambda: logits[0] * 2)() + logits.exp()[0],
    "script": lambda logits: torch.jit.CompilationUnit("def f(x):\n    return x.t()\n").f(logits[0]),
}


@pytest.mark.parametrize("escape", ESCAPES)
def test_code_that_goes_around_pytorchs_functions_finds_the_values(escape, device):
    assert_same(lambda model, tokens: ESCAPES[escape](model(tokens)).detach().clone(), device)


def made_as(cls, data):
    assert not isinstance(data, nn.Parameter)
    return torch.Tensor.__new__(cls, data)


def first_of(iterator):
    return next(iterator)


def made_like(other, data):
    return type(other)(data)


KINDS = {"marked": [Marked]}
SUBCLASSES = {
    "mapped": lambda logits: first_of(map(Marked, [logits])),
    "looked up": lambda logits: KINDS["marked"][0](logits),
    "that of another tensor": lambda logits: made_like(Marked(torch.ones(1)), logits),
    "_make_subclass": lambda logits: torch.Tensor._make_subclass(Marked, logits),
    "_make_subclass of a view": lambda logits: torch.Tensor._make_subclass(Marked, logits[:, 1:], True),
    "constructor": lambda logits: Marked(logits),
    "in a class's own constructor": lambda logits: made_as(Marked, logits),
    "as_subclass, unbound": lambda logits: torch.Tensor.as_subclass(logits, Marked),
}


@pytest.mark.parametrize("make", SUBCLASSES)
def test_a_subclass_made_from_them_shares_their_memory_and_their_gradient(make, device):
    def script(model, tokens):
        logits = model(tokens)
        marked = SUBCLASSES[make](logits)
        assert type(marked) is Marked
        marked.detach()[..., :3] = 5
        (token_loss(logits, tokens) + marked.as_subclass(torch.Tensor).square().mean()).backward()
        return logits

    assert_same(script, device)


class OwnParameter(nn.Parameter):
    pass


@pytest.mark.parametrize(("kind", "learns"), [(nn.Parameter, True), (OwnParameter, True), (OwnParameter, False)])
def test_a_parameter_made_from_them_has_its_class_and_their_memory(kind, learns, device):
    def script(model, tokens):
        logits = model(tokens)
        made = kind(logits, learns)
        assert type(made) is kind and made.is_leaf and made.requires_grad == learns and not vars(made)
        assert not isinstance(logits, nn.Parameter)
        made.detach()[..., :3] = 5
        token_loss(logits, tokens).backward()
        return logits

    assert_same(script, device)


def test_a_write_through_their_address_reaches_the_loss(device):
    def script(model, tokens):
        logits = model(tokens)
        from_dlpack(to_dlpack(logits))[..., :3] = 5
        return token_loss(logits, tokens)

    assert_same(script, device)


def read(logits):
    logits.detach()
    return logits


RESHAPES = {
    "a view": lambda logits: logits[0].t_(),
    "a view that is taken after a read": lambda logits: read(logits)[:, -1].unsqueeze_(1),
    "the base of a view": lambda logits: (logits[0], logits.transpose_(1, 2))[0],
    "for a while": lambda logits: F.dropout3d(logits[1:], 0.0, inplace=True),
}


@pytest.mark.parametrize("reshape", RESHAPES)
def test_a_write_after_a_change_of_shape_in_place_has_its_gradient(reshape, device):
    def script(model, tokens):
        model.head.bias = None  # or PyTorch's logits are a view themselves
        result = RESHAPES[reshape](model(tokens)).mul_(2)
        (result.flatten() * torch.arange(result.numel(), device=device)).sum().backward()
        return result

    assert_same(script, device)


def test_a_foreach_op_that_writes_to_a_view_has_its_gradient(device):
    def script(model, tokens):
        logits = model(tokens)
        loss, view = token_loss(logits, tokens), logits[1:]
        torch._foreach_sign_([view])
        (loss + token_loss(logits, tokens) + view.sum()).backward()
        return logits

    assert_same(script, device)


def hook(tensor, _loss):
    tensor.register_hook(lambda grad: grad * torch.arange(VOCAB, device=grad.device))


def hook_on_node(tensor, _loss):
    tensor.grad_fn.register_prehook(lambda grads: (-3 * grads[0],))


def read_then_hook(tensor, loss):
    tensor.detach().sum()
    hook(tensor, loss)


def retain(tensor, _loss):
    tensor.retain_grad()


def ask(tensor, loss):
    return torch.autograd.grad(loss, tensor, retain_graph=True)[0]


def ask_backward(tensor, loss):
    loss.backward(inputs=[tensor], retain_graph=True)


def curvature(tensor, loss):
    (grad,) = torch.autograd.grad(loss, tensor, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), tensor, retain_graph=True)[0]


LOSSES = {
    "cross_entropy": lambda scores, labels: F.cross_entropy(scores, labels, label_smoothing=0.1),
    "nll_loss": lambda scores, labels: F.nll_loss(scores.log_softmax(-1), labels),
    "gather and logsumexp": lambda scores, labels: (scores.logsumexp(-1) - scores.gather(1, labels[:, None])).mean(),
}


@pytest.mark.parametrize("late", [hook, hook_on_node, read_then_hook, retain, ask, ask_backward, curvature])
@pytest.mark.parametrize(("loss_name", "is_derived"), [*((name, False) for name in LOSSES), ("cross_entropy", True)])
def test_their_gradient_can_be_asked_for_after_the_loss(late, loss_name, is_derived, kernel_device):
    def script(model, tokens):
        logits = model(tokens)
        scores = (logits[:, 1:] / 2).tanh().flatten(0, 1) * 4
        watched = scores if is_derived else logits
        loss = LOSSES[loss_name](scores, tokens[:, 1:].flatten())
        found = late(watched, loss)
        loss.backward()
        return watched.grad if watched.retains_grad else loss if found is None else found

    assert is_loss_fused(assert_same(script, kernel_device, tied=True))


def second_derivative(model, tokens):
    weights = [model.tokens.weight, *model.head.parameters()]
    grads = torch.autograd.grad(token_loss(model(tokens), tokens), weights, create_graph=True)
    (penalty := sum(grad.square().sum() for grad in grads)).backward()
    return penalty


def second_derivative_of_a_read(model, tokens):
    (grad,) = torch.autograd.grad(model(tokens).square().mean(), model.tokens.weight, create_graph=True)
    grad.square().sum().backward()
    return grad


def per_token_gradients(model, tokens):
    losses = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten(), reduction="none")
    each = torch.eye(len(losses), device=tokens.device)[:3]
    return torch.autograd.grad(losses, model.head.weight, each, is_grads_batched=True)[0]


def per_token_gradients_by_vmap(model, tokens):
    logits = model(tokens)
    losses = F.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="none")
    each = torch.eye(len(losses), device=tokens.device)[:3]
    return torch.vmap(lambda one: torch.autograd.grad(losses, logits, one, retain_graph=True)[0])(each)


def tangent(model, tokens):
    with forward_ad.dual_level():
        weight = forward_ad.make_dual(model.head.weight, model.head.weight.flip(0))
        loss = torch.func.functional_call(model, {"head.weight": weight}, (tokens, tokens), tie_weights=True)
        return forward_ad.unpack_dual(loss).tangent


def twice(model, tokens):
    loss = token_loss(model(tokens), tokens)
    loss.backward(retain_graph=True)
    (2 * loss).backward()
    return loss


def thawed_before_the_loss(model, tokens):
    model.head.bias.requires_grad_(False)
    logits = model(tokens)
    model.head.bias.requires_grad_(True)
    (loss := token_loss(logits, tokens)).backward()
    return loss


def checkpointed_loss_and_a_later_read(model, tokens):
    logits = model(tokens)
    loss = checkpoint(token_loss, logits, tokens, use_reentrant=False)
    logits.detach()
    loss.backward()
    return loss


def only_the_bias_learns(model, tokens):
    with torch.no_grad():
        logits = model(tokens)
    (loss := token_loss(logits + model.head.bias, tokens)).backward()
    return loss


def negative_indices(model, tokens):
    return model(tokens).log_softmax(-1).take_along_dim(tokens[..., None] - VOCAB, -1)


def unseen_class_of_infinite_weight(model, tokens):
    weight = torch.arange(VOCAB, device=tokens.device).reciprocal()
    loss = F.cross_entropy(
        model(tokens).flatten(0, 1), tokens.flatten().masked_fill(tokens.flatten() == 0, -100), weight
    )
    loss.backward()
    return loss


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "script",
    [
        *(second_derivative, second_derivative_of_a_read, per_token_gradients, per_token_gradients_by_vmap, tangent),
        *(twice, thawed_before_the_loss, checkpointed_loss_and_a_later_read, only_the_bias_learns, negative_indices),
        unseen_class_of_infinite_weight,
    ],
)
def test_autograds_other_uses(script, tied, kernel_device):
    assert_same(script, kernel_device, tied=tied)


@pytest.mark.parametrize("loss_name", LOSSES)
def test_a_zero_bubble_schedules_two_backward_passes(loss_name, kernel_device):
    from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight

    def script(model, tokens):
        hidden = model.tokens(tokens).detach().requires_grad_()
        loss = LOSSES[loss_name](model.head(hidden).flatten(0, 1), tokens.flatten()) * 1
        _, groups = stage_backward_input([loss], None, [hidden], model.head.parameters())
        stage_backward_weight(model.head.parameters(), groups)
        return hidden.grad

    assert is_loss_fused(assert_same(script, kernel_device))


@pytest.mark.parametrize(("size", "is_fused"), [(1.0, True), (200.0, False)])
def test_an_fp32_vector_is_added_in_fp32(size, is_fused, device):
    found = []
    for model in (models := pair(device)):
        model.head.bias, vector = None, torch.linspace(size - 1, size, VOCAB, device=device, requires_grad=True)
        with torch.autocast(device, torch.bfloat16):
            scores = model(batch(device)) + vector
            token_loss(scores, batch(device)).backward()
        found.append((scores, vector.grad))

    assert_tensors_agree(found[0][0], found[1][0])
    assert (found[0][1] - found[1][1]).norm() < 0.02 * found[1][1].norm()
    assert is_loss_fused(models[0]) == is_fused


def test_a_compiled_loss_that_forbids_graph_breaks_is_compiled_once(device):
    graphs = []

    def script(model, tokens):
        compiled = torch.compile(
            lambda logits: token_loss(logits, tokens),
            fullgraph=True,
            backend=lambda graph, _: graphs.append(0) or graph,
        )
        for _ in range(3):
            (loss := compiled(model(tokens))).backward()
        return loss

    fused = assert_same(script, device)

    assert len(graphs) == 2  # one for each model
    assert "torch.compile" in mfuse.explain(fused).skipped[0].reason


def test_a_classifiers_result_is_a_plain_tensor_and_its_own_loss_is_fused(device):
    def script(model, tokens):
        model(tokens, tokens).backward()
        for _ in range(2):
            logits = model(tokens)
            assert type(logits) is torch.Tensor
            logits.square().sum().backward()
        return logits

    assert is_loss_fused(assert_same(script, device, classes=48))


def train_and_keep(model, tokens):
    logits = model(tokens[:1])
    token_loss(logits, tokens[:1]).backward()
    return logits


def train_and_keep_the_loss(model, tokens):
    (loss := token_loss(model(tokens), tokens)).backward()
    return loss


@pytest.mark.parametrize(
    ("keep", "most"),
    [
        (torch.no_grad()(lambda model, tokens: model(tokens)[:, -1].float()), 0),
        (lambda model, tokens: model(tokens).detach(), 0),
        (train_and_keep_the_loss, 0),
        (lambda model, tokens: model(tokens)[:, -1].clone(), 2),
        (train_and_keep, 2),
    ],
)
def test_what_is_kept_does_not_keep_copies_of_the_weights(keep, most, kernel_device, monkeypatch):
    copies, padded_values = [], mfuse.ops.loss.cross_entropy.padded_values

    def recorded(tensor, *args, **options):
        values = padded_values(tensor, *args, **options)
        copies.extend([weakref.ref(values.untyped_storage())] * (tensor.dim() == 2))
        return values

    monkeypatch.setattr(mfuse.ops.loss.cross_entropy, "padded_values", recorded)
    fused, plain = pair(kernel_device)
    kept = [keep(fused, batch(kernel_device)) for _ in range(5)]
    gc.collect()

    assert len(copies) == 5 and sum(each() is not None for each in copies) <= most
    assert_tensors_agree(kept[0], keep(plain, batch(kernel_device)))


def test_an_evaluation_loss_in_the_loop_is_fused(device):
    script = torch.no_grad()(
        lambda model, tokens: token_loss(model(tokens.repeat(2, 1))[:, 1:], tokens.repeat(2, 1)[:, 1:])
    )

    assert is_loss_fused(assert_same(script, device))


def swapped(logits):
    other = torch.zeros(3, device=logits.device)
    torch.utils.swap_tensors(logits, other)
    assert logits.tolist() == [0, 0, 0]
    return other


@pytest.mark.parametrize("classes", [VOCAB, 40])
@pytest.mark.parametrize("when", ["before the loss", "after the loss", "in the model", "after a copy was derived"])
def test_they_can_be_swapped_with_another_tensor(device, classes, when):
    def script(model, tokens):
        if when == "in the model":
            model.head.register_forward_hook(lambda _module, _args, logits: swapped(logits))
        logits = model(tokens)
        logits = swapped(logits) if when == "before the loss" else logits
        derived = logits.flatten(0, 1) * 2 if when == "after a copy was derived" else logits.new_zeros(())
        token_loss(logits, tokens).backward()
        return swapped(logits).detach().add_(1).flatten(0, 1) + derived

    assert_same(script, device, classes=classes)


def test_they_catch_up_with_a_replay(monkeypatch):
    """A CUDA graph's replay, played by hand: it rewrites the hidden states, and raises the flag."""
    (fused, plain), tokens = pair("cpu"), batch("cpu")
    with monkeypatch.context() as capture:
        capture.setattr(lazy_group, "_is_captured", lambda device: True)
        logits = fused(tokens)
    group, hidden, last = logits._group, logits._group.hidden, logits.detach()[:, -1]

    hidden.detach().copy_(plain.tokens(tokens + 1).tanh())
    group._replayed.fill_(1)

    assert_tensors_agree(last + 0, plain(tokens + 1)[:, -1])


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_gives_its_own_logits():
    (fused, plain), tokens, graph, stream = pair("cuda"), batch("cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            token_loss(fused(tokens), tokens).backward()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        logits = fused(tokens)
        token_loss(logits, tokens).backward()
    last = logits.detach()[:, -1]

    for _ in range(3):
        tokens += 1
        graph.replay()
        assert_tensors_agree(last + 0, plain(tokens)[:, -1])


@pytest.mark.gpu
def test_a_first_read_on_another_stream_needs_no_new_wait():
    def script(model, tokens):
        logits, side = model(tokens), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
            logits.sum()
        return logits.exp()

    assert_same(script, "cuda")
