"""`mfuse run` as a process: what passes through it, and what it makes of the files that the ranks leave."""

import gzip
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from planted_run import EAGER, GIB, RECORDED, only_report, plant, words

from analysis.trace_builder import Trace
from command import BINARY, run

COUNT_SIGNALS = """
import signal, sys
number = int(sys.argv[1])
signal.pthread_sigmask(signal.SIG_BLOCK, [number])
print("ready", flush=True)
signal.sigwait([number])
sys.exit(41 if signal.sigtimedwait([number], 0.3) is None else 42)
"""


@pytest.fixture(autouse=True)
def in_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MFUSE_PYTHON", sys.executable)


@pytest.fixture(autouse=True)
def interruptible():
    """A background job ignores SIGINT, and so would its children."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def started(*command):
    process = subprocess.Popen(
        [BINARY, "run", "--", *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    assert process.stdout.readline() == "ready\n"
    return process


@pytest.mark.parametrize("separator", [["--"], []])
def test_arguments_streams_and_status_pass_through(separator, tmp_path):
    arguments = ["--fuse", "two words", "", "--", "-h", "demo", "[a,b]", "$HOME", "++"]
    script = 'printf "%s\\n" "$@"; cat; echo warning >&2; exit 7'
    command = [BINARY, "run", *separator, "sh", "-c", script, "sh", *arguments]
    result = subprocess.run(command, input="typed\n", capture_output=True, text=True)
    assert (result.returncode, result.stdout.splitlines()) == (7, [*arguments, "typed"])
    assert result.stderr.startswith("warning\nmfuse run: the command failed with status 7.\n")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["INT", "TERM", "USR1", "URG", "RTMIN", "TSTP", "CONT", "CHLD", "PIPE", "SEGV"])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once(name, send):
    number = signal.Signals[f"SIG{name}"]
    process = started(sys.executable, "-c", COUNT_SIGNALS, str(int(number)))
    send(process.pid, number)
    process.communicate(timeout=60)
    assert process.returncode == 41


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_mfuse_stops_and_goes_on_with_the_command(send):
    command = [BINARY, "run", "--", "sh", "-c", "echo ready; read line; exit 5"]
    # A group of its own in this session, as a shell makes. In a new session, the kernel would drop SIGTSTP.
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, preexec_fn=os.setpgrp)
    process.stdout.readline()
    send(process.pid, signal.SIGTSTP)
    assert os.WSTOPSIG(os.waitpid(process.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
    send(process.pid, signal.SIGCONT)
    process.communicate(b"\n", timeout=60)
    assert process.returncode == 5


@pytest.mark.parametrize(
    ("name", "message"), [("SEGV", "signal 11 (Segm"), ("KILL", "signal 9"), ("INT", "interrupted")]
)
def test_a_command_that_dies_of_a_signal_takes_mfuse_with_it(name, message):
    result = run("run", "--", "sh", "-c", f"ulimit -c 0; kill -{name} $$")
    assert result.returncode == -signal.Signals[f"SIG{name}"]
    assert message in result.stderr


def test_killing_mfuse_kills_the_command():
    process = started("sh", "-c", "echo ready; exec sleep 100")
    process.kill()
    process.communicate(timeout=60)  # which lasts until all have closed the pipes
    assert process.returncode == -signal.SIGKILL


def test_a_reporter_that_is_killed_costs_only_the_report():
    kill_the_sibling = 'kill -KILL "$(cut -d " " -f 1 /proc/$PPID/task/$PPID/children)"; sleep 0.1; echo trained'
    result = run("run", "--", "sh", "-c", kill_the_sibling)
    assert (result.returncode, result.stdout) == (0, "trained\n")
    assert "the report was not finished" in result.stderr


@pytest.mark.parametrize(("command", "status"), [("./absent", 127), ("/", 126)])
def test_a_command_that_cannot_start_has_a_shells_status(command, status):
    result = run("run", "--", command)
    assert result.returncode == status
    assert re.fullmatch(f"mfuse run: cannot start {command}: .+\n", result.stderr)


@pytest.mark.parametrize(
    ("options", "mention"),
    [
        ([], "command"),
        (["--steps", "0", "--", "true"], "--steps"),
        (["--out", "/dev/null/x", "--", "true"], "/dev/null/x"),
    ],
)
def test_wrong_usage_starts_nothing(options, mention):
    result = run("run", *options)
    assert result.returncode == 2
    assert mention in result.stderr


def test_without_the_python_package_the_command_still_runs():
    result = run("run", "--", "sh", "-c", "exit 3", MFUSE_PYTHON="false")
    assert result.returncode == 3
    assert "runs unwatched" in result.stderr


def test_other_pythons_keep_their_sitecustomize_and_their_path(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    script = "import sys, sitecustomize; print(sitecustomize.MARK, sys.path, 'torch' in sys.modules)"
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    result = run("run", "--", sys.executable, "-c", script, PYTHONPATH=path)
    assert result.stdout == run("-c", script, program=sys.executable, PYTHONPATH=path).stdout
    assert result.stdout.startswith("theirs")
    assert result.stderr.startswith("mfuse run: found no model, so there is no report: no Python imported torch")


def test_the_report_sets_the_prediction_beside_the_gain(tmp_path):
    result = run("run", "--fuse", "--", *plant(tmp_path, [(EAGER, RECORDED / "gpt-1.3b-fused/trace.json.gz")]), 0)
    assert (result.returncode, result.stdout) == (0, "")
    report, analysis = only_report(tmp_path), json.loads(run("analyze", EAGER, "--json").stdout)
    (adamw_us,) = (each["saving_us"] for each in analysis["opportunities"] if each["kind"] == "optimizer")
    assert report["predicted"]["step_us"] == pytest.approx(analysis["predicted_step_us"] + adamw_us, rel=0.03)
    assert report["before"]["mfu"] < report["predicted"]["mfu"]
    assert report["before"]["tensor_active"] == pytest.approx(analysis["tensor_active"], rel=0.03)
    # 10 GiB of activations for 2 sequences, and 72 - 20 GiB of room
    assert (report["freed_bytes"], report["batch_that_fits"]) == (22 * GIB, 10)
    for phrase in (
        "memory-bound:",
        "attention",
        "2.57x as fast (predicted: ",
        "frees 22.0 GiB",
        "net = mfuse.fuse(net)",
    ):
        assert phrase in words(result.stderr)
    (folder,) = tmp_path.glob("mfuse-runs/*")
    assert "opt = mfuse.AdamW" in (folder / "report.html").read_text()
    assert words((folder / "report.txt").read_text()) in words(result.stderr)


def test_the_summary_leads_with_coverage(tmp_path):
    counts = {"coverage": {"blocks": 24, "captured": 23, "replayed": 20}, "skipped": 2, "graph_breaks": 1}
    command = plant(tmp_path, [(EAGER, RECORDED / "gpt-1.3b-fused/trace.json.gz")], not_replayed=3, **counts)
    said, report = words(run("run", "--fuse", "--", *command, 0).stderr), only_report(tmp_path)
    assert report.items() >= counts.items() and report["not_replayed"] == 3
    share = report["share"]
    assert sum(share.values()) == pytest.approx(1)
    assert share["compiled"] == 0 and share["gemms"] > share["ours"] > 0
    assert (
        f"goes on fused. Blocks: 23 of 24 captured, 20 of 24 replayed. GPU time: {share['ours']:.0%} ours, 0% compiled"
    ) in said
    assert "Fused: 24 mlp. Skipped: 2. Graph breaks: 1. Lost replays: 3." in said


def test_the_report_gives_the_gap_beside_the_noise(tmp_path):
    gaps = {"loss": {"gap": 2e-5, "noise": 8e-3}, "gradients": {"gap": 0.011, "noise": 0.04}}
    comparison = {"agrees": True, "dtype": "bfloat16", **gaps, "problem": None}
    said = words(run("run", "--", *plant(tmp_path, [(EAGER, None)], comparison=comparison), 0).stderr)
    assert only_report(tmp_path)["comparison"] == comparison
    assert "bfloat16, the loss's relative gap is 2.0e-05 (noise: 8.0e-03) and the gradients' is 1.1e-02 (noise" in said


def test_the_report_says_why_nothing_was_compared(tmp_path):
    said = words(run("run", "--", *plant(tmp_path, [(EAGER, None)], comparison={"problem": "no room"}), 0).stderr)
    assert only_report(tmp_path)["comparison"]["agrees"] is None
    assert "were not compared with the unfused ones: no room." in said


def test_coverage_that_is_not_known_is_never_zero(tmp_path):
    said, report = words(run("run", "--", *plant(tmp_path, [(EAGER, None)]), 0).stderr), only_report(tmp_path)
    assert {*report["coverage"].values(), *report["share"].values(), report["graph_breaks"]} == {None}
    assert "Blocks: n/a. GPU time that is ours, compiled and eager: n/a." in said


def test_a_kernel_counts_for_whoever_wrote_it_under_any_annotation(tmp_path):
    trace = Trace()
    with trace.step():
        for annotation, kernel, us in [
            ("mfuse::layer_norm kind=norm bytes=1e8", "void mfuse::kernels::norm_forward<1>()", 100),
            ("mfuse::mm flops=2e11", "nvjet_tst_256x128", 400),
            ("mfuse::compiled kind=compiled bytes=1e8", "triton_poi_fused_mul_silu_0", 50),
            ("mfuse::compiled kind=attention", "triton_tem_fused_flex_attention_1", 250),
            ("mfuse::cumsum", "void at::native::scan_innermost()", 200),
            ("all_reduce", "ncclDevKernel_AllReduce_Sum", 5000),
        ]:
            with trace.annotation(annotation):
                trace.kernel(kernel, us)
    run("run", "--", *plant(tmp_path, [(EAGER, trace.write(tmp_path))]), 0)
    assert only_report(tmp_path)["share"] == pytest.approx({"ours": 0.1, "gemms": 0.4, "compiled": 0.3, "eager": 0.2})


def test_the_idle_time_that_the_profiler_adds_does_not_count(tmp_path):
    analysis, trace = (
        json.loads(run("analyze", EAGER, "--json").stdout),
        json.loads(gzip.decompress(EAGER.read_bytes())),
    )
    stretched = tmp_path / "stretched.json.gz"
    metadata = {"version": 1, "unprofiled_step_us": analysis["step_us"] / 1.05}
    stretched.write_bytes(gzip.compress(json.dumps(trace | {"mfuse": metadata}).encode(), 1))
    shutil.copy(EAGER.with_name("gpt-1.3b.counters.csv.gz"), tmp_path / "stretched.counters.csv.gz")
    run("run", "--", *plant(tmp_path, [(stretched, None)]), 0)
    before = only_report(tmp_path)["before"]
    for key in ("mfu", "sm_active", "tensor_active"):
        assert before[key] == pytest.approx(1.05 * analysis[key], rel=1e-3)


def test_a_jobs_report_names_its_straggler_and_what_to_fuse(tmp_path):
    traces = [(RECORDED / f"slow-rank/trace.rank-{rank}.json.gz", None) for rank in range(2)]
    said = run("run", "--", *plant(tmp_path, traces, outcome=None, after=None, world_size=4), 0).stderr
    for phrase in (
        "straggler:",
        "In detail: rank",
        "Fuse saves",
        "2 of 4 ranks have written here",
        "again with --fuse",
    ):
        assert phrase in words(said)
    assert "permanent" not in said


def test_a_crash_after_fusing_says_how_to_rule_that_out(tmp_path):
    result = run("run", "--", *plant(tmp_path, [(EAGER, None)], stage="after", outcome="unfinished", steps=12), 5)
    assert (result.returncode, only_report(tmp_path)["complete"]) == (5, False)
    assert "ended after 12 of the 19 steps" in words(result.stderr)
    assert "fused since step 11. To rule that out, run without --fuse" in result.stderr


def test_a_damaged_trace_or_a_later_version_leaves_the_status_alone(tmp_path):
    (tmp_path / "damaged.json").write_text("no trace")
    damaged = run("run", "--", *plant(tmp_path, [(tmp_path / "damaged.json", None)]), 0)
    later = run("run", "--", *plant(tmp_path, [(EAGER, None)], version=2), 0)
    assert (damaged.returncode, later.returncode) == (0, 0)
    assert "The analysis failed" in damaged.stderr
    assert "2.57x as fast" in damaged.stderr
    assert "another version of mfuse" in later.stderr


def test_runs_at_the_same_time_get_folders_of_their_own(tmp_path):
    command = [BINARY, "run", "--", *plant(tmp_path, [(RECORDED / "slow-backward/trace.json.gz", None)]), "0"]
    processes = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert len(list(tmp_path.glob("mfuse-runs/*/report.html"))) == 3
    assert list(tmp_path.rglob(".mfuse-*")) == []


def test_precision_reaches_the_script_and_the_report_and_needs_fuse(tmp_path):
    traces = [(EAGER, RECORDED / "gpt-1.3b-fused/trace.json.gz")]
    result = run("run", "--fuse", "--precision", "fp8", *plant(tmp_path, traces, precision="fp8", fused={"fp8": 9}), 0)
    for phrase in ('mfuse.fuse(net, precision="fp8")', "compared without it", "of the bf16 peak before"):
        assert phrase in words(result.stderr)
    settings = run("run", "--fuse", "--precision", "fp8", "sh", "-c", 'echo "$MFUSE_RUN"').stdout
    assert json.loads(settings)["precision"] == "fp8"
    for wrong in (["--precision", "fp8"], ["--fuse", "--precision", "fp4"]):
        assert run("run", *wrong, "true").returncode == 2
