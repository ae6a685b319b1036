"""Linear layers whose three GEMMs take FP8 operands.

The recipe is per-tensor current scaling: inputs and weights in E4M3, gradients in E5M2, each scaled by its own largest
magnitude. Of the recipes that Hopper offers it has the fastest GEMMs, and it keeps no history. Layers that share an
input are one GEMM, so their weights share a scale, as do their outputs' gradients.

A cast reads its source twice, once for the scale and once to write both layouts. In bytes for each element:

| Cast | Reads | Writes | Saved for the backward pass |
|---|---|---|---|
| an input, or an output's gradient | 4 | 2 | the input's columns |
| a 16-bit weight, over both passes | 6 | 2 | nothing: a copy would undo FSDP's sharding |
| an fp32 weight under autocast | 8 | 2 | its columns, in place of autocast's copy |
| a gated activation (mlp.py), over both passes | 20 | 6 | its arguments |

A second derivative takes each rounding for the identity, and runs in the layer's own dtype on what was saved.
"""
