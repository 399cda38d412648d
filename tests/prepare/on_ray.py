"""Starts Ray on loopback, and runs `sprucfluo` with the arguments against it. The test sets the environment."""

import sys
import tempfile

import ray

from sprucfluo_like.cli.main import main

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="ray") as folder:  # A socket's path has to be short.
        resources = {"num_cpus": 2, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 100 * 2**20}
        cluster = ray.init(address="local", include_dashboard=False, _temp_dir=folder, **resources)
        try:
            main([*sys.argv[1:], "--ray", cluster.address_info["address"]])
        finally:
            ray.shutdown()
