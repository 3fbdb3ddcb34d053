"""Escaping of the users' text in CSV files."""


def escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text` as a formula.

    >>> escape_formula("=1+1"), escape_formula("crack")
    ("'=1+1", 'crack')
    """
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
