"""The scheduler, over a cache that is a dictionary and a model that is a checksum."""

import random
from itertools import count

import pytest

from shardprep.decode.paged import PAGE, SEQUENCES
from shardprep.server.scheduler import Scheduler


def step(scheduler):
    """Each sequence's (first position, tokens, rows of logits) in the next batch."""
    batch = scheduler.schedule()
    for sequence in batch:
        if sequence.computed == len(sequence.tokens):
            sequence.tokens.append(0)
    return {s.id: (span.start, len(span.tokens), span.wanted) for s, span in batch.items()}


def scheduler_of(lengths, pages=1000, budget=100, scores=False):
    scheduler = Scheduler(pages, budget)
    for id, length in enumerate(lengths):
        scheduler.add(id, [0] * length, scores)
    return scheduler


def following(tokens):
    return hash(tuple(tokens)) % 1000


def play(seed):
    """Sequences come, end and are cancelled at random. Returns how many were preempted."""
    chance = random.Random(seed)
    pages, budget = chance.choice([2, 5, 12, 40]), chance.choice([1, 7, 64, 600])
    scheduler, cache, preempted = Scheduler(pages, budget), {}, 0
    arrivals, texts, lengths, next_rows, started = list(range(12)), {}, {}, {}, []
    for steps in count():
        assert steps < 20_000, "it makes no progress"
        while arrivals and (not texts or chance.random() < 0.4):
            id, scores = arrivals.pop(0), chance.random() < 0.3
            lengths[id] = chance.randint(2, min(pages * PAGE, 200))
            texts[id] = chance.choices(range(1000), k=chance.randint(1, lengths[id] - 1))
            next_rows[id] = 0 if scores else len(texts[id]) - 1
            scheduler.add(id, texts[id], scores)
        if not texts:
            break
        if chance.random() < 0.01:
            scheduler.remove(cancelled := chance.choice(list(texts)))
            del texts[cancelled]
            continue
        batch = scheduler.schedule()
        assert 0 < sum(len(span.tokens) for span in batch.values()) <= budget
        used = [page for span in batch.values() for page in span.pages]
        assert len(set(used)) == len(used) and set(used) <= set(range(pages))
        for sequence, span in batch.items():
            id, end = sequence.id, span.start + len(span.tokens)
            assert span.tokens and len(span.pages) == -(-end // PAGE)
            if span.start == 0:
                preempted += id in started
                started += [id] * (id not in started)
            slots = [(span.pages[at // PAGE], at % PAGE) for at in range(end)]
            cache.update(zip(slots[span.start :], span.tokens, strict=True))
            seen = [cache[slot] for slot in slots]
            assert seen == texts[id][:end]
            # Every row of logits that is asked for comes once, in order.
            assert list(range(end - span.wanted, end)) == list(range(next_rows[id], end))
            next_rows[id] += span.wanted
            if end == len(texts[id]):
                sequence.tokens.append(following(seen))
                texts[id].append(following(seen))
                if len(texts[id]) == lengths[id]:
                    scheduler.remove(id)
                    del texts[id]
    assert started == sorted(started)
    scheduler.add(99, [0] * pages * PAGE, False)  # which needs every page back
    while not step(scheduler)[99][2]:
        pass
    return preempted


def test_every_sequence_ends_and_sees_only_its_own_tokens():
    assert sum(map(play, range(60))) > 60


def test_a_long_prompt_is_prefilled_in_pieces_beside_decoding():
    scheduler = scheduler_of([10, 250, 5])
    assert step(scheduler) == {0: (0, 10, 1), 1: (0, 90, 0)}
    assert step(scheduler) == {0: (10, 1, 1), 1: (90, 99, 0)}
    assert step(scheduler) == {0: (11, 1, 1), 1: (189, 61, 1), 2: (0, 5, 1)}


@pytest.mark.parametrize(("scores", "first"), [(False, (0, 2000, 1)), (True, (0, 512, 512))])
def test_a_batch_that_scores_a_prompt_is_smaller(scores, first):
    assert step(scheduler_of([2000], budget=2048, scores=scores)) == {0: first}


def test_a_batch_has_a_limit_on_sequences():
    scheduler = scheduler_of([1] * (SEQUENCES + 1), budget=2048)
    assert list(step(scheduler)) == list(step(scheduler)) == list(range(SEQUENCES))
    scheduler.remove(3)
    assert SEQUENCES in step(scheduler)


def test_the_last_pages_are_left_to_decoding():
    scheduler = scheduler_of([17 * PAGE + 1], pages=20, budget=2048)
    step(scheduler)
    scheduler.add(1, [0], False)
    assert list(step(scheduler)) == [0]


def test_the_newest_is_preempted_and_waits_at_the_front_until_one_ends():
    scheduler = scheduler_of([PAGE] * 4, pages=3, budget=2048)
    assert list(step(scheduler)) == [0, 1, 2]
    assert step(scheduler) == {0: (PAGE, 1, 1)}
    scheduler.remove(0)
    scheduler.remove(1)
    assert step(scheduler) == {2: (0, PAGE + 1, 1), 3: (0, PAGE, 1)}
