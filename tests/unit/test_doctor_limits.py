"""What `kvrelay doctor` says of the host's limits on shared and locked memory."""

import resource

from kvrelay.preflight.environment.findings import locked_memory, shared_memory


def test_small_limits_are_warned_of_only_where_they_matter(tmp_path):
    missing = tmp_path / "shm"
    assert [shared_memory(missing, gpus).status for gpus in (1, 2)] == ["ok", "warning"]
    limits = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (4096, limits[1]))
    try:
        assert locked_memory(rdma=False, may_exceed=False).status == "ok"
        assert locked_memory(rdma=True, may_exceed=False).status == "warning"
        assert locked_memory(rdma=True, may_exceed=True).status == "ok"
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, limits)
