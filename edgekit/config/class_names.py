"""The spelling of class names, which label files and settings must agree on."""

import unicodedata


def normalize_class_name[Name: (int, str, int | str)](name: Name) -> Name:
    """Remove the invisible differences: in Unicode composition, and in kind and amount of spaces.

    >>> normalize_class_name(" main\\N{NO-BREAK SPACE}road ")
    'main road'
    """
    return unicodedata.normalize("NFC", " ".join(name.split())) if isinstance(name, str) else name
