"""A candidate's chain, in words."""

import re

_STEP = re.compile(r"(\w+)\(([^()]*)\)")
_NAMING = ("engine", "algo", "algorithm")  # These values say which it is; the rest only adjust it.


def in_words(chain: str, settings: bool = False) -> str:
    """As in "space_to_depth, then cudnn engine 48". `settings` adds the other values."""

    def step(match: re.Match[str]) -> str:
        pairs = match[2].split()
        named = [pair for pair in pairs if pair.partition("=")[0] in _NAMING]
        words = [match[1], *(pair.replace("=", " ") for pair in named)]
        if settings and (rest := [pair for pair in pairs if pair not in named]):
            words.append(f"({' '.join(rest)})")
        return " ".join(words)

    return _STEP.sub(step, chain)
