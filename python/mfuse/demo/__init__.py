"""`mfuse demo`: `mfuse run --fuse` on a built-in GPT, or without a GPU, a check of the losses and a recording."""
