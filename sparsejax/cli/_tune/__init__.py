"""`sparsejax tune`, which times tile sizes on this machine's GPU and writes a table for `gpu_tiles`."""
