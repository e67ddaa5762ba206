"""Camera colour calibration: chart definitions, chart detection and matrix fitting."""
