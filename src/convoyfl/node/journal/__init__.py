"""What a node keeps on disk: a locked folder, an SQLite journal and blob files."""
