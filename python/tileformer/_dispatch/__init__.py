"""The choice of path, and all that it rests on: masks, padding, and what counts as plain."""
