"""The state of a flue cure, from a barn camera's frames, with TFSNet.

After "Research on the Recognition Method of Tobacco Flue-Curing State Based on Bulk Curing Barn Environment",
Agronomy 14(10):2347.
"""

from experiments.command import main
from leaf_jax.options import EXPERIMENTS

CURING = EXPERIMENTS["curing"]

if __name__ == "__main__":
    raise SystemExit(main(CURING, __doc__))
