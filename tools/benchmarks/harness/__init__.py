"""What the benchmarks, `chaos.py` and `soak.py` share, so that each of them is only its workload.

It lies beside the benchmarks, since a script's own folder is all that Python adds to its path.
"""
