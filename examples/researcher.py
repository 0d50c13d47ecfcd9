"""A block of one's own against the stock one over three seeds, then a scaling law and its figures.

python examples/researcher.py book.txt runs/paper
"""

import argparse
from pathlib import Path

import quillax

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text")
parser.add_argument("out", type=Path)
parser.add_argument("--steps", type=int, default=270, help="For each run of the ablation.")
parser.add_argument("--flops", type=float, nargs="+", default=[5e10, 1e11, 2e11, 4e11])
parser.add_argument("--sizes", nargs="+", help="Widths. By default, five for each budget.")
flags = parser.parse_args()
data = {"data": {"paths": flags.text}}

# Python finds plugins.py because it is beside this script.
grid = {"model.block": [None, "plugins:ParallelBlock"], "train.seed": [0, 1, 2]}
quillax.Sweep(flags.out / "ablation", [data, {"train": {"steps": flags.steps}}], grid).run()
for group in quillax.compare(flags.out / "ablation"):
    print(group)

study = flags.out / "isoflop"
sizes = {"model.size": flags.sizes} if flags.sizes else {}
quillax.Sweep(study, [data], sizes, flags.flops).run()
best = quillax.fit(study, predict=10 * max(flags.flops)).prediction
print(f"At {best.flops:g} FLOPs, train --size {best.size} for a loss of {best.loss:.3f}.")
quillax.write_report(study, flags.out / "report.html", flags.out / "figures", "pdf")
