"""A journal remembers what it wrote last, and its tallies stay true whatever comes between."""

from contextlib import closing

import pytest

from convoyfl.node.journal.database import Database
from convoyfl.node.journal.tables import Table

NOTES = Table("notes", ("run", "number"), str)


class Journal(Database):
    ROLE = "Envoy"
    TABLES = (NOTES,)


def nothing(journal):
    pass


def another_process_writes_the_row(journal):
    with closing(Journal(journal.path.parent)) as other:
        other.put(NOTES, "theirs", "run", 1)


def a_transaction_fails(journal):
    with pytest.raises(KeyError), journal.transaction():
        journal.put(NOTES, "never committed", "run", 1)
        raise KeyError
    assert journal.get(NOTES, "run", 1) == "first"


def the_row_is_removed_with_its_run(journal):
    journal.remove(NOTES, "run")


def many_other_rows_are_written(journal):
    with journal.transaction():
        for number in range(1000):
            journal.put(NOTES, "other", "other run", number)


@pytest.mark.parametrize(
    "between",
    [
        nothing,
        another_process_writes_the_row,
        a_transaction_fails,
        the_row_is_removed_with_its_run,
        many_other_rows_are_written,
    ],
)
def test_a_row_that_is_written_again_leaves_a_journal_that_passes_its_checks(tmp_path, between):
    with closing(Journal(tmp_path)) as journal:
        journal.put(NOTES, "first", "run", 1)
        between(journal)
        journal.put(NOTES, "second", "run", 1)
    with closing(Journal(tmp_path, is_node=True)) as journal:
        assert journal.get(NOTES, "run", 1) == "second"
