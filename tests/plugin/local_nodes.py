"""The node provider of the tests' autoscaler, which imports it from PYTHONPATH."""

import secrets
from unittest import mock

from ray._private import ray_constants
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


class LocalNodeProvider(FakeMultiNodeProvider):
    """Each node unpacks a job's code into a folder of its own, as on separate machines.

    In a shared folder, a new node deletes the code while the others import from it.
    """

    def _create_node_with_resources_and_labels(self, *args, **kwargs):
        folder = f"{secrets.token_hex(4)}/runtime_resources"
        with mock.patch.object(ray_constants, "DEFAULT_RUNTIME_ENV_DIR_NAME", folder):
            super()._create_node_with_resources_and_labels(*args, **kwargs)
