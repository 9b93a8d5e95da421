"""The words that every other layer shares. Nothing here imports the rest of the library."""
