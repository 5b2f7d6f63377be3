"""Records name no user, and yet give their config back."""

import getpass

from hypothesis import given
from hypothesis import strategies as st

from bench.records.privacy import anonymize, deanonymize, templates


def test_records_name_neither_the_home_folder_nor_the_user(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    private = {"a": ["/home/ada/data", "/scratch/ada/x", "/home/adam", "ada"]}
    assert anonymize(private) == {"a": ["~/data", "/scratch/{user}/x", "/home/adam", "ada"]}
    assert deanonymize(anonymize(private)) == private
    # All that an earlier version wrote, which has no templates.
    assert deanonymize({"a": ["~", "~/a,~/b", "x~/c"]}) == {
        "a": ["/home/ada", "/home/ada/a,/home/ada/b", "x~/c"]
    }

    @given(st.lists(st.sampled_from(["/home/ada", "ada", "{user}", "{home}", *"~/{}, x"])).map("".join))
    def comes_back_as_typed(text):
        fields = {"model": {"args": {"a": [text]}}}
        assert deanonymize(anonymize(fields), templates(fields)) == fields

    comes_back_as_typed()
    mixed = {"a": "/home/ada/{user}", "b": "/home/ada"}
    assert templates(mixed) == {"a": "{home}/{{user}}"}
