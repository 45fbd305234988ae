from pathlib import Path

import yaml

from kvrelay.cli import flags


def test_the_compose_files_commands_are_valid_and_join_one_redis():
    compose = yaml.safe_load((Path(__file__).parent.parent / "deploy/compose.yaml").read_text())
    services = compose["services"]
    assert set(services) == {"redis", "router", "gateway", "prefill", "decode"}
    for name in set(services) - {"redis"}:
        args = flags.parse(services[name]["command"])
        assert (args.command, args.host, args.redis_url) == (name, "0.0.0.0", "redis://redis:6379")
    published = [port for service in services.values() for port in service.get("ports", [])]
    assert sorted(published) == ["127.0.0.1:50051:50051", "127.0.0.1:8000:8000"]
