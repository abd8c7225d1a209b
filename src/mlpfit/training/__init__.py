"""The shell around the core: checking data, devices, clocks, callbacks and checkpoints."""
