"""Opens what earlier releases stored. No other folder knows an old format.

`pickles` is installed when `sparsejax` is imported. `models/_saving.py` uses `saved_models`, and the command
uses the modules on the segmenter.
"""
