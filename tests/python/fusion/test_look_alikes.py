"""Whatever the pass does with a look-alike, its output and gradients stay eager's."""

import functools

import pytest

import mfuse
from zoo.agreement import assert_steps_agree
from zoo.look_alikes import FAMILIES
from zoo.look_alikes.lineup import Lineup, members_of, run_lineup
from zoo.records import kinds_within

MEMBERS = [(kind, name) for kind, genuine in FAMILIES.items() for name in members_of(genuine)]


@functools.cache
def eager_results(kind, device):
    return run_lineup(Lineup(FAMILIES[kind], device))


@functools.cache
def fused_results_and_report(kind, device):
    lineup = mfuse.fuse(Lineup(FAMILIES[kind], device))
    return run_lineup(lineup), mfuse.explain(lineup).to_dict()


@pytest.mark.parametrize(("kind", "name"), MEMBERS)
def test_output_and_gradients_are_eagers(kind, name, device):
    results, _ = fused_results_and_report(kind, device)

    assert_steps_agree(results[name], eager_results(kind, device)[name])


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_genuine_pattern_among_them_is_fused(kind, device):
    _, report = fused_results_and_report(kind, device)

    assert kind in kinds_within(report["fused"], "members.Genuine"), report["skipped"]


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_tolerance_tells_every_look_alike_from_the_genuine_pattern(kind):
    results = dict(eager_results(kind, "cpu"))
    genuine = results.pop("Genuine")

    for result in results.values():
        with pytest.raises(AssertionError):
            assert_steps_agree(genuine, result)
