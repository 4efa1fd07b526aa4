"""`KVCache`, its formats, and attention over it."""
