"""Compares what an earlier release stored with what this one reads."""


def lost(old, new, path=""):
    """The places where the new lacks or has changed what the old held. It may hold more."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [place for key in old for place in lost(old[key], new.get(key), f"{path}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [place for n, pair in enumerate(zip(old, new, strict=True)) for place in lost(*pair, f"{path}[{n}]")]
    if isinstance(old, float):  # Figures are read to eight digits.
        return [] if new in (old, float(f"{old:.8g}")) else [path]
    return [] if old == new else [path]
