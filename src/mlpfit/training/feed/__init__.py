"""From the caller's data to batches on a device: checking, splitting, shuffling and feeding."""
