"""Load under random faults. Fails on a wrong token, a failed request, a lost page or a leak."""

import argparse
import asyncio
import json
import random
import re
import resource
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, redirect_stdout, suppress
from itertools import islice
from pathlib import Path

import grpc
import httpx
import psutil

from kvrelay.client import Client
from support import namespaces, saboteur
from support.faults import sampled
from support.front import eventually
from support.processes import Services, free_port, is_gone
from support.tiny import save_model

HANG = "--hang-timeout=3"
CLIENTS = 6
MEMORY_SLACK = 1.1
BURST_REQUESTS = 1500
POOL_SIZES = (960, 2048, 4096)  # The smallest holds every request, but not the model's context.


class Chaos(Services):
    """Three pairs of workers. The first is only ever stopped, so that a leak in it would show, and
    the last is on the far side of the link.
    """

    def __init__(self, seed, far):
        self.far, self.near = far, namespaces.NEAR if far else "127.0.0.1"
        device = namespaces.DEVICE if far else "lo"
        super().__init__({"UCX_NET_DEVICES": device, "KVRELAY_CLUSTER_TOKEN": "chaos"}, self.near)
        self.rng = random.Random(seed)
        self.over = threading.Event()
        self.events = Counter()
        self.every_keeper = []
        self.bursting = threading.Lock()
        self.decode_releases = {}
        self.releases_seen = set()

    def begin(self, model):
        places = [([], self.near)] * 3
        if self.far:
            places[-1] = [*self.far.enter, "env", "UCX_TLS=tcp"], namespaces.FAR
        self.keepers = {"prefill": [], "decode": []}
        self.places = {}
        self.model = model
        for role, keepers in self.keepers.items():
            for index, (prefix, host) in enumerate(places):
                self.places[role, index] = (prefix, host, free_port())
                keepers.append(self._start_keeper(role, index, release=1, pool_size=4096))
        assert all(keeper.address for keeper in self.workers)
        self.front = self.start_front(HANG)
        self.requests = [
            sampled(i, self.rng.randint(1, 700), max_tokens=self.rng.randint(1, 250))
            for i in range(60)
        ]
        self.expected = self.front.generate_together(self.requests)
        self.small_requests = [sampled(i, 3, max_tokens=2) for i in range(20)]
        self.small_expected = self.front.generate_together(self.small_requests)
        self.burst()  # The memory that a burst takes is not a leak, so it is taken at the start.

    @property
    def workers(self):
        return [*self.keepers["prefill"], *self.keepers["decode"]]

    def _start_keeper(self, role, index, release, pool_size):
        """A release shows in the served name, and in the length of every chat's prompt."""
        prefix, host, port = self.places[role, index]
        flags = [f"--host={host}", f"--grpc-port={port}", "--shutdown-timeout=0.3", HANG]
        flags += [f"--kv-cache-tokens={pool_size}", "--max-num-batched-tokens=32"]
        flags += ["--chat-template={{ '" + "x" * release + "' }}"]
        flags += ["--served-model-name", f"release-{release}", "chaos"]
        keeper = self.start(role, self.model, *flags, program=[*prefix, *saboteur.SABOTEUR])
        self.every_keeper.append(keeper)
        if role == "decode":
            self.decode_releases[index] = release
        return keeper

    def use(self, rng):
        while not self.over.wait(rng.random() / 4):
            index = rng.randrange(len(self.requests))
            request = self.requests[index] | {"cache_salt": str(rng.randrange(4))}
            expected, way = self.expected[index], rng.random()
            try:
                if way < 0.1:
                    self._hang_up(request, rng)
                    continue
                if way < 0.15:
                    self._chat(rng)
                    continue
                if way < 0.4:
                    right = self._over_http(request) == expected.ids
                else:
                    right = self.front.generate(**request) == expected
            except (grpc.RpcError, httpx.HTTPError) as error:
                self.events["FAILED requests"] += 1
                print(f"Request {index} failed: {error}", file=sys.stderr)
            else:
                self.events["right replies" if right else "WRONG replies"] += 1
                self.events["tokens"] += len(expected.ids)

    def break_workers(self):
        faults = [self.kill, self.kill, self.stop, self.hang, self.terminate, self.stop_mid_push]
        faults += [self.roll, self.roll, self.kill_a_router, *([self.cut_link] if self.far else [])]
        while not self.over.wait(self.rng.uniform(0.5, 3)):
            fault = self.rng.choice(faults)
            with suppress(psutil.NoSuchProcess):  # it was between two lives
                fault()
                self.events[f"fault: {fault.__name__}"] += 1

    def break_redis(self, rng):
        while not self.over.wait(rng.uniform(5, 20)):
            fault = rng.choice(["restart", "restart", "stop", "flush"])
            if fault == "flush":
                self.redis.client.flushall()
            else:
                self.redis.signal(signal.SIGKILL if fault == "restart" else signal.SIGSTOP)
                time.sleep(rng.uniform(0.5, 8))
                self.redis.start() if fault == "restart" else self.redis.signal(signal.SIGCONT)
            self.events[f"fault: {fault}_redis"] += 1

    def send_bursts(self, rng):
        while not self.over.wait(rng.uniform(20, 60)):
            self.burst()

    def burst(self):
        """Each request gets its right reply, or 429 with Retry-After."""
        with self.bursting:
            self.events.update(asyncio.run(self._burst()))
        self.events["fault: burst"] += 1

    def roll(self):
        """Replaces a worker by one with another template, served name and pool size."""
        role = self.rng.choice(["prefill", "decode", "decode"])
        index = self.rng.randrange(1, len(self.keepers[role]))
        keeper = self.keepers[role][index]
        worker = _worker_of(keeper)
        keeper.popen.send_signal(signal.SIGSTOP)  # Otherwise it would start the old worker again.
        with suppress(psutil.NoSuchProcess):
            worker.terminate()
        with suppress(AssertionError):  # It may be hung, and then ends with its keeper.
            eventually(lambda: is_gone(worker), timeout_s=5)
        keeper.popen.kill()
        eventually(lambda: is_gone(worker))
        release = len(self.every_keeper)
        replacement = self._start_keeper(role, index, release, self.rng.choice(POOL_SIZES))
        self.keepers[role][index] = replacement
        assert replacement.address

    def kill(self):
        self._victim(mortal=True).kill()

    def terminate(self):
        self._victim(mortal=True).terminate()

    def hang(self):
        self._victim(mortal=True).send_signal(saboteur.HANG)

    def stop(self):
        (victim := self._victim(mortal=False)).suspend()
        time.sleep(self.rng.uniform(0.5, 7))
        victim.resume()

    def stop_mid_push(self):
        victim = _worker_of(self.rng.choice(self.keepers["prefill"]))
        victim.send_signal(saboteur.STOP_MID_PUSH)
        while victim.status() != psutil.STATUS_STOPPED:
            if self.over.wait(0.1):
                return
        time.sleep(self.rng.uniform(3, 7))
        victim.resume()

    def cut_link(self):
        self.far.cut()
        self.over.wait(45 if self.rng.random() < 0.2 else self.rng.uniform(0.5, 10))  # UCX gives up
        self.far.mend()

    def kill_a_router(self):
        """A second one, with a client of its own, which loses its stream."""
        addresses = [f"--worker={keeper.address}" for keeper in self.workers]
        router = self.start("router", "--grpc-port=0", *addresses, redis=False)
        with Client(router.address) as client, suppress(grpc.RpcError):
            for _ in client.generate([5] * 100, max_tokens=900, ignore_eos=True, timeout_s=60):
                router.popen.kill()
        router.popen.kill()

    def hands_off_again(self):
        """Whether a wave of new prompts passes through every worker, with no retry."""
        front, salt = self.front, str(self.rng.random())
        before = {worker["id"]: worker["transfer"] for worker in front.workers()}
        retries = front.counts()["prefill_retries"]
        wave = [r | {"cache_salt": salt, "max_tokens": 1} for r in self.requests[:24]]
        front.generate_together(wave)
        idle = [
            worker for worker in front.workers() if worker["transfer"] == before.get(worker["id"])
        ]
        return not idle and front.counts()["prefill_retries"] == retries

    def memory_mb(self):
        """The private memory of the processes that live through the whole run."""
        processes = {role: _worker_of(keepers[0]) for role, keepers in self.keepers.items()}
        for name in ("router", "gateway"):
            processes[name] = psutil.Process(getattr(self.front, name).popen.pid)
        with self.bursting:
            sizes = {name: process.memory_info() for name, process in processes.items()}
        return {name: round((size.rss - size.shared) / 1e6, 1) for name, size in sizes.items()}

    def _victim(self, *, mortal):
        keepers = self.keepers[self.rng.choice(["prefill", "decode"])]
        return _worker_of(self.rng.choice(keepers[mortal:]))

    def _hang_up(self, request, rng):
        """After a random time, or a random number of tokens."""
        with suppress(grpc.RpcError):
            stream = self.front.client.generate(**request, timeout_s=rng.random() / 4)
            list(islice(stream, rng.randrange(1, 20)))
            stream.close()
        self.events["fault: disconnect"] += 1

    def _chat(self, rng):
        """The name and the template must be those of one release."""
        release = rng.choice([None, *self.decode_releases.values()])
        body = {"messages": [{"role": "user", "content": ""}], "max_tokens": 3}
        body["model"] = release and f"release-{release}"
        response = self.front.http.post("/v1/chat/completions", json=body)
        if release and response.status_code == 404:  # Its only worker is down or not yet up.
            self.events["names that were not served"] += 1
            return
        reply = response.raise_for_status().json()
        is_right = reply["model"] == f"release-{reply['usage']['prompt_tokens']}"
        self.events["right replies" if is_right else "WRONG replies"] += 1
        self.releases_seen.add(reply["model"])

    async def _burst(self):
        host, _, port = self.front.url.removeprefix("http://").rpartition(":")

        async def ask(number):
            index = number % len(self.small_requests)
            fields = {"model": "chaos", "ignore_eos": True, "return_token_ids": True}
            body = json.dumps(self.small_requests[index] | fields)
            reader, writer = await asyncio.open_connection(host, port)
            writer.write(
                f"POST /v1/completions HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n"
                f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
                f"{body}".encode()
            )
            head, _, answer = (await reader.read()).decode().partition("\r\n\r\n")
            writer.close()
            if head.startswith("HTTP/1.1 429") and "retry-after" in head.lower():
                return "refused in a burst"
            if not head.startswith("HTTP/1.1 200"):
                print(f"A request in a burst failed: {head} {answer}", file=sys.stderr)
                return "FAILED requests"
            ids = json.loads(answer)["choices"][0]["token_ids"]
            return "right in a burst" if ids == self.small_expected[index].ids else "WRONG replies"

        return await asyncio.gather(*map(ask, range(BURST_REQUESTS)))

    def _over_http(self, request):
        body = request | {"ignore_eos": True, "return_token_ids": True}
        response = self.front.http.post("/v1/completions", json=body).raise_for_status()
        return response.json()["choices"][0]["token_ids"]


def _worker_of(keeper):
    children = psutil.Process(keeper.popen.pid).children()
    if not children:
        raise psutil.NoSuchProcess(keeper.popen.pid)
    return children[0]


def run(chaos, duration_s):
    rngs = [random.Random(chaos.rng.random()) for _ in range(CLIENTS + 2)]
    with ThreadPoolExecutor(CLIENTS + 3) as pool:
        jobs = [pool.submit(chaos.break_redis, rngs.pop()), pool.submit(chaos.break_workers)]
        jobs.append(pool.submit(chaos.send_bursts, rngs.pop()))
        jobs += [pool.submit(chaos.use, rng) for rng in rngs]
        memory = []
        try:
            for _ in range(5):
                time.sleep(duration_s / 5)
                memory.append(chaos.memory_mb())
                print(f"{chaos.events['right replies']} replies, MB: {memory[-1]}", file=sys.stderr)
        finally:
            chaos.over.set()
    for job in jobs:
        job.result()
    eventually(lambda: len(chaos.front.ready(None)) == len(chaos.workers))
    problems = [name for name in ("WRONG replies", "FAILED requests") if chaos.events[name]]
    if not any(chaos.hands_off_again() for _ in range(5)):
        problems.append("some workers no longer hand off")
    try:
        chaos.front.settle()
    except AssertionError:
        problems.append(f"pages are still held: {chaos.front.workers()}")
    problems += [
        f"the {name}'s memory grew"
        for name, last_mb in memory[-1].items()
        # What a burst leaves behind differs from one to the next, so two samples set the level.
        if last_mb > max(memory[0][name], memory[1][name]) * MEMORY_SLACK
    ]
    processes = (*chaos.every_keeper, chaos.front.router, chaos.front.gateway)
    logs = "".join(process.output for process in processes)
    if "Traceback" in logs or re.search(r"exit status (?!(0|1|-9|-15)\n)", logs):
        problems.append("a process failed by itself")
    counts = chaos.front.counts() | {"fences": logs.count("Fenced ")}
    counts["releases served"] = len(chaos.releases_seen)
    return dict(sorted(chaos.events.items())) | counts, problems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=random.randrange(10_000))
    args = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # A burst needs them.
    if not (isolated := namespaces.isolate()):
        print("No network namespace can be made here, so no link will be cut.")
    folder = Path(tempfile.mkdtemp(prefix="kvrelay-chaos-"))
    print(f"Seed {args.seed}. The services' logs go to {folder}/log at the end.", flush=True)
    model = save_model(folder / "model", "qwen2-some-windows")
    with (
        (folder / "log").open("w") as log,
        redirect_stdout(log),
        namespaces.FarSide() if isolated else nullcontext() as far,
        Chaos(args.seed, far) as chaos,
    ):
        chaos.begin(model)
        counts, problems = run(chaos, 60 * args.minutes)
        print(json.dumps(counts | {"problems": problems}, indent=2), file=sys.stderr)
    sys.exit(f"Failed: {'; '.join(problems)}" if problems else 0)


if __name__ == "__main__":
    main()
