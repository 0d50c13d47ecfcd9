"""From token ids to batches: shuffling, mixing, packing and masking."""
