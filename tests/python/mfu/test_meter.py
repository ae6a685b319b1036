import copy
import gc
import io
import json
import random
import time
import types

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from model_families import BASE, GROUPED, build, fields_of
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import mfuse
import zoo
from benchmarks.training import workloads
from command import run
from delta_layers import use_our_rule
from mfuse.meter import clock, publisher

pytestmark = pytest.mark.filterwarnings("error:mfuse.Meter")

LAYERS, WIDTH, VOCAB = 2, 32, 101
WEIGHTS = 12 * LAYERS * WIDTH**2 + VOCAB * WIDTH


def palm(length):
    return pytest.approx(6 * WEIGHTS + 12 * LAYERS * WIDTH * length, rel=1e-12)


def gpt(device="cpu"):
    torch.manual_seed(0)
    return workloads.Gpt(LAYERS, WIDTH, heads=2, seq=48, vocab=VOCAB).to(device)


def train(model, length=16, rows=2, device="cpu"):
    tokens = torch.randint(VOCAB, (rows, length), device=device)
    model(tokens, tokens)["loss"].backward()
    return tokens


def counted(model, step=train):
    meter = mfuse.Meter(model)
    step(model)
    meter.step(1)
    return meter.flops_per_token


@pytest.fixture(autouse=True)
def board(tmp_path, monkeypatch):
    (tmp_path / "board").mkdir()
    monkeypatch.setenv("MFUSE_METER_DIR", str(tmp_path / "board"))
    return tmp_path / "board"


@pytest.fixture
def now(monkeypatch):
    """The host's clock, which only the test moves."""
    fake = types.SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(clock, "time", types.SimpleNamespace(perf_counter=lambda: fake.seconds))
    return fake


# What is counted


@pytest.mark.parametrize("family", ["gpt", "gpt-sdpa", "llama", "qwen3"])
def test_agrees_with_the_reference_jobs(family, device):
    if family.startswith("gpt"):
        job = workloads._gpt(layers=2, width=32, heads=2, seq=16, batch=2)
    else:
        fields = BASE | GROUPED | {"head_dim": 16, "num_hidden_layers": 2}
        job = workloads._hugging_face(family, seq=16, batch=2, **fields)
    if family == "gpt-sdpa":
        for block in job.model.blocks:
            block.attention.forward = types.MethodType(workloads._flash_forward, block.attention)
    job.model.to(device)
    assert counted(job.model, lambda _: workloads.stepper(job)()) == pytest.approx(job.flops_per_token, rel=1e-12)


def assert_agrees_with_the_calculator(tmp_path, model_type, lengths, attention=None, **more):
    fields = fields_of(model_type, **more)
    (tmp_path / "config.json").write_text(json.dumps(fields | {"model_type": model_type}))
    model = build(model_type, fields, attn_implementation=attention).train()
    meter = mfuse.Meter(model)
    for length in lengths:
        tokens = torch.randint(VOCAB, (2, length))
        model(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens)
        meter.step(tokens)
        options = f"--seq-len {length} --tokens-per-sec 1 --gpu t4 --json --config".split()
        assert meter.flops_per_token == pytest.approx(
            json.loads(run("mfu", *options, tmp_path).stdout)["flops_per_token"]
        )


@pytest.mark.parametrize("model_type", ["gpt2", "opt", "gpt_neo", "gemma2", "mixtral", "llama4_text", "deepseek_v3"])
def test_agrees_with_the_calculator(tmp_path, model_type):
    assert_agrees_with_the_calculator(tmp_path, model_type, (5, 24))  # inside the windows, then past them


@pytest.mark.parametrize(
    ("model_type", "rule", "first_length"),
    [
        ("qwen3_next", "transformers", 5),
        ("qwen3_5_text", "transformers", 64),  # attention's matmuls then have the sizes of a chunk's
        ("qwen3_5_text", "transformers", 70),
        ("qwen3_next", "mfuse", 70),
        ("qwen3_5_text", "mfuse", 5),
    ],
)
def test_a_delta_rule_counts_by_its_state_and_not_by_its_chunks(tmp_path, monkeypatch, model_type, rule, first_length):
    if rule == "mfuse":
        use_our_rule(monkeypatch, model_type.removesuffix("_text"))
    more = {"head_dim": 8, "num_hidden_layers": 2, "full_attention_interval": 2}
    assert_agrees_with_the_calculator(tmp_path, model_type, (first_length, 130), "eager", **more)


@pytest.mark.parametrize(
    "name", ["alibi_sequence_first", "einsum_pairs", "encoder_decoder", "sandwich_window", "stock_layers"]
)
def test_scales_to_a_new_length_as_a_new_count_would(name):
    specimen = zoo.SPECIMENS[name]
    model = specimen.build()
    meter = mfuse.Meter(model)
    for length in (24, 37):
        specimen.step(model, zoo.make_batch("cpu", seq=length))
        meter.step(1)
    fresh = counted(model, lambda _: specimen.step(model, zoo.make_batch("cpu", seq=37)))
    assert meter.flops_per_token == pytest.approx(fresh, rel=1e-9)


@pytest.mark.parametrize("name", ["einsum_pairs", "encoder_decoder", "single_forward", "vit-eager"])
def test_agrees_with_what_pytorch_executes(name):
    specimen, batch = zoo.SPECIMENS[name], zoo.make_batch("cpu")
    model = specimen.build()
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as executed:
        specimen.step(model, batch)["loss"].backward()
    tokens = 18 if name == "vit-eager" else batch.tokens.numel()
    flops = tokens * counted(model, lambda _: specimen.step(model, batch))
    assert flops == pytest.approx(executed.get_total_flops(), rel=1e-9)


def test_accumulation_weighs_each_length_and_evaluation_counts_for_nothing():
    model = gpt()
    meter = mfuse.Meter(model)
    train(model, length=10)
    train(model, length=30)
    with torch.no_grad():
        model(*[torch.zeros(2, 48, dtype=torch.long)] * 2)
    meter.step(80)
    assert meter.flops_per_token == palm((10 * 10 + 30 * 30) / 40)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_not_counted(reentrant):
    model = gpt()
    for block in model.blocks:
        block.forward = types.MethodType(
            lambda self, x: checkpoint(workloads.Block.forward, self, x, use_reentrant=reentrant), block
        )
    assert counted(model) == palm(16)


def test_a_frozen_weight_needs_no_gradient_of_its_own():
    model = gpt()
    meter = mfuse.Meter(model)
    meter.step(train(model))
    model.blocks.requires_grad_(False)
    meter.step(train(model))
    assert meter.flops_per_token + 2 * 12 * LAYERS * WIDTH**2 == palm(16)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 6)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))
        self.loads = []

    def forward(self, x):
        rows = x.flatten(0, 1)
        shares, chosen = self.router(rows).softmax(-1).topk(2)
        self.loads.append(torch.bincount(chosen.flatten()).tolist())
        out = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            if (chosen == index).any():
                row, place = torch.where(chosen == index)
                out[row] += shares[row, place, None] * expert(rows[row])
        return x + out.view_as(x) * random.random()


def test_counts_only_the_active_experts_and_leaves_no_trace():
    model = gpt()
    model.blocks.append(Mixture())
    meter = mfuse.Meter(model)
    tokens = train(model)
    hooked = []
    states = random.getstate(), torch.get_rng_state()
    with nn.modules.module.register_module_forward_hook(lambda *call: hooked.append(call)):
        meter.step(tokens)
    assert meter.flops_per_token - 6 * (6 * WIDTH + 2 * WIDTH**2) == palm(16)
    assert (len(model.blocks[-1].loads), hooked, random.getstate()) == (1, [], states[0])
    assert torch.equal(torch.get_rng_state(), states[1])


def test_a_kernel_never_gets_a_made_up_address():
    addresses = []

    class Launcher(nn.Module):
        def forward(self, x):
            addresses.append(x.data_ptr())
            return x

    model = gpt()
    model.blocks.append(Launcher())
    meter = mfuse.Meter(model, peak_tflops=1)
    with pytest.warns(UserWarning, match="flops_per_token="):
        reading = meter.step(train(model))
    assert (reading["mfu"], len(addresses)) == (None, 1)
    assert reading["tokens_per_s"] > 0


# Around the model


@pytest.mark.parametrize("order", ["meter first", "fuse first"])
def test_changes_nothing_of_a_fused_model(order, device):
    def losses(with_meter):
        model = gpt(device)
        meter = mfuse.Meter(model) if with_meter and order == "meter first" else None
        mfuse.fuse(model, strict=True)
        meter = meter or (mfuse.Meter(model) if with_meter else None)
        job = workloads.Job(model, batch=2, seq=16, vocab=VOCAB, flops_per_token=0)
        step, results = workloads.stepper(job), []
        for _ in range(3):
            results.append(step().item())
            if meter:
                meter.step(32)
                assert meter.flops_per_token == palm(16)
        return results, list(model.state_dict()), mfuse.explain(model).to_dict()

    assert losses(with_meter=True) == losses(with_meter=False)


@pytest.mark.parametrize("way", ["around", "inside", "whole step"])
def test_needs_no_graph_break_and_no_new_graph_under_torch_compile(way):
    torch.compiler.reset()
    graphs = []
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    model = gpt()
    called = torch.compile(model if way != "whole step" else lambda x, y: model(x, y), **options)
    meter = mfuse.Meter(called if way == "around" else model)
    for _ in range(3):
        meter.step(train(called))
    assert (meter.flops_per_token, len(graphs)) == (palm(16), 1)


@pytest.mark.parametrize("way", ["ddp", "fsdp1", "fsdp1-orig", "fsdp2"])
def test_sees_through_data_parallel_wrappers(tmp_path, way):
    from torch.distributed import fsdp

    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        model = gpt()
        if way == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
        elif way == "fsdp2":
            mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
            for module in (*model.blocks, model):
                fsdp.fully_shard(module, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16))
        else:
            policy = fsdp.wrap.ModuleWrapPolicy([workloads.Block])
            model = fsdp.FullyShardedDataParallel(
                model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=way == "fsdp1-orig"
            )
        meter = mfuse.Meter(model)
        for _ in range(2):
            meter.step(train(model))
        assert meter.flops_per_token == palm(16)
        assert meter._dtype == (torch.bfloat16 if way == "fsdp2" else torch.float32)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("given", [None, 1e6])
def test_finds_the_autocast_that_accelerate_puts_around_forward(given):
    from accelerate.utils import convert_outputs_to_fp32

    model = gpt()
    model.forward = convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(model.forward))
    meter = mfuse.Meter(model, flops_per_token=given)
    meter.step(train(model))
    assert meter._dtype == torch.bfloat16


def test_copies_of_the_model_are_not_metered_and_the_hook_goes_with_the_meter():
    model = nn.Sequential(nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, 8))
    meter = mfuse.Meter(model)
    torch.save(model, io.BytesIO())
    copy.deepcopy(model)(torch.zeros(2, 4, dtype=torch.long))
    meter.step(8)
    with pytest.warns(UserWarning, match="no call"):
        meter.step(8)
    del meter
    gc.collect()
    assert not model._forward_pre_hooks


# Time and readings


def test_gives_plain_floats_and_no_mfu_without_a_peak(now):
    model = gpt()
    meters = [mfuse.Meter(model), mfuse.Meter(model, flops_per_token=1e9, peak_tflops=0.128)]
    tokens = train(model)
    now.seconds += 0.5
    assert meters[0].step(tokens) == {"tokens_per_s": 64.0, "step_s": 0.5, "mfu": None}
    assert json.dumps(meters[1].step(torch.tensor(32))) == '{"tokens_per_s": 64.0, "step_s": 0.5, "mfu": 0.5}'


def test_evaluation_is_no_part_of_a_step(now):
    model = gpt()
    meter = mfuse.Meter(model)
    now.seconds += 1
    with torch.no_grad():
        model.eval()(*[torch.zeros(2, 8, dtype=torch.long)] * 2)
    now.seconds += 100
    train(model.train())
    now.seconds += 2
    assert meter.step(32)["step_s"] == 3


def test_times_steps_by_the_gpu_while_the_host_runs_ahead(now, monkeypatch):
    gpu = types.SimpleNamespace(queued_until=0.0)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, _stream):
            self.seconds = max(gpu.queued_until, now.seconds)

        def query(self):
            return self.seconds <= now.seconds

        def elapsed_time(self, end):
            assert end.query()
            return (end.seconds - self.seconds) * 1e3

    stream = types.SimpleNamespace(query=lambda: gpu.queued_until <= now.seconds)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    timer, readings = clock.Clock([torch.device("cuda", 0)]), []
    for step, gpu_seconds in enumerate([2, 3, 4, 5, 6]):
        gpu.queued_until += gpu_seconds
        now.seconds += 1
        timer.submit(timer.stop(trained=True), step)
        readings.append(timer.latest_finished())
    assert readings == [None, (2, 0), None, None, (3, 1)]


def test_publishes_until_closed_and_survives_a_failure(board, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(uuid="abc"))
    gpus, working, failing = [torch.device("cuda", 0)], publisher.Publisher(), publisher.Publisher()
    working.publish(gpus, 1000.0, 0.5, None)
    (record,) = [json.loads(file.read_text()) for file in board.iterdir()]
    assert record.pop("unix_time_s") == pytest.approx(time.time(), abs=60)
    assert record == {"version": 1, "gpu_uuid": "abc", "tokens_per_s": 1000, "step_s": 0.5, "mfu": None}
    working.close()
    board.rmdir()
    failing.publish(gpus, 1000.0, 0.5, 0.25)
    failing.close()
    assert "No such file" in capsys.readouterr().err


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="model"):
        mfuse.Meter(F.relu)
    with pytest.raises(ValueError, match="peak_tflops"):
        mfuse.Meter(gpt(), peak_tflops=0)
    meter = mfuse.Meter(gpt())
    for tokens, error in ((-1, ValueError), (float("nan"), ValueError), ("32", TypeError), (True, TypeError)):
        with pytest.raises(error, match="tokens"):
            meter.step(tokens)
    meter.close()
    with pytest.raises(ValueError, match="closed"):
        meter.step(1)


# On a GPU


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["number", "batch", "count on the GPU"])
def test_never_waits_for_the_gpu_and_reports_its_time(kind):
    job = workloads.build("gpt-tiny")
    step, batch = workloads.stepper(job), torch.ones(job.batch, job.seq, dtype=torch.long, device="cuda")
    tokens = {"number": batch.numel(), "batch": batch, "count on the GPU": batch.sum()}[kind]
    meter = mfuse.Meter(job.model)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def meter_step():
        torch.cuda.set_sync_debug_mode("error")
        try:
            return meter.step(tokens)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    for _ in range(3):
        step()
        meter_step()
    torch.cuda.synchronize()
    meter_step()
    start.record()
    step()
    torch.cuda._sleep(2 * 10**9)
    end.record()
    meter_step()
    assert not end.query(), "Meter.step waited for the GPU"

    torch.cuda.synchronize()
    torch.cuda._sleep(10**9)  # so that the next step cannot have ended yet
    reading = meter_step()
    torch.cuda.synchronize()
    assert reading["step_s"] == pytest.approx(start.elapsed_time(end) / 1e3, rel=0.1)
    assert reading["tokens_per_s"] == pytest.approx(batch.numel() / reading["step_s"])
    if "H100 80GB HBM3" in torch.cuda.get_device_name():
        assert reading["mfu"] == pytest.approx(reading["tokens_per_s"] * job.flops_per_token / 989.4e12)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp32", "tf32", "fp16"])
def test_the_peak_follows_the_dtype_of_the_gemms(dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", dtype == "tf32")
    model = gpt("cuda")
    meter = mfuse.Meter(model)
    with torch.autocast("cuda", torch.float16, enabled=dtype == "fp16"):
        tokens = train(model, device="cuda")
    torch.cuda.synchronize()
    reading = meter.step(tokens)
    assert meter.peak_dtype == dtype
    options = f"--flops-per-token {meter.flops_per_token} --tokens-per-sec {reading['tokens_per_s']} --dtype {dtype}"
    expected = json.loads(run("mfu", *options.split(), "--json", "--gpu", torch.cuda.get_device_name()).stdout)
    assert reading["mfu"] == pytest.approx(expected["mfu"], rel=1e-6, abs=0)


@pytest.mark.gpu
def test_top_shows_the_reading(board):
    model = gpt("cuda")
    meter = mfuse.Meter(model)
    tokens = train(model, device="cuda")
    torch.cuda.synchronize()
    reading = meter.step(tokens)
    top = run("top", "--once", "--json")
    files = [file.read_text() for file in board.iterdir()]
    shown = [gpu["mfu"] for gpu in json.loads(top.stdout)["gpus"] if gpu["mfu"] is not None]
    assert shown == [pytest.approx(reading["mfu"], abs=1e-4)], (files, top.stdout, top.stderr)


@pytest.mark.parametrize("where", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_weight_that_the_forward_has_from_a_closure_counts(where):
    layer = nn.Linear(WIDTH, VOCAB, bias=False, device=where)

    class Closed(nn.Module):
        def forward(self, x):
            return layer(x)

    meter = mfuse.Meter(model := Closed(), peak_tflops=1)
    model(torch.ones(2, 5, WIDTH, device=where))
    meter.step(10)

    assert meter.flops_per_token == 4 * WIDTH * VOCAB  # the input has no gradient
