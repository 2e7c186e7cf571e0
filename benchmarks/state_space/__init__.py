"""The models and peers of the filter benchmarks."""
