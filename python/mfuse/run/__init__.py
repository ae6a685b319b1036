"""The part of `mfuse run` that lives in the script's processes. src/run/ starts them, and reports what they leave."""
