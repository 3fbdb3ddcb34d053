"""Presentation of scores: tables, comparisons, plots, HTML reports and toolbox files."""
