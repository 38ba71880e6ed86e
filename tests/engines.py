"""Real ipyparallel engines on loopback, in a folder of their own, for tests and benchmarks."""

import contextlib
import logging
import tempfile

import ipyparallel

HOST = "gpu-box"


@contextlib.contextmanager
def running_cluster():
    """Yield a cluster with no engine yet, and its client."""
    with tempfile.TemporaryDirectory() as folder:
        cluster = ipyparallel.Cluster(
            profile_dir=folder,
            controller_ip="127.0.0.1",
            controller_location="127.0.0.1",
            controller_args=["--nodb", "--IPController.broadcast_scheduler_depth=0"],
            log_level=logging.CRITICAL,
        )
        launcher = cluster.config.LocalEngineSetLauncher
        launcher.engine_args = [f"--work-dir={folder}"]
        launcher.environment = {"KERNELEXT_HOST": HOST, "IPYTHONDIR": folder}
        launcher.environment["JAX_NUM_CPU_DEVICES"] = "2"
        try:
            cluster.start_controller_sync()
            with cluster.connect_client_sync() as client:
                yield cluster, client
        finally:
            cluster.stop_cluster_sync()


def new_engine(cluster, client):
    """Start one more engine, and return a view of it."""
    before = set(client.ids)
    cluster.start_engines_sync(n=1)
    client.wait_for_engines(len(before) + 1, interactive=False, timeout=120)
    (number,) = set(client.ids) - before
    return client[number]
