"""Questions about the records in `mfuse.explain(model).to_dict()`."""


def kinds_within(records, scope=""):
    """The kinds recorded in the module at `scope` or inside it."""
    prefix = f"{scope}." if scope else ""
    return {record["kind"] for record in records if f"{record['module']}.".startswith(prefix)}


def assert_fused(report, expected):
    missing = [
        f"{' or '.join(wanted.kinds)} in '{wanted.scope}'"
        for wanted in expected
        if not kinds_within(report["fused"], wanted.scope).intersection(wanted.kinds)
    ]
    assert not missing, f"not fused: {missing}\nskipped: {report['skipped']}"


def assert_backends(report, device):
    """Inductor may have a region, and the kinds that a region's record names."""
    regions = [record for record in report["fused"] if record["kind"] == "compiled"]
    for record in report["fused"]:
        on_gpu = {"cuda", "cudnn"} if record["kind"] == "attention" else {"cuda"}
        taken_in = any(record["kind"] in region["detail"].split(", ") for region in regions)
        usual = {"reference"} if str(device) == "cpu" else on_gpu
        assert record["backend"] in (
            {"inductor"} if record in regions else usual | {"inductor"} if taken_in else usual
        ), record
