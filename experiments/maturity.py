"""In-field leaf maturity: lower, middle and upper leaves, each under-mature, mature or over-mature.

After "In-Field Tobacco Leaf Maturity Detection with an Enhanced MobileNetV1", Sensors 23(13):5964.
"""

from experiments.command import main
from leaf_jax.options import EXPERIMENTS

MATURITY = EXPERIMENTS["maturity"]

if __name__ == "__main__":
    raise SystemExit(main(MATURITY, __doc__))
