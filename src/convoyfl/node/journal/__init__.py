"""A node's SQLite journal, and the checks that show whether it is whole and the latest."""
