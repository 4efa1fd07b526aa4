"""The build, which is no part of the installed package. pip enters at `backend`."""
