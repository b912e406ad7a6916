"""A driver that spreads an agent's code over two nodes: `spread_driver.py FOLDER`. It hangs at the end."""

import asyncio
import os
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest
from harness import settings_of, wait_for
from hosting import CODE, CONTEXT, call, living, named, opened
from hosts import HEAD

from framework.agents.interface import EpisodeBroken
from framework.errors import InputError, WorkerLost
from workers.launch import open_site


async def episode(hosts, number):
    async with hosts.lease() as lease:
        await lease.reset(name="", row={"target": number}, messages=[], seed=0)
        node = await hosts.call("evaluate", {"expression": "os.uname().nodename"}, CONTEXT)
        await lease.call("step", {"by": number})
        assert (await lease.finish()).score == 1
        return node.text


async def episodes(hosts):
    return Counter(await asyncio.gather(*(episode(hosts, number) for number in range(40))))


async def cancel(hosts, file):
    """Cancel calls at once, on their way and while they run."""
    for pause_s in (0, 0.001, 0.01, None):
        task = asyncio.create_task(hosts.call("hang", {"file": f"{file}{pause_s}"}, CONTEXT))
        await (asyncio.to_thread(wait_for, Path(f"{file}None").exists) if pause_s is None else asyncio.sleep(pause_s))
        task.cancel()
        await asyncio.wait([task])


async def hang_on_both_nodes(hosts, folder):
    await asyncio.gather(*(hosts.call("hang", {"file": f"{folder}/last{number}"}, CONTEXT) for number in range(2)))


def main(folder):
    overrides = [f"cluster.address={HEAD}:6379", "cluster.device=cpu", "cluster.nodes=2", "cluster.devices_per_node=1"]
    cluster = settings_of(*overrides, "cluster.heartbeat_timeout_s=10").cluster
    code = {"tools": named("evaluate", "hang"), "environment": f"{CODE}:Counter", "processes": 3, "call_timeout_s": 600}
    (folder / "picky.py").write_text("import os\nassert os.uname().nodename != 'node2'\ndef tool(): ...")
    with opened(**code) as local, open_site(cluster, ["actor"]) as site:
        site.start(site.plan())
        hosts = site.spread_hosts(local)
        assert asyncio.run(episodes(hosts)).keys() == {"node1", "node2"}
        with pytest.raises(EpisodeBroken, match=r"on node\d .* status 4"):
            call(hosts, "evaluate", expression="os._exit(4)")
        asyncio.run(cancel(hosts, folder / "cancelled"))
        files = [file for file in folder.glob("cancelled*") if file.suffix != ".part"]
        wait_for(lambda: not living(pid for file in files for pid in file.read_text().split()))
        assert asyncio.run(episodes(hosts)).total() == 40

        with opened(tools=[f"{folder}/picky.py:tool"]) as picky, pytest.raises(InputError, match="On node2"):
            site.spread_hosts(picky)

        losing = site.spread_hosts(local)
        actor = int(call(losing, "evaluate", expression="sys.modules['psutil'].Process().parent().ppid()").text)
        for number, words in ((signal.SIGSTOP, "no answer"), (signal.SIGKILL, "ActorDied|ActorUnavailable")):
            os.kill(actor, number)
            with pytest.raises(WorkerLost, match=words):
                call(losing, "evaluate", expression="1")
        asyncio.run(hang_on_both_nodes(hosts, folder))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
