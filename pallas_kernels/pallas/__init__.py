"""The programs, in Pallas."""
