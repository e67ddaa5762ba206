"""What a run directory stores: schemas, checkpoints, locking, and the restoring of a run's split and recipe."""
