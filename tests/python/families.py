"""Checks each program that a family makes for a new shape against a recording of that shape."""

from mfuse.fusion import replay
from mfuse.fusion.replay import skeleton


def _numbers(tape):
    return skeleton.split(skeleton.with_numbers(tape, skeleton.split(tape).numbers)).numbers


def watch_families(monkeypatch):
    """Gives a list that gets those programs."""
    served, serve = [], replay._Replayer._from_a_family

    def checked(replayer, context, inputs):
        if (program := serve(replayer, context, inputs)) is not None:
            recorded = replayer._record(inputs, False)
            assert _numbers(program._sizes.value_of(program.tape)) == _numbers(recorded.tape)
            served.append(program)
        return program

    monkeypatch.setattr(replay._Replayer, "_from_a_family", checked)
    return served
