"""Files that must survive a crash: blobs, and small private files. Every process may use these."""
