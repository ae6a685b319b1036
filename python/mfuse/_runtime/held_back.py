"""What has yet to pass its tests on a GPU, and so does not run on one. Each test turns on what it tests.

Once those have passed, delete the feature here, and each line that asks about it.
"""

import torch

TRL_HEAD = "tests/python/libraries/test_trl*.py"
LORA_EPILOGUES = "tests/python/ops/test_lora_mlp.py"
UNIT_KEYS = "tests/python/ops/test_delta_rule_kernels.py"
IN_PLACE_PLANS = "tests/python/ops/test_cublaslt_plans.py"  # with a fake cuBLASLt only: it needs a test on a GPU
FAMILIES = "tests/python/training/test_changing_shapes.py"
# Before it is turned on: a hook that writes to dead rows through `grad.data` leaves no version for `LiveRows` to see.
PADDING = "tests/python/training/test_padded_rows.py"

features = {TRL_HEAD, LORA_EPILOGUES, UNIT_KEYS, IN_PLACE_PLANS, FAMILIES, PADDING}


def allows(feature: str, device: torch.device) -> bool:
    return device.type != "cuda" or feature not in features
