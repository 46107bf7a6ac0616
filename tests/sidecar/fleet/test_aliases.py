from sidecar.fleet.aliases import Aliases


def test_an_unlisted_model_is_loaded_for_as_long_as_those_that_it_may_be():
    aliases = Aliases()
    assert aliases.resident(frozenset("a"), answered="b") == set("ab")
    assert aliases.resident(frozenset("ac")) == set("abc")
    assert aliases.resident(frozenset("c")) == set("c")


def test_a_model_that_was_only_quick_to_unload_is_no_alias():
    aliases = Aliases()
    assert aliases.resident(frozenset(), answered="b") == set()
    aliases.resident(frozenset("a"), answered="b")
    aliases.resident(frozenset("ab"))
    assert aliases.resident(frozenset("a")) == set("a")
