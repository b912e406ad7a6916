"""Shorthands for the tests of the processes that run users' tools, environments and programs."""

import asyncio
from contextlib import closing, suppress
from pathlib import Path

import psutil

from framework.agents.hosts import open_hosts
from framework.agents.interface import CallContext
from framework.settings.groups.agent import AgentSettings

CODE = Path(__file__).with_name("hosted_code.py")
CONTEXT = CallContext(request_id="r1", messages=[], tools_kwargs={}, extra_fields={})


def opened(**settings):
    return closing(open_hosts(AgentSettings.model_validate({"sandbox": {}} | settings)))


def named(*names):
    return [f"{CODE}:{name}" for name in names]


def call(hosts, name, /, **arguments):
    """Call a tool from a new event loop."""
    return asyncio.run(hosts.call(name, arguments, CONTEXT))


def run_program(hosts, row, base_url="http://127.0.0.1:1/v1", api_key="episode-key"):
    async def episode():
        async with hosts.lease() as lease:
            return await lease.run_program(row=row, base_url=base_url, api_key=api_key, model="policy")

    return asyncio.run(episode())


def living(pids):
    found = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
    return found
