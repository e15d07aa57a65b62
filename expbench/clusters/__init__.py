"""The places where ranks can run."""

from collections.abc import Callable

from expbench.clusters.base import Cluster
from expbench.clusters.local import LocalCluster

CLUSTERS: dict[str, Callable[[], Cluster]] = {"local": LocalCluster}
