"""Sorts redis-py's errors, and explains them to an operator."""

import asyncio

# These are all the commands that the directory sends.
_COMMANDS = "ping multi exec hget hmget hset sadd srem smembers del expire xadd xread xrevrange"


def expected() -> tuple[type[Exception], ...]:
    """Returns the errors that a command raises when the server or the network is at fault."""
    from redis import RedisError

    return (RedisError, OSError)


def is_outage(error: Exception) -> bool:
    """Returns whether the server could not be reached, as opposed to refusing a command."""
    from redis import exceptions

    return isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError | OSError)


def is_read_only(error: Exception) -> bool:
    from redis import exceptions

    return isinstance(error, exceptions.ReadOnlyError)


def explain(error: Exception) -> str:
    """Returns what is wrong with the server, and the fix where one is known."""
    from redis import exceptions

    # In a transaction, redis-py quotes the command before the server's own message.
    message = str(error).rpartition("caused error: ")[2].rstrip(".")
    if is_read_only(error) or "Link with MASTER" in message:
        return "it is a read-only replica. Give the address of its primary."

    cluster_errors = (
        exceptions.ClusterDownError,
        exceptions.ClusterCrossSlotError,
        exceptions.AskError,
    )
    if isinstance(error, cluster_errors) or "cluster mode" in message:
        return "it is a node of a Redis Cluster, which is not supported. Give a standalone server."

    is_forbidden = (
        isinstance(error, exceptions.NoPermissionError)
        or "NOPERM" in message
        or "without MULTI" in message  # This is EXEC's answer after MULTI was forbidden.
    )
    if is_forbidden:
        rules = " ".join(f"+{command}" for command in _COMMANDS.split())
        return f"{message}. Its ACL needs ~kvrelay:* {rules}."
    return f"{message}."


def describe_for_log(error: Exception) -> str:
    """Returns the warning of a service that goes on without Redis."""
    if is_outage(error):
        return f"Redis is unreachable, and serving goes on: {error}"
    return f"Redis cannot be used, and serving goes on: {explain(error)}"


def raise_if_cancelled() -> None:
    """Raises a cancellation that redis-py has swallowed, without which the task would never end."""
    task = asyncio.current_task()
    if task and task.cancelling():
        raise asyncio.CancelledError
