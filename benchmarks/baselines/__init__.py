"""The peers that benchmarks/peers.py trains."""
