"""HTML reports, tables and figures."""
