"""Speed benchmarks. Each times Framer and a baseline in the same process, so that their ratio is meaningful."""
