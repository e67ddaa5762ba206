"""The runner that tracks a cure from a barn's camera directories."""
