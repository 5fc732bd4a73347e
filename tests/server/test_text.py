"""Text that arrives a token at a time is the text that it would be all at once."""

import random

import pytest
import tokenizers
import transformers

from shardprep.server.api.choices import Detokenizer, Spelling, Stops
from support.serving import byte_tokenizer


def sentencepiece_like():
    """As Llama 2's: a word carries its space, the first loses it, and rare letters are bytes."""
    names = ["▁", "a", "b", "▁a", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary, merges = {name: i for i, name in enumerate(names)}, [("▁", "a"), ("▁", "b")]
    words = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = tokenizers.decoders
    words.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_like])
def test_spaces_and_split_characters(make):
    tokenizer, prompt, answer = make(), "a b", " a é🙂  b 日本"
    before, tokens = tokenizer.encode(prompt), tokenizer.encode(prompt + answer)
    text, new = Detokenizer(tokenizer, before, keeps_special=False), tokens[len(before) :]
    assert "".join(text.add([token], False) for token in new) == answer
    assert b"".join(map(Spelling(tokenizer).bytes_of, new)) == answer.encode()
    assert (text.add(new[-3:-2], False), text.add([], True)) == ("", "\ufffd")
    assert Detokenizer(tokenizer, new[-5:], keeps_special=False).add(new[-3:], True) == "本"


def test_a_long_run_of_tokens_that_each_end_inside_a_character():
    steps = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    [((first, second, third), _)] = steps.pre_tokenize_str("—")
    names = [first + second, third + first + second, third]
    words = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(names)}, []))
    words.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    for count in range(50):
        for tokens in ([0, *[1] * count, 2], [0, *[1] * count], [2] * count):
            text = Detokenizer(tokenizer, [], keeps_special=False)
            shown = "".join(text.add([token], False) for token in tokens) + text.add([], True)
            assert shown == tokenizer.decode(tokens)


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_like])
def test_a_long_run_of_bytes_that_are_no_text(make):
    tokenizer = make()
    stray, after = tokenizer.encode("é")[-1], tokenizer.encode("a b")[-2:]
    for count in range(40):
        text, tokens = Detokenizer(tokenizer, [], keeps_special=False), [stray] * count + after
        assert "".join(text.add([token], False) for token in tokens) == tokenizer.decode(tokens)


def test_stop_strings_wherever_the_chunks_break():
    chance = random.Random(0)

    def letters(most):
        return "".join(chance.choices("abc", k=chance.randint(1, most)))

    for _ in range(2000):
        strings, chunks = [letters(5), letters(5)], [letters(3) for _ in range(5)]
        stops, shown, seen = Stops(strings), "", ""
        for index, chunk in enumerate(chunks):
            shown, seen = shown + stops.filter(chunk, index == 4), seen + chunk
            assert stops.was_found == any(string in seen for string in strings)
            if stops.was_found:
                break
        assert (
            shown
            == seen[
                : min((seen + string).index(string) if string in seen else 99 for string in strings)
            ]
        )
