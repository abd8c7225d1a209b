"""`Trainer` and its runs: clocks, callbacks, histories and checkpoints."""
