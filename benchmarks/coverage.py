"""How often the 90% intervals cover known constants, on noisy synthetic runs."""

import argparse
import itertools

import numpy as np

from quillax.scaling.law import Fitter, Law

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--experiments", type=int, default=100)
parser.add_argument("--bootstrap", type=int, default=100)
parser.add_argument("--side", type=int, default=6, help="Sizes, and numbers of tokens.")
parser.add_argument("--noise", type=float, default=0.005)
flags = parser.parse_args()

true, rng = Law(1.7, 400.0, 2000.0, 0.34, 0.37), np.random.default_rng(0)
axes = np.geomspace(1e7, 1e9, flags.side), np.geomspace(1e9, 1e11, flags.side)
grid, covered = np.array([*itertools.product(*axes)]).T, []
for _ in range(flags.experiments):
    fitter = Fitter(*grid, true.loss(*grid) * np.exp(rng.normal(0, flags.noise, grid.shape[1])))
    low, high = np.percentile(fitter.resampled(flags.bootstrap), [5, 95], axis=0)
    covered.append((low <= true) & (true <= high))
print(dict(zip(Law._fields, np.mean(covered, axis=0).tolist(), strict=True)))
