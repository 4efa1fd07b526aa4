"""`convert` and `revert`, with a folder for each other library."""
