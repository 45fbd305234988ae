"""Runs a load under random faults, and fails on a wrong token, a failed request or a leak."""

import argparse
import asyncio
import json
import random
import re
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, redirect_stdout, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import grpc
import httpx
import psutil

from benchmarks.command import say
from kvrelay.client import Client
from kvrelay.services.runtime import open_files
from support import namespaces, saboteur
from support.faults import sampled
from support.front import eventually
from support.processes import Process, Services, free_port, is_gone
from support.tiny import save_model

ROLES = ("prefill", "decode")
WORKERS_PER_ROLE = 3
CLIENTS = 6
BURST_REQUESTS = 1500
POOL_SIZES = (960, 2048, 4096)  # The smallest holds every request, but not the model's context.
HANG_TIMEOUT_FLAG = "--hang-timeout=3"
MEMORY_SAMPLES = 5
MAX_MEMORY_GROWTH = 1.1
LINK_TIMEOUT_S = 45  # UCX gives up on a link that has been cut for this long.

RIGHT = "right replies"
WRONG = "WRONG replies"
FAILED = "FAILED requests"
# The faults end a worker with one of these statuses, so any other is the worker's own failure.
UNEXPECTED_EXIT = re.compile(r"exit status (?!(0|1|-9|-15)\n)")

Request = dict[str, Any]


@dataclass
class Worker:
    """One worker of the cluster, which keeps its address through restarts and upgrades."""

    role: str
    host: str
    port: int
    command_prefix: list[str]  # It enters the worker's network namespace, if it has one.
    release: int = 1  # This shows in the served name, and in the length of every chat's prompt.
    pool_tokens: int = max(POOL_SIZES)
    restarter: Process = field(init=False)  # the parent that starts it again whenever it ends

    def process(self) -> psutil.Process:
        """Returns the worker's present process. Between restarts it raises NoSuchProcess."""
        children = psutil.Process(self.restarter.popen.pid).children()
        if not children:
            raise psutil.NoSuchProcess(self.restarter.popen.pid)
        return children[0]


class Cluster(Services):
    """Three workers of each role, with a router, a gateway and Redis.

    The first worker of a role is only ever paused, so that a leak in it would show. The last is on
    the far side of a link that can be cut, if there is one.
    """

    def __init__(self, model: Path, far_side: namespaces.FarSide | None) -> None:
        self.model = model
        self.far_side = far_side
        self.near_host = namespaces.NEAR if far_side else "127.0.0.1"
        device = namespaces.DEVICE if far_side else "lo"
        env = {"UCX_NET_DEVICES": device, "KVRELAY_CLUSTER_TOKEN": "chaos"}
        super().__init__(env, self.near_host)
        self.by_role = {
            role: [self._new_worker(role, index) for index in range(WORKERS_PER_ROLE)]
            for role in ROLES
        }
        self.workers = [*self.by_role["prefill"], *self.by_role["decode"]]
        self.restarters: list[Process] = []  # including those that have been replaced

    def _new_worker(self, role: str, index: int) -> Worker:
        if self.far_side and index == WORKERS_PER_ROLE - 1:
            prefix = [*self.far_side.enter, "env", "UCX_TLS=tcp"]
            return Worker(role, namespaces.FAR, free_port(), command_prefix=prefix)
        return Worker(role, self.near_host, free_port(), command_prefix=[])

    def start_all(self) -> None:
        for worker in self.workers:
            self.start_worker(worker)
        assert all(worker.restarter.address for worker in self.workers)  # This waits for each.
        self.front = self.start_front(HANG_TIMEOUT_FLAG)

    def start_worker(self, worker: Worker) -> None:
        flags = [
            f"--host={worker.host}",
            f"--grpc-port={worker.port}",
            "--shutdown-timeout=0.3",
            HANG_TIMEOUT_FLAG,
            f"--kv-cache-tokens={worker.pool_tokens}",
            "--max-num-batched-tokens=32",
            "--chat-template={{ '" + "x" * worker.release + "' }}",
            *("--served-model-name", f"release-{worker.release}", "chaos"),
        ]
        program = [*worker.command_prefix, *saboteur.SABOTEUR]
        worker.restarter = self.start(worker.role, self.model, *flags, program=program)
        self.restarters.append(worker.restarter)

    def memory_mb(self) -> dict[str, float]:
        """Returns the private memory of the processes that live through the whole run."""
        processes = {role: workers[0].process() for role, workers in self.by_role.items()}
        processes["router"] = psutil.Process(self.front.router.popen.pid)
        processes["gateway"] = psutil.Process(self.front.gateway.popen.pid)
        sizes = {name: process.memory_info() for name, process in processes.items()}
        return {name: round((size.rss - size.shared) / 1e6, 1) for name, size in sizes.items()}

    def logs(self) -> str:
        processes = [*self.restarters, self.front.router, self.front.gateway]
        return "".join(process.output for process in processes)


class Clients:
    """Sends requests, and compares each reply with the one that the undisturbed cluster gave."""

    def __init__(
        self, cluster: Cluster, rng: random.Random, events: Counter[str], ended: threading.Event
    ) -> None:
        self.cluster = cluster
        self.front = cluster.front
        self.events = events
        self.ended = ended
        self.burst_lock = threading.Lock()
        self.releases_seen: set[str] = set()

        self.requests = [
            sampled(seed, length=rng.randint(1, 700), max_tokens=rng.randint(1, 250))
            for seed in range(60)
        ]
        self.expected = self.front.generate_together(self.requests)
        self.small_requests = [sampled(seed, length=3, max_tokens=2) for seed in range(20)]
        self.small_expected = self.front.generate_together(self.small_requests)

    def keep_sending(self, rng: random.Random) -> None:
        """Acts as one client until the run ends."""
        while not self.ended.wait(rng.random() / 4):
            index = rng.randrange(len(self.requests))
            try:
                self._send_one(index, rng)
            except (grpc.RpcError, httpx.HTTPError) as error:
                self.events[FAILED] += 1
                say(f"Request {index} failed: {error}")

    def _send_one(self, index: int, rng: random.Random) -> None:
        request = self.requests[index] | {"cache_salt": str(rng.randrange(4))}
        expected = self.expected[index]
        (kind,) = rng.choices(["disconnect", "chat", "http", "grpc"], weights=[10, 5, 25, 60])
        if kind == "disconnect":
            self._disconnect(request, rng)
        elif kind == "chat":
            self._chat(rng)
        else:
            if kind == "http":
                is_right = self._ids_over_http(request) == expected.ids
            else:
                is_right = self.front.generate(**request) == expected
            self.events[RIGHT if is_right else WRONG] += 1
            self.events["tokens"] += len(expected.ids)

    def _disconnect(self, request: Request, rng: random.Random) -> None:
        """Drops a stream after a random time or a random number of tokens, whichever is first."""
        with suppress(grpc.RpcError):
            stream = self.front.client.generate(**request, timeout_s=rng.random() / 4)
            list(islice(stream, rng.randrange(1, 20)))
            stream.close()
        self.events["fault: disconnect"] += 1

    def _chat(self, rng: random.Random) -> None:
        """Checks that a reply's model name and chat template come from the same release."""
        names = [f"release-{worker.release}" for worker in self.cluster.by_role["decode"]]
        name = rng.choice([None, *names])
        body = {"model": name, "messages": [{"role": "user", "content": ""}], "max_tokens": 3}
        response = self.front.http.post("/v1/chat/completions", json=body)
        if name and response.status_code == 404:  # Its only worker is down or not yet up.
            self.events["names that were not served"] += 1
            return
        reply = response.raise_for_status().json()
        is_right = reply["model"] == f"release-{reply['usage']['prompt_tokens']}"
        self.events[RIGHT if is_right else WRONG] += 1
        self.releases_seen.add(reply["model"])

    def _ids_over_http(self, request: Request) -> list[int]:
        body = request | {"ignore_eos": True, "return_token_ids": True}
        response = self.front.http.post("/v1/completions", json=body).raise_for_status()
        return list(response.json()["choices"][0]["token_ids"])

    def keep_bursting(self, rng: random.Random) -> None:
        while not self.ended.wait(rng.uniform(20, 60)):
            self.burst()

    def burst(self) -> None:
        """Sends many requests at once. Each must get its right reply, or 429 with Retry-After."""

        async def send_all() -> list[str]:
            return await asyncio.gather(*map(self._send_in_burst, range(BURST_REQUESTS)))

        with self.burst_lock:
            self.events.update(asyncio.run(send_all()))
        self.events["fault: burst"] += 1

    async def _send_in_burst(self, number: int) -> str:
        """Sends one request on a connection of its own, and returns the event to count."""
        index = number % len(self.small_requests)
        fields = {"model": "chaos", "ignore_eos": True, "return_token_ids": True}
        body = json.dumps(self.small_requests[index] | fields)
        url = httpx.URL(self.front.url)
        reader, writer = await asyncio.open_connection(url.host, url.port)
        writer.write(
            f"POST /v1/completions HTTP/1.1\r\nHost: {url.host}\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
            f"{body}".encode()
        )
        head, _, answer = (await reader.read()).decode().partition("\r\n\r\n")
        writer.close()

        if head.startswith("HTTP/1.1 429") and "retry-after" in head.lower():
            return "refused in a burst"
        if not head.startswith("HTTP/1.1 200"):
            say(f"A request in a burst failed: {head} {answer}")
            return FAILED
        ids = json.loads(answer)["choices"][0]["token_ids"]
        return "right in a burst" if ids == self.small_expected[index].ids else WRONG

    def every_worker_hands_off(self, cache_salt: str) -> bool:
        """Returns whether a wave of uncached prompts passes through every worker, with no retry."""
        transfers_before = {worker["id"]: worker["transfer"] for worker in self.front.workers()}
        retries_before = self.front.counts()["prefill_retries"]
        changes = {"cache_salt": cache_salt, "max_tokens": 1}
        self.front.generate_together([request | changes for request in self.requests[:24]])
        all_took_part = all(
            worker["transfer"] != transfers_before.get(worker["id"])
            for worker in self.front.workers()
        )
        return all_took_part and self.front.counts()["prefill_retries"] == retries_before


class Faults:
    """Breaks the cluster at random. The report counts each fault under its method's name."""

    def __init__(
        self, cluster: Cluster, rng: random.Random, events: Counter[str], ended: threading.Event
    ) -> None:
        self.cluster = cluster
        self.rng = rng
        self.events = events
        self.ended = ended

    def keep_breaking_workers(self) -> None:
        # A fault that is listed twice is twice as likely.
        faults: list[Callable[[], None]] = [
            self.kill,
            self.kill,
            self.stop,
            self.hang,
            self.terminate,
            self.stop_mid_push,
            self.roll,
            self.roll,
            self.kill_a_router,
        ]
        if self.cluster.far_side:
            faults.append(self.cut_link)
        while not self.ended.wait(self.rng.uniform(0.5, 3)):
            fault = self.rng.choice(faults)
            with suppress(psutil.NoSuchProcess):  # The victim was being restarted.
                fault()
                self.events[f"fault: {fault.__name__}"] += 1

    def keep_breaking_redis(self, rng: random.Random) -> None:
        redis = self.cluster.redis
        while not self.ended.wait(rng.uniform(5, 20)):
            fault = rng.choice(["restart", "restart", "stop", "flush"])
            if fault == "restart":
                redis.signal(signal.SIGKILL)
                time.sleep(rng.uniform(0.5, 8))
                redis.start()
            elif fault == "stop":
                redis.signal(signal.SIGSTOP)
                time.sleep(rng.uniform(0.5, 8))
                redis.signal(signal.SIGCONT)
            else:
                redis.client.flushall()
            self.events[f"fault: {fault}_redis"] += 1

    def kill(self) -> None:
        self._victim(may_end=True).kill()

    def terminate(self) -> None:
        self._victim(may_end=True).terminate()

    def hang(self) -> None:
        self._victim(may_end=True).send_signal(saboteur.HANG)

    def stop(self) -> None:
        victim = self._victim(may_end=False)
        victim.suspend()
        time.sleep(self.rng.uniform(0.5, 7))
        victim.resume()

    def stop_mid_push(self) -> None:
        """Pauses a prefill worker just as it is about to write KV."""
        victim = self.rng.choice(self.cluster.by_role["prefill"]).process()
        victim.send_signal(saboteur.STOP_MID_PUSH)
        while victim.status() != psutil.STATUS_STOPPED:
            if self.ended.wait(0.1):
                return
        time.sleep(self.rng.uniform(3, 7))
        victim.resume()

    def roll(self) -> None:
        """Replaces a worker by one with another template, served name and pool size."""
        role = self.rng.choice(["prefill", "decode", "decode"])
        worker = self.rng.choice(self.cluster.by_role[role][1:])
        old_process = worker.process()
        # The restarter is paused first, or it would start the old release again.
        worker.restarter.popen.send_signal(signal.SIGSTOP)
        with suppress(psutil.NoSuchProcess):
            old_process.terminate()
        with suppress(AssertionError):  # A hung worker ends only with its restarter.
            eventually(lambda: is_gone(old_process), timeout_s=5)
        worker.restarter.popen.kill()
        eventually(lambda: is_gone(old_process))

        worker.release = len(self.cluster.restarters)
        worker.pool_tokens = self.rng.choice(POOL_SIZES)
        self.cluster.start_worker(worker)
        assert worker.restarter.address  # This waits until it is ready.

    def cut_link(self) -> None:
        far_side = self.cluster.far_side
        assert far_side
        far_side.cut()
        is_long = self.rng.random() < 0.2
        self.ended.wait(LINK_TIMEOUT_S if is_long else self.rng.uniform(0.5, 10))
        far_side.mend()

    def kill_a_router(self) -> None:
        """Starts a second router, and kills it in the middle of a stream."""
        addresses = [f"--worker={worker.restarter.address}" for worker in self.cluster.workers]
        router = self.cluster.start("router", "--grpc-port=0", *addresses, redis=False)
        with Client(router.address) as client, suppress(grpc.RpcError):
            for _ in client.generate([5] * 100, max_tokens=900, ignore_eos=True, timeout_s=60):
                router.popen.kill()
        router.popen.kill()

    def _victim(self, *, may_end: bool) -> psutil.Process:
        workers = self.cluster.by_role[self.rng.choice(ROLES)]
        if may_end:
            workers = workers[1:]  # The first one must live through the whole run.
        return self.rng.choice(workers).process()


class Chaos:
    """One run of the clients and the faults against a cluster, and the checks after it."""

    def __init__(self, cluster: Cluster, seed: int) -> None:
        self.cluster = cluster
        self.rng = random.Random(seed)
        self.events: Counter[str] = Counter()
        self.ended = threading.Event()
        self.memory_samples: list[dict[str, float]] = []
        self.clients = Clients(cluster, self.rng, self.events, self.ended)
        self.faults = Faults(cluster, self.rng, self.events, self.ended)

    def run(self, duration_s: float) -> None:
        self.clients.burst()  # The memory that a burst takes is not a leak, so it is taken first.
        # Each thread has a generator of its own, so that its choices do not depend on timing.
        *client_rngs, burst_rng, redis_rng = [
            random.Random(self.rng.random()) for _ in range(CLIENTS + 2)
        ]
        with ThreadPoolExecutor(CLIENTS + 3) as pool:
            jobs = [
                pool.submit(self.faults.keep_breaking_redis, redis_rng),
                pool.submit(self.faults.keep_breaking_workers),
                pool.submit(self.clients.keep_bursting, burst_rng),
                *(pool.submit(self.clients.keep_sending, rng) for rng in client_rngs),
            ]
            try:
                for _ in range(MEMORY_SAMPLES):
                    time.sleep(duration_s / MEMORY_SAMPLES)
                    with self.clients.burst_lock:
                        self.memory_samples.append(self.cluster.memory_mb())
                    say(f"{self.events[RIGHT]} replies, MB: {self.memory_samples[-1]}")
            finally:
                self.ended.set()
        for job in jobs:
            job.result()

    def find_problems(self) -> list[str]:
        """Waits until every worker is back, and returns all that went wrong."""
        front = self.cluster.front
        eventually(lambda: len(front.ready(None)) == len(self.cluster.workers))
        problems = [event for event in (WRONG, FAILED) if self.events[event]]

        salts = (str(self.rng.random()) for _ in range(5))
        if not any(map(self.clients.every_worker_hands_off, salts)):
            problems.append("some workers no longer hand off")

        try:
            front.settle()
        except AssertionError:
            problems.append(f"pages are still held: {front.workers()}")

        # What a burst leaves behind varies, so the higher of two samples is the baseline.
        first, second, *_, last = self.memory_samples
        for name, last_mb in last.items():
            if last_mb > max(first[name], second[name]) * MAX_MEMORY_GROWTH:
                problems.append(f"the {name}'s memory grew")

        logs = self.cluster.logs()
        if "Traceback" in logs or UNEXPECTED_EXIT.search(logs):
            problems.append("a process failed by itself")
        return problems

    def counts(self) -> dict[str, int]:
        return {
            **dict(sorted(self.events.items())),
            **self.cluster.front.counts(),
            "fences": self.cluster.logs().count("Fenced "),
            "releases served": len(self.clients.releases_seen),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=random.randrange(10_000))
    args = parser.parse_args()
    open_files.raise_limit()  # A burst has a socket for each request.
    is_isolated = namespaces.isolate()
    if not is_isolated:
        print("No network namespace can be made here, so no link will be cut.")
    folder = Path(tempfile.mkdtemp(prefix="kvrelay-chaos-"))
    print(f"Seed {args.seed}. The services' logs go to {folder}/log at the end.", flush=True)
    model = save_model(folder / "model", "qwen2-some-windows")
    with (
        (folder / "log").open("w") as log,
        redirect_stdout(log),  # Each service's output is printed when it is stopped.
        namespaces.FarSide() if is_isolated else nullcontext() as far_side,
        Cluster(model, far_side) as cluster,
    ):
        cluster.start_all()
        chaos = Chaos(cluster, args.seed)
        chaos.run(duration_s=60 * args.minutes)
        problems = chaos.find_problems()
        say(json.dumps({**chaos.counts(), "problems": problems}, indent=2))
    if problems:
        sys.exit(f"Failed: {'; '.join(problems)}")


if __name__ == "__main__":
    main()
