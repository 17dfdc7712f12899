import pytest
from hypothesis import strategies as st
from property_support import for_all

import regkit
from regkit.registry.names import display_name

WORDS = st.lists(st.text("abgé", min_size=2, max_size=4), min_size=1, max_size=4)
CASES = st.sampled_from([str.lower, str.upper, str.title, str.swapcase])


def registry():
    return type("Kind", (regkit.RegistryMixin,), {})


@for_all(WORDS, st.sampled_from(["-", "_", " ", "__", " - ", ""]), CASES)
def test_any_spelling_finds_the_entry_and_clashes_with_it(words, gap, case):
    kind, spelling = registry(), gap.join(map(case, words))
    kind.register_value(min, "_".join(words))
    assert kind.registered_names() == ["-".join(words)]
    assert kind.get_value_from_registry(spelling) is min
    with pytest.raises(KeyError):
        kind.register_value(max, spelling)
    with pytest.raises(KeyError):
        kind.get_value_from_registry(spelling + "a")


@for_all(st.lists(st.text("abg", min_size=2, max_size=4), min_size=1, max_size=4))
def test_a_class_name_shows_as_its_words(words):
    assert display_name("".join(map(str.title, words))) == "-".join(words)


@for_all(st.text("aAbB1-_ éÉßİıΣς", min_size=1).filter(lambda name: name.strip("-_ ")))
def test_the_name_that_is_shown_finds_the_entry(name):
    kind = registry()
    kind.register_value(min, name)
    (shown,) = kind.registered_names()
    assert kind.get_value_from_registry(shown) is min
    assert display_name(shown) == shown == shown.lower()
