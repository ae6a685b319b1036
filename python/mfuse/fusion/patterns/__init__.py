"""One computation to a file. Each `fuse_*` function finds it in a normalised graph, and swaps in the fused op."""
