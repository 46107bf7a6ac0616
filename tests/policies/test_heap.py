import random

from policies.heap import Heap


def test_it_agrees_with_a_dictionary():
    rng, heap, keys = random.Random(0), Heap(), {}
    for _ in range(3000):
        item = rng.randrange(40)
        if rng.random() < 0.6:
            keys[item] = rng.random()
            heap.push(item, keys[item])
        else:
            keys.pop(item, None)
            heap.discard(item)
        assert heap.first() == min(((key, item) for item, key in keys.items()), default=None)
        assert sorted(heap.before(0.5)) == sorted(item for item, key in keys.items() if key < 0.5)
