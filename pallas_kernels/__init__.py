"""GPU kernels for sparsejax. They see arrays only, and are internal: names and signatures may change."""
