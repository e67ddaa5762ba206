"""The V2 Plant Seedlings: the public dataset on which the maturity paper validates its network."""

from experiments.command import main
from leaf_jax.options import EXPERIMENTS

SEEDLINGS = EXPERIMENTS["seedlings"]

if __name__ == "__main__":
    raise SystemExit(main(SEEDLINGS, __doc__))
