"""`mfuse demo`: trains a built-in GPT before and after fusing, and compares the two."""
