"""`auto_jit`, and the measuring that it shares with `fit_capacities`. docs/fitting.md says how they work."""
