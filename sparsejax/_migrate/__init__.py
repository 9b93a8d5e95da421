"""Opens what earlier releases stored. No other folder knows an old format.

`pickles` is installed when `sparsejax` is imported, and `segmenter` is used by `cli/_segment/saving.py` alone.
"""
