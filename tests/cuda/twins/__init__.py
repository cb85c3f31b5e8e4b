"""Each twin against the PTX manual. Where there is a GPU, the same probes run on it."""
