"""Takes personal details and secrets out of text. It goes by pattern, so it misses some."""

import functools
import re

# The lookbehinds start a match only where a word starts, which keeps a long word from taking quadratic time.
_REPLACEMENTS = (
    (re.compile(r"(://[\w.-]+:)[^\s@/]+@"), r"\1<KEY>@"),
    (re.compile(r"(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)*\.[a-z]{2,}", re.ASCII | re.IGNORECASE), "<EMAIL>"),
    (
        re.compile(
            r"(?<![\w.-])(?:\+?\d{1,3}[ .-]|\+\d{1,3})?(?:\(\d{3}\) ?|\d{3}[.-])\d{3}[.-]\d{4}(?![\w-])"
        ),
        "<PHONE>",
    ),
    (re.compile(r"(?<![\w+])\+\d{1,3}(?:[ -]\d{2,5}){3,4}\b"), "<PHONE>"),
    (
        re.compile(r"\b(?:sk-|gh[opsu]_|github_pat_|hf_|xox[abp]-|AIza|AKIA|eyJ)[\w.-]{16,}", re.ASCII),
        "<KEY>",
    ),
    (re.compile(r"\b(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{32,}\b", re.ASCII | re.IGNORECASE), "<KEY>"),
    (re.compile(r"(/Users/|/home/|\\Users\\+)[\w.-]+"), r"\1<USER>"),
)


# Each step of a run repeats the messages before it.
@functools.lru_cache(maxsize=1024)
def scrub(text: str) -> str:
    for pattern, replacement in _REPLACEMENTS:
        text = pattern.sub(replacement, text)
    return text
