"""One concern per callback."""
