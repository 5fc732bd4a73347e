"""From tokens to text, as they come."""

import re
from functools import cache
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}
_LONGEST_WAIT = 16  # tokens, for the rest of a character


class Detokenizer:
    """A token's text depends on the one before it, and may be only part of a character."""

    def __init__(self, tokenizer: Any, before: list[int], keeps_special: bool) -> None:
        self._tokenizer, self._skips = tokenizer, not keeps_special
        while self._decode(before).startswith("\ufffd"):  # half a character spoils the bytes after
            before = before[1:]
        self._old, self._old_text = before, self._decode(before)
        self._new: list[int] = []

    def add(self, tokens: list[int], is_last: bool) -> str:
        self._new += tokens
        both = self._decode(self._old + self._new)
        is_intact = both.startswith(self._old_text)
        text = both[len(self._old_text) :] if is_intact else self._decode(self._new)
        if text.endswith("\ufffd") and not is_last and len(self._new) < _LONGEST_WAIT:
            return ""
        if text:
            self._old, self._old_text = self._new, self._decode(self._new)
        self._new = []
        return text

    def _decode(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": self._skips, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(tokens, **options))


class Stops:
    """Ends a text before any of some strings, and holds back what may be the start of one."""

    def __init__(self, stops: list[str]) -> None:
        self._stops, self._held = stops, ""
        self.was_found = False

    def filter(self, text: str, is_last: bool) -> str:
        text = self._held + text
        if places := [text.index(stop) for stop in self._stops if stop in text]:
            self.was_found = True
            return text[: min(places)]
        starts = (
            at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)
        )
        end = len(text) if is_last else next(starts, len(text))
        self._held = text[end:]
        return text[:end]


class Spelling:
    """Each token by itself, for log-probabilities."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._anchor = tokenizer("a", add_special_tokens=False)["input_ids"]
        self.special = set(tokenizer.all_special_ids)
        self.bytes_of = cache(self._bytes_of)

    def text_of(self, token: int) -> str:
        return self.bytes_of(token).decode(errors="backslashreplace")

    def _bytes_of(self, token: int) -> bytes:
        text = Detokenizer(self._tokenizer, self._anchor, keeps_special=True).add([token], True)
        if "\ufffd" in text:
            name = self._tokenizer.convert_ids_to_tokens(token)
            if byte := re.fullmatch("<0x(..)>", name):
                return bytes.fromhex(byte[1])
            if set(name) <= _BYTE_OF.keys():
                return bytes(_BYTE_OF[letter] for letter in name)
        return text.encode()
