"""The page of `mfuse analyze --html`, in a real browser."""

import json
import re
import shutil
import sys

import chromium
import pytest
from planted import RECORDED, Trace, as_json, job, save_all

from command import run

HOSTILE = '</script><img src=x onerror="document.title=1"><!--<script> \'"` /* report */ &amp; \u2028'
FITS_THE_WINDOW = "document.documentElement.scrollWidth <= document.documentElement.clientWidth"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = chromium.find()
    if program is None:
        pytest.skip("needs Chromium or Chrome")
    browser = chromium.Browser(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens the page of a trace, and returns its JSON. Afterwards, nothing on the page may be broken."""

    def show(trace, **window):
        report = as_json("analyze", trace, "--html", tmp_path / "page.html")
        browser.open(tmp_path / "page.html", **window)
        return report

    yield show
    assert browser.complaints() == []
    drawn = browser.evaluate("document.querySelector('main').outerHTML")
    assert re.findall(r"NaN|undefined|Infinity|∞|\bnull\b|\[object", drawn) == []
    assert browser.evaluate(FITS_THE_WINDOW)


def sections(browser):
    return browser.evaluate("[...document.querySelectorAll('section')].map(node => node.id)")


def column(browser, table, title):
    return browser.texts(f"#{table} tbody td:nth-child({browser.texts(f'#{table} thead th').index(title) + 1})")


def test_the_page_leads_with_the_answer(browser, show):
    report = show(RECORDED)
    assert " ".join(sections(browser)[:7]) == "verdict opportunities waterfall layers roofline timeline kernels"
    assert browser.texts("h1") == [report["findings"][0]["summary"]]
    assert browser.texts(".totals b")[0] == browser.texts("#waterfall td")[-1] == f"{report['mfu']:.1%}"
    assert browser.texts(".opportunities .clip > b") == [each["kind"] for each in report["opportunities"]]
    assert browser.texts("#opportunities h2 .tag") == ["estimate"]
    assert len(browser.texts("#timeline .area")) == 5
    assert len(browser.texts("#roofline .dot")) == sum(
        bool(each["flops"] and each["bytes"]) for each in report["layers"]
    )


def test_the_page_of_a_run_leads_with_before_and_after(browser, show, tmp_path):
    phase = {"trace": str(RECORDED), "step_us": 300e3}
    status = {"version": 1, "stage": "done", "model": "Gpt", "variable": HOSTILE, "outcome": "kept"}
    (tmp_path / "0.json").write_text(json.dumps(status | {"before": phase, "after": {"step_us": 100e3}}))
    leave = 'mkdir "$MFUSE_RUN_FOLDER/.ranks"; mv 0.json "$MFUSE_RUN_FOLDER/.ranks"'
    run("run", "--", "sh", "-c", leave, cwd=tmp_path, MFUSE_PYTHON=sys.executable)
    browser.open(next(tmp_path.glob("mfuse-runs/*/report.html")), width=400)
    assert sections(browser)[:2] == ["fusion", "verdict"]
    assert browser.texts("#fusion tbody td")[:2] == ["300.0 ms", "100.0 ms"]
    assert browser.texts("#fusion code") == [f"{HOSTILE} = mfuse.fuse({HOSTILE})"]


def test_tables_sort_fold_and_filter_by_keyboard(browser, show):
    report = show(RECORDED)
    browser.press("Enter", on="#kernels .more")
    counts = sorted(each["count"] for each in report["kernels"])
    for expected in (counts[::-1], counts):
        browser.press("Enter", on="#kernels th button", text="Calls")
        assert [float(text.replace(",", "")) for text in column(browser, "kernels", "Calls")] == expected
    browser.evaluate("document.querySelector('#kernels input').focus()")
    browser.call("Input.insertText", text="NVJET")
    assert len(browser.texts("#kernels tbody tr")) == sum("nvjet" in each["name"] for each in report["kernels"]) > 0

    browser.press("Enter", on="#layers button", text="Collapse all")
    browser.press("Enter", on="#layers th button", text="Layer")
    top = sorted((each["name"] for each in report["layers"] if each["parent"] is None), key=str.lower)
    assert browser.texts("#layers tbody .clip") == top
    browser.press("Enter", on="#layers button.toggle")
    assert len(browser.texts("#layers tbody tr")) > len(top)
    browser.press("Enter")  # The focus has stayed on that row.
    assert browser.texts("#layers tbody .clip") == top


def test_charts_answer_to_the_keyboard(browser, show):
    show(RECORDED)
    browser.press("End", on="#timeline .scroller")
    assert re.search(r"optimizer.*SMs active \d+%", browser.texts("#timeline .readout")[0])
    browser.press("Enter", on="#timeline button", text="Pipes")
    assert "LSU" in browser.texts("#timeline text")
    browser.press("Enter", on="#roofline button", text="Kernels")
    browser.press("Tab")
    assert "TFLOP/s at" in browser.texts("#roofline .readout")[0]


def test_light_dark_and_narrow(browser, show):
    def is_dark():
        return int(re.search(r"\d+", browser.evaluate("getComputedStyle(document.body).backgroundColor"))[0]) < 128

    show(RECORDED, width=340, scheme="dark")
    assert is_dark()
    browser.press("Enter", on="body > header button")
    assert not is_dark()


def test_without_counters_the_figures_are_called_estimates(browser, show, tmp_path):
    show(shutil.copy(RECORDED, tmp_path))
    assert "SM efficiency estimate" in browser.texts(".gauge > span")
    assert {"SM est.", "Tensor"} & set(browser.texts("#layers thead th")) == {"SM est."}
    assert len(browser.texts("#timeline .area")) == 1


def test_an_unknown_gpu_has_no_mfu_and_no_roof(browser, show, tmp_path):
    trace = Trace(gpu="Z900")
    trace.multiply(5)
    show(trace.save(tmp_path / "trace.json"))
    assert browser.texts(".totals b")[0] == "n/a"
    assert (len(browser.texts("#roofline .dot")), len(browser.texts("#roofline .roof"))) == (1, 0)


@pytest.mark.parametrize(("ranks", "expected"), [(1, ["verdict"]), (2, ["job", "ranks", "verdict"])])
def test_no_gpu_work_draws_no_chart(browser, show, tmp_path, ranks, expected):
    traces = [Trace(rank, ranks) for rank in range(ranks)]
    for trace in traces:
        trace.add("cpu_op", "aten::mul", 0, 1)
    show(save_all(traces, tmp_path / "traces"))
    assert sections(browser) == expected
    assert browser.texts(".verdict .tag")[0] == "no-gpu-work"


@pytest.mark.parametrize("name", [HOSTILE, "W" * 50_000, "__proto__"], ids=["markup", "long", "proto"])
def test_names_stay_text(browser, show, tmp_path, name):
    trace = Trace(gpu=name)
    with trace.step(1), trace.module(f"{name}_0"):
        trace.work(5, name, op=name)
        trace.multiply(1)
    show(trace.save(tmp_path / '<b>"&.json'), width=400)
    assert any(text.startswith(f"{name} in {name}") for text in browser.texts("#kernels td .note"))
    assert (len(browser.texts("script")), browser.texts("img")) == (2, [])
    assert '<b>"&.json' in browser.evaluate("document.title")


def test_a_jobs_page_names_the_straggler_first(browser, show, tmp_path):
    show(save_all(job(20, lambda rank, step: 30 * (rank == 17), transfer=10), tmp_path / "traces"), width=700)
    assert sections(browser)[:5] == ["job", "ranks", "collectives", "advice", "verdict"]
    assert "rank 17" in browser.texts("h1")[0]
    assert column(browser, "ranks", "Rank")[0] == "rank 17straggler"
    assert browser.texts(".divider") == ["In detail: rank 17"]


def test_a_page_that_cannot_be_written_is_a_clear_error(tmp_path):
    done = run("analyze", RECORDED, "--html", tmp_path / "absent" / "page.html")
    assert done.returncode == 2
    assert "absent/page.html" in done.stderr
