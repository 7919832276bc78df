"""What runs the algorithms: figures, data collection, benchmarks and studies."""
