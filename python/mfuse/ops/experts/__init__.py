"""A layer of experts.

A row is one token's visit to one expert, so there are tokens x top-k of them.

1. routing.py sorts the rows by expert, on the device. Those of other ranks' experts go last, where no GEMM reads them.
2. Grouped GEMMs run the experts. Ours gather the rows in their loads, and do the activation in their epilogues
   (sm90.py). Elsewhere PyTorch's run, with the activation between them (unfused.py).
3. Each token gathers its rows and sums them in a fixed order. There are no atomics, so results repeat to the bit.

listed.py and lora.py are the same layer for a list of modules, and with LoRA on its weights. Only `fuse` calls them.

Beside its inputs and the order of the rows, the backward pass keeps only the pre-activations. It gathers the input's
rows again, and does without the experts' outputs as SonicMoE does: a routing weight's gradient is
<out_grad, hidden @ down_weight.T>, which is <out_grad @ down_weight, hidden>, and that GEMM is needed anyway.
"""
