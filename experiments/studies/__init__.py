"""The papers' comparisons, declared as data and executed by one runner."""
