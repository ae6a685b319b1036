import os
import warnings

import pytest


@pytest.fixture(autouse=True)
def _private_state(monkeypatch, tmp_path):
    """The trainers write to the environment and to the current folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", dict(os.environ))


@pytest.fixture(autouse=True)
def _mfuse_does_not_warn():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield
    assert [str(each.message) for each in seen if "mfuse" in str(each.message)] == []


@pytest.fixture(autouse=True)
def _our_head_runs_under_trl(nothing_held_back):
    """These are the tests that it must pass on a GPU before it is turned on there."""


@pytest.fixture(params=["before", "after"])
def when(request):
    """Whether `fuse` is called before or after the trainer is made."""
    return request.param
